"""Torch's convolution on the CPU, clear of its faults with layouts and with 16-bit sums."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor

from .._runtime.torch_private import constant_when_compiled
from .layout import to_channels_last

# One of torch's convolutions with all of a call's options, from its input, weight and bias.
Convolve = Callable[[Tensor, Tensor, Tensor | None], Tensor]

_HALVES = {torch.bfloat16: "bf16", torch.float16: "fp16"}
# In 16 bits it depends on the processor. Where torch does not tell, "no" is the safe answer.
_ONEDNN_DTYPES = {
    dtype
    for dtype, name in _HALVES.items()
    if getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported", lambda: False)()
} | ({torch.float32} if torch.backends.mkldnn.is_available() else set())  # type: ignore[no-untyped-call]


@constant_when_compiled
def has_onednn(dtype: torch.dtype) -> bool:
    return dtype in _ONEDNN_DTYPES and bool(torch.backends.mkldnn.enabled)


def may_stride_on_onednn(dtype: torch.dtype) -> bool:
    """Whether strided and transposed calls may. With AMX, a bf16 gradient has come out wrong."""
    return dtype not in _HALVES


def may_be_misread(weight: Tensor) -> bool:
    """Whether the weight is channels-last, with an axis of size 1 whose stride may hide that."""
    return (
        not weight.is_contiguous() and 1 in weight.shape and weight.movedim(1, -1).is_contiguous()
    )


def convolve(
    by_torch: Convolve, x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, on_onednn: bool
) -> Tensor:
    """For a call that has passed its checks."""
    # Some of torch's code reads a layout from all strides, and some skips the axes of size 1.
    # Where the two disagree, it mixes layouts: in a result, or in a grouped weight's gradient.
    if may_be_misread(weight):
        weight = to_channels_last(weight)
    if on_onednn:
        return by_torch(x, weight, bias)
    if x.dim() < weight.dim():
        return convolve(by_torch, x.unsqueeze(0), weight, bias, groups, on_onednn).squeeze(0)
    if groups > 1 and x.dim() == 4 and weight.stride(1) < weight.stride(3):
        x = to_channels_last(x)
    if x.dtype not in _HALVES:
        return by_torch(x, weight, bias)
    # Without oneDNN, torch would round a gradient to 16 bits after each tap and each sample.
    is_cast = torch.is_autocast_enabled("cpu")
    with torch.autocast("cpu", enabled=False) if is_cast else nullcontext():
        y = by_torch(x.float(), weight.float(), None if bias is None else bias.float())
    return y.to(x.dtype)
