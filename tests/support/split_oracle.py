"""The split functions in fp64 numpy, with their parts side by side as one y.

The size of a `Sum` is carried through the norm to first order, so that the convolution's error
bound still applies to each element.
"""

from itertools import accumulate

import numpy as np

from support import oracle
from support.oracle import Sum


def heads(sizes, l2norm):
    """The index of each head that has a norm."""
    for end, size, head in zip(accumulate(sizes), sizes, l2norm or (), strict=False):
        for first in range(end - size, end, head) if head else ():
            yield np.s_[:, first : first + head]


def over_head(values):
    return values.sum(1, keepdims=True)


@np.errstate(invalid="ignore", over="ignore")
def normalise(y, dy, sizes, l2norm, eps):
    """Returns the normalised y, and the gradient before the norm given `dy` after it."""
    result, before = Sum(y.value.copy(), y.size.copy()), Sum(dy.copy(), np.zeros_like(dy))
    for here in heads(sizes, l2norm):
        length = np.sqrt(over_head(y.value[here] ** 2) + eps)
        unit, incoming = y.value[here] / length, dy[here]
        result.value[here] = unit
        before.value[here] = (incoming - unit * over_head(unit * incoming)) / length

        # The length errs as its terms do, and by the roundings of a sum as long as the head.
        drift = over_head(abs(unit) * y.size[here]) / length + unit.shape[1] / 32
        size = result.size[here] = y.size[here] / length + abs(unit) * drift
        along = over_head(abs(unit * incoming))
        terms = (abs(incoming) + abs(unit) * along) * (1 + drift)
        shift = size * along + abs(unit) * over_head(size * abs(incoming))
        before.size[here] = (terms + shift) / length
    return result, before


def convolve(x, *filters, sizes, l2norm, eps, dy, dfinal=None, **options):
    """Like `oracle.convolve`."""
    y, before = normalise(oracle.convolve(x, *filters, **options)["y"], dy, sizes, l2norm, eps)
    exact = oracle.convolve(x, *filters, **options, dy=before.value, dfinal=dfinal)
    inherited = oracle.convolve(x, *filters, **options, dy=before.size)
    gradients = {
        name: Sum(exact[name].value, exact[name].size + inherited[name].size)
        for name in ("x", "weight", "bias", "initial_states")
    }
    return {"y": y, "final": exact["final"], **gradients}


def update(*arguments, sizes, l2norm, eps, **options):
    """Like `oracle.update`."""
    y, pool = oracle.update(*arguments, **options)
    return normalise(y, np.zeros_like(y.value), sizes, l2norm, eps)[0], pool
