"""The Python half of csrc/ops/general_ops.cpp: the TF32 switch, shapes, and gradients."""

import os
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime.autograd import Gradients, Incoming
from .._runtime.register import library, register
from .._runtime.torch_private import fp32_precision, is_cudnn_enabled, without_wrapper
from .arguments import ConvArguments, TransposedArguments

TORCH_CONVS: dict[int, Callable[..., Tensor]] = {1: torch.conv1d, 2: torch.conv2d, 3: torch.conv3d}

# The compiled ops cannot see torch's TF32 switch. These two read it as they run, so a compiled or
# exported graph follows it just as torch's own convolutions do.
_OPTIONS = "int[] stride, int[] padding, int[] dilation, int groups, bool channels_last"
library.define(f"conv_forward(Tensor input, Tensor weight, Tensor? bias, {_OPTIONS}) -> Tensor")
library.define(
    f"conv_backward(Tensor dout, Tensor input, Tensor weight, {_OPTIONS}, "
    "bool wants_dx, bool wants_dweight, bool wants_dbias) -> (Tensor, Tensor, Tensor)"
)

# NVIDIA's libraries read this once, and it overrules every switch of torch's.
_IS_TF32_FORBIDDEN = os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"


def allows_tf32(weight: Tensor) -> bool:
    """Whether a convolution with this weight, and its gradients, may round their factors."""
    # With one input channel a group torch can be exact whatever its switch says. It has depthwise
    # kernels of its own, and the switch permits cuDNN to round but does not make it.
    if weight.dtype is not torch.float32 or weight.shape[1] == 1 or _IS_TF32_FORBIDDEN:
        return False
    # Without cuDNN torch convolves by matrix products, which have a switch of their own.
    return fp32_precision("cuda", "conv" if is_cudnn_enabled() else "matmul") == "tf32"


def _implement(name: str, weight_position: int) -> Callable[..., Any]:
    kernels = without_wrapper(f"{name}_kernels")
    library.impl(
        name,
        lambda *values: kernels(*values, allows_tf32(values[weight_position])),
        "CompositeExplicitAutograd",
    )
    # Only calls that need no gradient come here, and torch's default would search them for one.
    library.impl(f"{name}_kernels", torch.library.fallthrough_kernel, "Autograd")
    return kernels


forward_kernels = _implement("conv_forward", weight_position=1)
backward_kernels = _implement("conv_backward", weight_position=2)


def empty(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    if not channels_last:
        return like.new_empty(shape)
    return like.new_empty((shape[0], *shape[2:], shape[1])).movedim(-1, 1)


def _fake_forward(a: ConvArguments) -> Tensor:
    x, weight, rank = a.input, a.weight, len(a.stride)
    padded = [x.shape[2 + i] + a.padding[i] + a.padding[rank + i] for i in range(rank)]
    spans = [(weight.shape[2 + i] - 1) * a.dilation[i] + 1 for i in range(rank)]
    sizes = [(padded[i] - spans[i]) // a.stride[i] + 1 for i in range(rank)]
    return empty(x, (x.shape[0], weight.shape[0], *sizes), a.channels_last)


def fake_backward(
    a: ConvArguments | TransposedArguments,
    dout: Tensor,
    wants_dx: bool,
    wants_dweight: bool,
    wants_dbias: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    dx = empty(a.input, a.input.shape, a.channels_last) if wants_dx else a.input.new_empty(0)
    channels_inside = a.weight.shape[1] > 1 and a.weight.stride(1) == 1
    dweight = (
        empty(a.input, a.weight.shape, channels_inside) if wants_dweight else a.input.new_empty(0)
    )
    return dx, dweight, a.input.new_empty(dout.shape[1] if wants_dbias else 0)


def gradients(a: ConvArguments, incoming: Incoming, wanted: Collection[str]) -> Gradients:
    if incoming[0] is None:
        return {}
    wants_dweight = "weight" in wanted or "bias" in wanted  # one kernel sums both
    dx, dweight, dbias = _backward(
        a, incoming[0], "input" in wanted, wants_dweight, "bias" in wanted
    )
    if "weight" in wanted:
        dweight = with_strides_of(a.weight, dweight)
    return {"input": dx, "weight": dweight, "bias": dbias}


def with_strides_of(weight: Tensor, dweight: Tensor) -> Tensor:
    """DDP and fused optimisers compare all strides, even those of axes of size 1."""
    if dweight.stride() == weight.stride():
        return dweight
    is_dense = weight.is_contiguous() or weight.movedim(1, -1).is_contiguous()
    return dweight.as_strided(weight.shape, weight.stride()) if is_dense else dweight


def reference(a: ConvArguments) -> Tensor:
    rank = len(a.stride)
    pads = [a.padding[i + side] for i in reversed(range(rank)) for side in (0, rank)]
    padded = F.pad(a.input, pads)
    with torch.autocast(padded.device.type, enabled=False):
        return TORCH_CONVS[rank](padded, a.weight, a.bias, a.stride, 0, a.dilation, a.groups)


_backward = register("conv_backward", ConvArguments, fake=fake_backward)
forward = register(
    "conv_forward",
    ConvArguments,
    fake=_fake_forward,
    gradient=gradients,
    reference=reference,
    unsaved=("bias",),
)
