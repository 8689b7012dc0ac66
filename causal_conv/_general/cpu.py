"""Torch's convolution on the CPU, clear of the faults of its kernels without oneDNN."""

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


def convolve_without_onednn(
    convolve: Convolve, x: Tensor, weight: Tensor, bias: Tensor | None, groups: int
) -> Tensor:
    """For a call that has passed its checks."""
    if x.dim() < weight.dim():
        return convolve_without_onednn(convolve, x.unsqueeze(0), weight, bias, groups).squeeze(0)
    # Torch reads a tensor's layout from all its strides, even those of axes of size 1. Where it
    # then takes a channels-last input for another kind, a grouped weight gets a wrong gradient.
    if groups > 1 and x.dim() == 4 and weight.stride(1) < weight.stride(3):
        x = to_channels_last(x)
    if x.dtype not in _HALVES:
        return convolve(x, weight, bias)
    # These kernels would round a gradient to 16 bits after each tap and each sample.
    with (
        torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext()
    ):
        y = convolve(x.float(), weight.float(), None if bias is None else bias.float())
    return y.to(x.dtype)
