"""The public functions, whose routes and checks are the ops' own."""

from torch import Tensor

from . import ops
from .arguments import HeadArguments


def lightconv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, padding_l: int | None = None
) -> Tensor:
    """Depthwise convolution in which the channels of a head share one filter.

    Output `t` sums tap `k` times input `t + k - padding_l`, with zeros beyond the ends.

    Args:
        x: (batch, dim, seqlen), with any strides.
        weight: (heads, width), used as it is: no softmax. Channel c has head c // (dim // heads).
        bias: (dim,).
        padding_l: from 0 to width - 1. None is width - 1, which is causal.

    Returns:
        y, shaped and laid out like x.
    """
    return ops.light(HeadArguments(x, weight, bias, padding_l))


def dynamicconv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, padding_l: int | None = None
) -> Tensor:
    """`lightconv1d` with a filter for every output token.

    `weight` is (batch, heads, width, seqlen), with any strides: pass a permuted view of the
    projection that made it. Its gradient is laid out like it.
    """
    return ops.dynamic(HeadArguments(x, weight, bias, padding_l))
