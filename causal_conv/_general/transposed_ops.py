"""The ops of transposed convolution, on the kernels of its adjoint.

The adjoint is the plain convolution with the same weight and options, from the result's shape to
the input's. Its input gradient is our forward, its forward is our input gradient, and its weight's
gradient is ours.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime.autograd import Gradients, Incoming
from .._runtime.register import library, register
from . import ops
from .arguments import TransposedArguments, spans_of, transposed_sizes
from .layout import to_channels_last

TORCH_CONVS: dict[int, Callable[..., Tensor]] = {
    1: torch.conv_transpose1d,
    2: torch.conv_transpose2d,
    3: torch.conv_transpose3d,
}

_OPTIONS = (
    "int[] stride, int[] padding, int[] output_padding, int[] dilation, int groups, "
    "bool channels_last"
)
library.define(
    f"conv_transpose_forward(Tensor input, Tensor weight, Tensor? bias, {_OPTIONS}) -> Tensor"
)
library.define(
    f"conv_transpose_backward(Tensor dout, Tensor input, Tensor weight, {_OPTIONS}, "
    "bool wants_dx, bool wants_dweight, bool wants_dbias) -> (Tensor, Tensor, Tensor)"
)


def has_wide_output_padding(stride: Sequence[int], output_padding: Sequence[int]) -> bool:
    """Only a dilated call can. Torch then does without cuDNN and oneDNN."""
    return any(extra >= step for step, extra in zip(stride, output_padding, strict=True))


def _allows_tf32(a: TransposedArguments) -> bool:
    return (
        ops.allows_tf32(a.weight)
        and a.weight.shape[0] > a.groups
        and not has_wide_output_padding(a.stride, a.output_padding)
    )


def _result_shape(a: TransposedArguments) -> tuple[int, ...]:
    sizes = transposed_sizes(a.input, a.weight, a.stride, a.padding, a.output_padding, a.dilation)
    return a.input.shape[0], a.weight.shape[1] * a.groups, *sizes


def _adjoint(a: TransposedArguments) -> tuple[tuple[Any, ...], list[int]]:
    """The adjoint's options, and its surplus outputs along each axis.

    It has a surplus only where wide output padding leaves room for another stride.
    """
    axes = list(zip(a.stride, a.padding, a.output_padding, strict=True))
    after = [pad if extra < step else max(pad - extra, 0) for step, pad, extra in axes]
    surplus = [max(extra - pad, 0) // step for step, pad, extra in axes]
    return (a.stride, [*a.padding, *after], a.dilation, a.groups, a.channels_last), surplus


def _placeholder(a: TransposedArguments) -> Tensor:
    """The adjoint's input. Its gradient takes only the shape and the layout, and reads no value."""
    shape = _result_shape(a)
    # The depthwise kernels for images would copy anything less than whole planes.
    has_planes = len(shape) > 3 and _is_depthwise(a) and not (a.channels_last and a.groups > 1)
    sizes = shape[2:] if has_planes else [1] * len(a.stride)
    return a.input.new_empty(shape[1], *sizes).expand(shape)


def _is_depthwise(a: TransposedArguments) -> bool:
    return a.weight.shape[0] == a.groups and a.weight.shape[1] == 1


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    a, rank = TransposedArguments._make((x, weight, *options, bias)), x.dim() - 2
    # At stride 1 the depthwise kernels compute all gradients at once. Forward does far less.
    if _is_depthwise(a) and max(a.stride) == 1:
        before = [span - 1 - a.padding[i] for i, span in enumerate(spans_of(weight, a.dilation))]
        if min(before) >= 0:
            after = [pad + a.output_padding[i] for i, pad in enumerate(before)]
            flipped = weight.flip(list(range(2, 2 + rank)))
            options = a.stride, before + after, a.dilation, a.groups, a.channels_last
            return ops.forward_kernels(x, flipped, bias, *options, False)

    options, surplus = _adjoint(a)
    if any(surplus):
        x = F.pad(x, [count for each in reversed(surplus) for count in (0, each)])
    only_dx = True, False, False
    y = ops.backward_kernels(x, _placeholder(a), weight, *options, *only_dx, _allows_tf32(a))[0]
    return y if bias is None else y.add_(bias.view(-1, *[1] * rank))


def _backward(dy: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    *given, wants_dx, wants_dweight, wants_dbias = rest
    a = TransposedArguments(x, weight, *given)
    dx, dweight, dbias = x.new_empty(0), x.new_empty(0), x.new_empty(0)
    if wants_dbias:
        real = torch.promote_types(dy.dtype, torch.float32)
        dbias = dy.sum([0, *range(2, dy.dim())], dtype=real).to(dy.dtype)

    options, surplus = _adjoint(a)
    for i, count in enumerate(surplus):
        if count:  # no input reaches these outputs
            dy = dy.narrow(2 + i, 0, dy.shape[2 + i] - count * a.stride[i])
    if weight.shape[1] == 1:  # Autograd picks the layout of dy, and these kernels want the call's.
        dy = to_channels_last(dy) if a.channels_last else dy.contiguous()
    if wants_dx:
        dx = ops.forward_kernels(dy, weight, None, *options, _allows_tf32(a))
    if wants_dweight:
        only_dweight = False, True, False
        dweight = ops.backward_kernels(x, dy, weight, *options, *only_dweight, _allows_tf32(a))[1]
    return dx, dweight, dbias


def _fake_forward(a: TransposedArguments) -> Tensor:
    return ops.empty(a.input, _result_shape(a), a.channels_last)


def _gradients(a: TransposedArguments, incoming: Incoming, wanted: Collection[str]) -> Gradients:
    if incoming[0] is None:
        return {}
    dx, dweight, dbias = backward(
        a, incoming[0], "input" in wanted, "weight" in wanted, "bias" in wanted
    )
    if "weight" in wanted:
        dweight = ops.with_strides_of(a.weight, dweight)
    return {"input": dx, "weight": dweight, "bias": dbias}


def _reference(a: TransposedArguments) -> Tensor:
    options = a.stride, a.padding, a.output_padding, a.groups, a.dilation
    with torch.autocast(a.input.device.type, enabled=False):
        return TORCH_CONVS[len(a.stride)](a.input, a.weight, a.bias, *options)


library.impl("conv_transpose_forward", _forward, "CompositeExplicitAutograd")
library.impl("conv_transpose_backward", _backward, "CompositeExplicitAutograd")
backward = register("conv_transpose_backward", TransposedArguments, fake=ops.fake_backward)
forward = register(
    "conv_transpose_forward",
    TransposedArguments,
    fake=_fake_forward,
    gradient=_gradients,
    unsaved=("bias",),
    reference=_reference,
)
