"""General convolution, with torch.nn.functional's meaning and the same numbers in every process."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_unary

from .._runtime.allocation import raise_if_allocation
from .._runtime.autograd import needs_reference
from .._runtime.checks import FLOATS
from .._runtime.extension import _C, HAS_GPU_KERNELS
from .._runtime.tools import PLAIN_TYPES, needs_torch_function
from .._runtime.torch_private import (
    any_requires_grad,
    is_jit_tracing,
    is_transformed,
    may_autocast,
    may_have_dispatch_mode,
)
from . import cpu, ops, transposed_ops
from .arguments import (
    INTEGERS,
    ConvArguments,
    Sizes,
    TransposedArguments,
    check_conv,
    check_transposed,
    expect_tensors,
    read_options,
)
from .eager import Convolution
from .layout import choose_layout
from .other_dtypes import convolve_complex, convolve_integers

EMULATED = _C.backend == "emulator"


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: str | Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv1d`, on GPU kernels chosen from the arguments alone.

    A new shape costs no more than a repeated one, and results and gradients repeat bit for bit.
    On the CPU it is PyTorch's own convolution. It also takes complex and integer tensors.

    Args:
        input: (batch, channels, length), or (channels, length). Any strides; where its channels
            or the weight's are adjacent in memory, so are the result's.
        weight: (out_channels, channels / groups, width).
        bias: (out_channels,).
        stride: the distance between the inputs of neighbouring outputs.
        padding: the zeros on each side, "valid" for none, or "same" to keep the length.
        dilation: the distance between taps.
        groups: the count of independent groups of channels.
    """
    return _convolve(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: str | Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv2d`: as `conv1d`, over (height, width)."""
    return _convolve(2, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: str | Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv3d`: as `conv1d`, over (depth, height, width)."""
    return _convolve(3, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """`torch.nn.functional.conv_transpose1d`: the input gradient of `conv1d`, with its promises.

    Args:
        input: (batch, channels, length), or (channels, length). Any strides, as for `conv1d`.
        weight: (channels, out_channels / groups, width).
        bias: (out_channels,).
        stride: the distance between the outputs of neighbouring inputs.
        padding: the outputs that are cut from each end.
        output_padding: the outputs that are then added to the end: under the stride or dilation.
        groups: the count of independent groups of channels.
        dilation: the distance between taps.
    """
    options = stride, padding, output_padding, groups, dilation
    return convolve_transposed(1, input, weight, bias, *options)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """`torch.nn.functional.conv_transpose2d`: as `conv_transpose1d`, over (height, width)."""
    options = stride, padding, output_padding, groups, dilation
    return convolve_transposed(2, input, weight, bias, *options)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """`torch.nn.functional.conv_transpose3d`: as `conv_transpose1d`, over three axes."""
    options = stride, padding, output_padding, groups, dilation
    return convolve_transposed(3, input, weight, bias, *options)


def runs_our_kernels(x: Tensor) -> bool:
    return (x.is_cuda or (EMULATED and x.is_cpu)) and not needs_reference(x)


def autocast(tensor: Tensor) -> Tensor:
    """The tensor as torch's convolutions would take it, with autocast on or off."""
    device = "cuda" if tensor.is_cuda else tensor.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return tensor
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(device)) if eligible else tensor


