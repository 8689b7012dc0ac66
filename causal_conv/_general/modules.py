"""The forward of torch's convolution modules on our kernels, in every padding mode."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from .._runtime.checks import refuse
from ..reference._borders import pad_axis
from .cpu import has_onednn, may_be_misread, may_stride_on_onednn
from .functions import (
    EMULATED,
    autocast,
    convolve_checked,
    convolve_directly,
    convolve_transposed,
    is_left_to_torch,
    raise_cause,
)
from .ops import TORCH_CONVS
from .transposed_ops import TORCH_CONVS as TORCH_TRANSPOSED_CONVS

TorchConv = torch.nn.Conv1d | torch.nn.Conv2d | torch.nn.Conv3d

TORCH_MODULES: dict[int, Any] = {1: torch.nn.Conv1d, 2: torch.nn.Conv2d, 3: torch.nn.Conv3d}
TORCH_TRANSPOSED_MODULES: dict[int, Any] = {
    1: torch.nn.ConvTranspose1d,
    2: torch.nn.ConvTranspose2d,
    3: torch.nn.ConvTranspose3d,
}
_FUNCTION_NAMES = {1: "conv1d", 2: "conv2d", 3: "conv3d"}
_COPYING_MODES = ("reflect", "replicate", "circular")


def is_replaced_in_torch(rank: int, transposed: bool = False) -> bool:
    """Whether a program has put code of its own in the place of torch's, for all its modules."""
    if transposed:
        method = TORCH_TRANSPOSED_MODULES[rank].forward
        is_torchs = getattr(F, f"conv_transpose{rank}d") is TORCH_TRANSPOSED_CONVS[rank]
    else:
        method = TORCH_MODULES[rank]._conv_forward
        is_torchs = getattr(F, _FUNCTION_NAMES[rank]) is TORCH_CONVS[rank]
    return (
        getattr(method, "__module__", None) != "torch.nn.modules.conv"
        or hasattr(method, "__wrapped__")
        or not is_torchs
    )


def conv_forward(rank: int, module: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Stands in for the `_conv_forward` of torch's module."""
    if is_replaced_in_torch(rank):
        return _by_torch(rank, module, x, weight, bias)
    return _convolve(rank, module, x, weight, bias)


def transposed_forward(rank: int, module: Any, x: Tensor, output_size: list[int] | None) -> Tensor:
    """Stands in for the `forward` of torch's transposed module, which has no `_conv_forward`."""
    if is_replaced_in_torch(rank, transposed=True) or module.padding_mode != "zeros":
        arguments = (x,) if output_size is None else (x, output_size)
        y: Tensor = TORCH_TRANSPOSED_MODULES[rank].forward(module, *arguments)
        return y
    stride, padding, dilation = module.stride, module.padding, module.dilation
    extra = module._output_padding(
        x, output_size, stride, padding, module.kernel_size, rank, dilation
    )
    options = stride, padding, extra, module.groups, dilation
    return convolve_transposed(rank, x, module.weight, module.bias, *options)


def pinned_conv(module: TorchConv, x: Tensor) -> Tensor:
    """The forward of a `torch.nn.Conv1d`, `Conv2d` or `Conv3d` on our kernels. It runs no hooks."""
    if not isinstance(module, (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)):
        raise TypeError(
            "causal_conv: module must be a torch.nn.Conv1d, Conv2d or Conv3d, "
            f"got {type(module).__name__}"
        )
    return _convolve(len(module.kernel_size), module, x, module.weight, module.bias)


def _by_torch(rank: int, module: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y: Tensor = TORCH_MODULES[rank]._conv_forward(module, x, weight, bias)
    return y


def _is_right_in_torch(rank: int, x: Tensor, weight: Tensor, stride: Any) -> bool:
    """Whether this is an eager call on the CPU that meets none of the faults in cpu.py."""
    if is_dynamo_compiling() or type(x) is not Tensor or not x.is_cpu or EMULATED:
        return False
    if type(weight) not in (Parameter, Tensor) or may_be_misread(weight):
        return False
    is_cast = x.dtype is not torch.float64 and torch.is_autocast_enabled("cpu")
    dtype = torch.get_autocast_dtype("cpu") if is_cast else x.dtype
    return has_onednn(dtype) and (may_stride_on_onednn(dtype) or stride == (1,) * rank)


def _convolve(rank: int, module: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    stride, padding, dilation, groups = (
        module.stride,
        module.padding,
        module.dilation,
        module.groups,
    )
    pads_with_zeros = module.padding_mode == "zeros"
    if pads_with_zeros:
        y = convolve_directly(rank, x, weight, bias, stride, padding, dilation, groups)
        if y is not None:
            return y
        if _is_right_in_torch(rank, x, weight, stride):
            try:
                return _by_torch(rank, module, x, weight, bias)
            except RuntimeError as error:
                if not is_left_to_torch(x, weight, bias):
                    tensors = (None if t is None else autocast(t) for t in (x, weight, bias))
                    raise_cause(error, rank, *tensors, stride, padding, dilation, groups)
                raise
    if is_left_to_torch(x, weight, bias) or not weight.is_floating_point():
        return _by_torch(rank, module, x, weight, bias)
    if not pads_with_zeros:
        # Tiling code sets these by hand. Torch reads the amounts here, and not from `padding`.
        amounts = getattr(module, "_reversed_padding_repeated_twice", ())
        if (
            module.padding_mode not in _COPYING_MODES
            or len(amounts) != 2 * rank
            or min(amounts) < 0
        ):
            return _by_torch(rank, module, x, weight, bias)
        _check_padding(rank, module, x, amounts)
        x, padding = _pad(rank, module.padding_mode, x, amounts), 0
    return convolve_checked(rank, x, weight, bias, stride, padding, dilation, groups)


def _check_padding(rank: int, module: TorchConv, x: Tensor, amounts: Sequence[int]) -> None:
    if x.dim() != rank + 1 and x.dim() != rank + 2:
        raise refuse("input", f"have {rank + 1} or {rank + 2} dimensions", tuple(x.shape))
    for i in range(rank):
        size, wider = x.shape[-1 - i], max(amounts[2 * i], amounts[2 * i + 1])
        if wider > {"reflect": size - 1, "circular": size}.get(module.padding_mode, wider * size):
            expected = f"fit {module.padding_mode} padding of an axis of size {size}"
            raise refuse("padding", expected, module.padding)


def _pad(rank: int, mode: str, x: Tensor, amounts: Sequence[int]) -> Tensor:
    """`amounts` are in `F.pad`'s order. A channels-last input stays channels-last."""
    channels_last = x.stride(-rank - 1) == 1
    x = x.movedim(-rank - 1, -1) if channels_last else x
    last = x.dim() - 1 - channels_last
    for i in reversed(range(rank)):
        x = pad_axis(x, last - i, amounts[2 * i], amounts[2 * i + 1], mode)
    return x.movedim(-1, -rank - 1) if channels_last else x
