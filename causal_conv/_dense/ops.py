"""The Python half of csrc/ops/dense_ops.cpp: the pass with its gradient, and the fused layer."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._general.ops import allows_tf32
from .._runtime.allocation import raise_if_allocation
from .._runtime.autograd import Gradients, Incoming, differentiate
from .._runtime.register import library, register
from .._runtime.torch_private import mark_written, without_wrapper
from ..reference import _dense as reference
from .arguments import (
    ACTIVATIONS,
    NO_PROLOGUE,
    DenseArguments,
    Geometry,
    PassArguments,
    Pool,
    output_shape,
    pass_arguments,
)
from .gradient import is_ordinary, pass_gradients
from .plan import plan

_CHANNELS_LAST = {3: (0, 2, 1), 4: (0, 2, 3, 1), 5: (0, 2, 3, 4, 1)}


def _empty_channels_last(like: Tensor, shape: Sequence[int]) -> Tensor:
    layout = _CHANNELS_LAST[len(shape)]
    return torch.empty_permuted(shape, layout, dtype=like.dtype, device=like.device)


def empty_result(a: PassArguments) -> Tensor:
    shape, rank = list(a.x.shape), a.x.dim() - 2
    for i in range(rank):
        shape[2 + i] += a.borders[i] + a.borders[rank + i]
    return _empty_channels_last(a.x, shape)


def _pass_gradients(a: PassArguments, incoming: Incoming, wanted: Collection[str]) -> Gradients:
    (du,) = incoming
    if du is None or not is_ordinary(du):  # a compiler fuses the reference's gradient by itself
        return differentiate(reference.run_pass, a, incoming, wanted)
    is_written = any(a.borders) and (a.time_border or a.space_border)
    return pass_gradients(a, du.clone() if is_written else du, None, wanted)


run_pass = register(
    "prologue",
    PassArguments,
    fake=empty_result,
    gradient=_pass_gradients,
    reference=reference.run_pass,
)


def _empty_layer_result(*values: Any) -> Tensor:
    """The op's schema has the arguments of the pass, and then those of the convolution."""
    count = len(PassArguments._fields)
    u = empty_result(PassArguments._make(values[:count]))
    weight, _bias, _residual, stride, padding, dilation, groups, transposed, *_ = values[count:]
    g = Geometry(stride, dilation, padding, groups, transposed=transposed)
    return _empty_channels_last(u, output_shape(DenseArguments(u, weight, None, g)))


# This op has no gradient. `routes` keeps it from calls that need one, and from exported programs.
library.impl("dense_layer", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("causal_conv::dense_layer", _empty_layer_result)
_traced_layer, _layer = torch.ops.causal_conv.dense_layer.default, without_wrapper("dense_layer")


def run_layer(a: DenseArguments, pool: Pool | None = None) -> tuple[Tensor, Tensor | None]:
    """The result, and the final states. With a `pool`, those are the pool."""
    x, g, after = a.x, a.geometry, a.epilogue or NO_PROLOGUE
    states = slots = has_initial = None
    if pool is not None:
        states, slots, has_initial = pool
        if slots is None and states.shape[0] > x.shape[0]:
            states = states[: x.shape[0]]
        a = a._replace(initial_states=states)
    elif a.kept or is_compiling():  # Inductor fails unless this op has something to write.
        states = _empty_channels_last(x, [*x.shape[:2], a.kept, *x.shape[3:]])
    borders, padding, weight = plan(a, symmetric=False)
    activated = _empty_channels_last(x, output_shape(a)) if a.forks else None
    try:
        y = (_traced_layer if is_compiling() else _layer)(
            *pass_arguments(x, a.initial_states, borders, g, a.prologue),
            *(weight, a.bias, a.residual, g.stride, padding, g.dilation, g.groups, g.transposed),
            allows_tf32(weight),
            *(ACTIVATIONS.index(after.activation), after.alpha, after.beta, after.log_scale),
            *(states, slots, has_initial, activated),
        )
    except RuntimeError as error:
        raise_if_allocation(error)
        raise
    if pool is not None:
        mark_written([pool.conv_state])
    if activated is not None:
        return activated, y
    return y, states if a.kept else None
