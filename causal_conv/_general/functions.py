"""General convolution, with torch.nn.functional's meaning and the same numbers in every process."""

import torch
from torch import Tensor

from .._runtime.autograd import needs_reference
from .._runtime.checks import refuse
from .._runtime.extension import _C
from . import ops
from .arguments import ConvArguments, Sizes, check_conv, expect_tensors

TorchConv = torch.nn.Conv1d | torch.nn.Conv2d | torch.nn.Conv3d

_EMULATED = _C.backend == "emulator"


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
    On the CPU it is PyTorch's own convolution.

    Args:
        input: (batch, channels, length), or (channels, length). Any strides; where its channels
            are adjacent in memory, so are the result's.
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


def pinned_conv(module: TorchConv, x: Tensor) -> Tensor:
    """The forward of a `torch.nn.Conv1d`, `Conv2d` or `Conv3d` on our kernels. It runs no hooks."""
    if not isinstance(module, (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)):
        raise TypeError(
            "causal_conv: module must be a torch.nn.Conv1d, Conv2d or Conv3d, "
            f"got {type(module).__name__}"
        )
    rank, weight, bias = len(module.kernel_size), module.weight, module.bias
    padding = module.padding
    if module.padding_mode != "zeros":
        x, padding = _pad(module, x), (0,)
    return _convolve(rank, x, weight, bias, module.stride, padding, module.dilation, module.groups)


def _pad(module: TorchConv, x: Tensor) -> Tensor:
    """Pads by slices, whose gradients add up in a fixed order. Those of F.pad use atomics."""
    rank, mode = len(module.kernel_size), module.padding_mode
    if x.dim() != rank + 1 and x.dim() != rank + 2:
        raise refuse("input", f"have {rank + 1} or {rank + 2} dimensions", tuple(x.shape))
    channels_last = x.stride(-rank - 1) == 1
    x = x.movedim(-rank - 1, -1) if channels_last else x
    for i in range(rank):
        axis = i - rank - channels_last
        before, after = _module_padding(module, i)
        size = x.shape[axis]
        most = {"reflect": size - 1, "circular": size}.get(mode, max(before, after) * size)
        if max(before, after) > most:
            expected = f"fit {mode} padding of an axis of size {size}"
            raise refuse("padding", expected, module.padding)
        if before == after == 0:
            continue
        if mode == "reflect":
            head = x.narrow(axis, 1, before).flip(axis)
            tail = x.narrow(axis, size - 1 - after, after).flip(axis)
        elif mode == "circular":
            head, tail = x.narrow(axis, size - before, before), x.narrow(axis, 0, after)
        else:
            head, tail = _repeat(x, axis, 0, before), _repeat(x, axis, size - 1, after)
        x = torch.cat([head, x, tail], axis)
    return x.movedim(-1, -rank - 1) if channels_last else x


def _repeat(x: Tensor, axis: int, index: int, count: int) -> Tensor:
    shape = list(x.shape)
    shape[axis] = count
    return x.narrow(axis, index, 1).expand(shape)


def _module_padding(module: TorchConv, axis: int) -> tuple[int, int]:
    if not isinstance(module.padding, str):
        return module.padding[axis], module.padding[axis]
    total = (module.kernel_size[axis] - 1) * module.dilation[axis] * (module.padding == "same")
    return total // 2, total - total // 2


def runs_our_kernels(x: Tensor) -> bool:
    return (x.is_cuda or (_EMULATED and x.is_cpu)) and not needs_reference(x)


def autocast(tensor: Tensor) -> Tensor:
    """The tensor as torch's convolutions would take it, with autocast on or off."""
    device = "cuda" if tensor.is_cuda else tensor.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return tensor
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(device)) if eligible else tensor


def _is_channels_last(x: Tensor, weight: Tensor) -> bool:
    def says_so(tensor: Tensor) -> bool:
        return tensor.stride(1) == 1 and any(size > 1 for size in tensor.shape[2:])

    # An image of one channel has both layouts at once. The weight then decides, as in torch.
    return says_so(x) or (x.shape[1] == 1 and x.dim() > 3 and says_so(weight))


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
    expect_tensors(x, weight, bias)
    x, weight, bias = autocast(x), autocast(weight), None if bias is None else autocast(bias)
    steps, pads, gaps, groups = check_conv(rank, x, weight, bias, stride, padding, dilation, groups)
    # Without channels there is nothing to compute, and torch has its own rule for the shape.
    if not runs_our_kernels(x) or weight.shape[1] == 0:
        padding = padding if isinstance(padding, str) else pads[:rank]
        return ops.TORCH_CONVS[rank](x, weight, bias, steps, padding, gaps, groups)
    batch = x if x.dim() == rank + 2 else x.unsqueeze(0)
    channels_last = _is_channels_last(batch, weight)
    y = ops.forward(ConvArguments(batch, weight, steps, pads, gaps, groups, channels_last, bias))
    return y if batch is x else y.squeeze(0)