def is_left_to_torch(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether a call goes to torch as it is, without our checks."""
    if needs_torch_function(x, weight, bias):
        return True
    expect_tensors(x, weight, bias)
    return not _is_strided(x, weight)


def _is_strided(x: Tensor, weight: Tensor) -> bool:
    return x.layout == weight.layout == torch.strided and not x.is_nested


def _convolve(
    rank: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: str | Sizes,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    y = convolve_directly(rank, x, weight, bias, stride, padding, dilation, groups)
    if y is not None:
        return y
    if is_left_to_torch(x, weight, bias):
        return ops.TORCH_CONVS[rank](x, weight, bias, stride, padding, dilation, groups)
    return convolve_checked(rank, x, weight, bias, stride, padding, dilation, groups)


def convolve_directly(
    rank: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: str | Sizes,
    dilation: Sizes,
    groups: int,
) -> Tensor | None:
    """An ordinary eager call, which leaves its checks to the op. None for any other.

    Small convolutions are bound by host time, so this counts its Python frames.
    """
    if (
        is_dynamo_compiling()
        or type(x) is not Tensor
        or not (x.is_cpu if EMULATED else x.is_cuda and HAS_GPU_KERNELS)
        or weight is None
        or type(weight) not in PLAIN_TYPES
        or type(bias) not in PLAIN_TYPES
        or type(groups) is not int
        or has_torch_function_unary(x)
        or may_have_dispatch_mode()
        or is_jit_tracing()
        or is_transformed()
        or x.dtype not in FLOATS
        or x.dim() != rank + 2
        or x.numel() == 0
        or weight.numel() == 0
    ):
        return None
    if may_autocast():
        x, weight, bias = autocast(x), autocast(weight), None if bias is None else autocast(bias)
    steps: Sequence[int]
    pads: Sequence[int]
    gaps: Sequence[int]
    try:
        if (
            type(stride) is type(padding) is type(dilation) is tuple
            and len(stride) == len(padding) == len(dilation) == rank
        ):
            steps, pads, gaps = stride, padding * 2, dilation
        else:
            steps, pads, gaps = read_options(rank, weight, stride, padding, dilation)
        x, channels_last = choose_layout(x, weight)
        if torch.is_grad_enabled() and any_requires_grad(x, weight, bias):
            options = steps, pads, gaps, groups, channels_last
            return Convolution.apply(x, weight, bias, options)  # type: ignore[no-any-return]
        return ops.forward_kernels(  # type: ignore[no-any-return]
            x, weight, bias, steps, pads, gaps, groups, channels_last, ops.allows_tf32(weight)
        )
    except (RuntimeError, IndexError, TypeError) as error:
        if not _is_strided(x, weight):
            return None  # Such tensors never reached a kernel, and asking first would cost time.
        raise_cause(error, rank, x, weight, bias, stride, padding, dilation, groups)
        raise


def raise_cause(error: Exception, *call: Any) -> None:
    """For the handler around an unchecked call, which goes on to raise any other error.

    `call` holds the arguments of `check_conv`, which names the one at fault.
    """
    try:
        check_conv(*call)
    except (RuntimeError, TypeError) as cause:
        raise cause from None
    if isinstance(error, RuntimeError):
        raise_if_allocation(error)


def convolve_checked(
    rank: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: str | Sizes,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    x, weight, bias = autocast(x), autocast(weight), None if bias is None else autocast(bias)
    steps, pads, gaps, groups = check_conv(rank, x, weight, bias, stride, padding, dilation, groups)

    def by_torch(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        their_padding = padding if isinstance(padding, str) else pads[:rank]
        return ops.TORCH_CONVS[rank](x, weight, bias, steps, their_padding, gaps, groups)

    def on_kernels(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x, channels_last = choose_layout(x, weight)
        return ops.forward(ConvArguments(x, weight, steps, pads, gaps, groups, channels_last, bias))

    suits_onednn = cpu.may_stride_on_onednn(x.dtype) or all(step == 1 for step in steps)
    return _route(by_torch, on_kernels, x, weight, bias, groups, suits_onednn)


def convolve_transposed(
    rank: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: int,
    dilation: Sizes,
) -> Tensor:
    torchs = transposed_ops.TORCH_CONVS[rank]
    if is_left_to_torch(x, weight, bias):
        return torchs(x, weight, bias, stride, padding, output_padding, groups, dilation)
    x, weight, bias = autocast(x), autocast(weight), None if bias is None else autocast(bias)
    steps, pads, extra, gaps, groups = check_transposed(
        rank, x, weight, bias, stride, padding, output_padding, groups, dilation
    )

    def by_torch(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return torchs(x, weight, bias, steps, pads, extra, groups, gaps)

    def on_kernels(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x, channels_last = choose_layout(x, weight)
        a = TransposedArguments(x, weight, steps, pads, extra, gaps, groups, channels_last, bias)
        return transposed_ops.forward(a)

    is_wide = transposed_ops.has_wide_output_padding(steps, extra)
    suits_onednn = cpu.may_stride_on_onednn(x.dtype) and not is_wide
    return _route(by_torch, on_kernels, x, weight, bias, groups, suits_onednn)


def _route(
    by_torch: cpu.Convolve,
    on_kernels: cpu.Convolve,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    groups: int,
    suits_onednn: bool,
) -> Tensor:
    """Runs a call that has passed its checks. `on_kernels` gets only batches of real numbers."""
    # Without channels there is nothing to compute, and torch has its own rule for the shape.
    # It convolves integers only on the CPU, and even there not with every option.
    if weight.shape[1] == 0 or not (runs_our_kernels(x) or x.dtype in INTEGERS):
        if not x.is_cpu:
            return by_torch(x, weight, bias)
        on_onednn = suits_onednn and cpu.has_onednn(x.dtype)
        return cpu.convolve(by_torch, x, weight, bias, groups, on_onednn)
    if not x.is_floating_point():

        def in_fp64(x: Tensor, weight: Tensor) -> Tensor:
            return _route(by_torch, on_kernels, x, weight, None, groups, suits_onednn)

        y = (convolve_complex if x.is_complex() else convolve_integers)(in_fp64, x, weight)
        return (y if bias is None else y + bias.view(-1, *[1] * (weight.dim() - 2))).to(x.dtype)
    if x.dim() == weight.dim():
        return on_kernels(x, weight, bias)
    return on_kernels(x.unsqueeze(0), weight, bias).squeeze(0)
