"""The Python half of csrc/ops/conv_ops.cpp: the TF32 switch, shapes for tracing, and gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _extension  # noqa: F401 (defines the ops)
from ._autograd import Gradients, differentiable, not_differentiable
from ._torch_private import without_wrapper

TORCH_CONVS: dict[int, Callable[..., Tensor]] = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}

_ops = torch.ops.causal_conv
_forward_kernels = without_wrapper(_ops.conv_forward_kernels.default)
_backward_kernels = without_wrapper(_ops.conv_backward_kernels.default)

# The compiled ops cannot see torch's TF32 switch. These two read it as they run, so a compiled or
# exported graph follows it just as torch's own convolutions do.
_OPTIONS = "int[] stride, int[] padding, int[] dilation, int groups, bool channels_last"
_library = torch.library.Library("causal_conv", "FRAGMENT")
_library.define(f"conv_forward(Tensor input, Tensor weight, Tensor? bias, {_OPTIONS}) -> Tensor")
_library.define(
    f"conv_backward(Tensor dout, Tensor input, Tensor weight, {_OPTIONS}, "
    "bool wants_dx, bool wants_dweight, bool wants_dbias) -> (Tensor, Tensor, Tensor)"
)


def _allows_tf32(x: Tensor) -> bool:
    return x.dtype == torch.float32 and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


for _name, _kernels in (("conv_forward", _forward_kernels), ("conv_backward", _backward_kernels)):
    _library.impl(
        _name,
        lambda *arguments, kernels=_kernels: kernels(*arguments, _allows_tf32(arguments[0])),
        "CompositeExplicitAutograd",
    )
_backward = not_differentiable(_ops.conv_backward.default)


def _empty(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    if not channels_last:
        return like.new_empty(shape)
    return like.new_empty((shape[0], *shape[2:], shape[1])).movedim(-1, 1)


@torch.library.register_fake("causal_conv::conv_forward")
def _(*arguments: Any) -> Tensor:
    x, weight, _bias, stride, padding, dilation, _groups, channels_last = arguments
    rank = len(stride)
    padded = [x.shape[2 + i] + padding[i] + padding[rank + i] for i in range(rank)]
    spans = [(weight.shape[2 + i] - 1) * dilation[i] + 1 for i in range(rank)]
    sizes = [(padded[i] - spans[i]) // stride[i] + 1 for i in range(rank)]
    return _empty(x, (x.shape[0], weight.shape[0], *sizes), channels_last)


@torch.library.register_fake("causal_conv::conv_backward")
def _(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    _dout, x, weight, *_, channels_last, wants_dx, wants_dweight, wants_dbias = arguments
    return (
        _empty(x, x.shape, channels_last) if wants_dx else x.new_empty(0),
        x.new_empty(weight.shape if wants_dweight else 0),
        x.new_empty(weight.shape[0] if wants_dbias else 0),
    )


def _gradients(arguments: Sequence[Any], incoming: Gradients, wanted: Sequence[bool]) -> Gradients:
    x, weight, bias, *options = arguments
    if incoming[0] is None:
        return None, None, None
    wants_dbias = bias is not None and wanted[2]
    wants = (wanted[0], wanted[1] or wants_dbias, wants_dbias)
    gradients: Gradients = _backward(incoming[0], x, weight, *options, *wants)
    return gradients


def _reference(*arguments: Any) -> Tensor:
    x, weight, bias, stride, padding, dilation, groups, _channels_last = arguments
    rank = len(stride)
    padded = F.pad(x, [padding[i + side] for i in reversed(range(rank)) for side in (0, rank)])
    with torch.autocast(x.device.type, enabled=False):
        return TORCH_CONVS[rank](padded, weight, bias, stride, 0, dilation, groups)


forward = differentiable(
    _ops.conv_forward.default, inputs=3, backward=_gradients, reference=_reference
)
