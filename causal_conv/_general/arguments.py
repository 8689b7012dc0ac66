"""The one set of checks of general convolution, on every device and while tracing."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime.checks import FLOATS, refuse
from .._runtime.extension import not_a_tensor

Sizes = int | Sequence[int]
MAX_SIZE = 2**31 - 1
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_AXIS_NAMES = {1: "length", 2: "height, width", 3: "depth, height, width"}


class ConvArguments(NamedTuple):
    """What the forward and backward ops read. Each list has one value an axis."""

    input: Tensor
    weight: Tensor
    stride: Sequence[int]
    padding: Sequence[int]  # before each axis, then after each
    dilation: Sequence[int]
    groups: int
    channels_last: bool
    bias: Tensor | None = None


class TransposedArguments(NamedTuple):
    """The same for a transposed convolution."""

    input: Tensor
    weight: Tensor
    stride: Sequence[int]
    padding: Sequence[int]  # what is cut from both ends of each axis of the result
    output_padding: Sequence[int]  # what is then added to its end
    dilation: Sequence[int]
    groups: int
    channels_last: bool
    bias: Tensor | None = None


def _integer(name: str, value: Any, given: Any) -> int:
    if isinstance(value, int | torch.SymInt) and not isinstance(value, bool):
        return value  # type: ignore[return-value]
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"causal_conv: {name} must be made of integers, got {given!r}")
    return operator.index(value)


def per_axis(name: str, given: Sizes, rank: int, least: int) -> list[int]:
    """One integer for each axis, from one for all or one for each."""
    if type(given) is int and least <= given <= MAX_SIZE:
        return [given] * rank
    values = given if isinstance(given, tuple | list) else (given,)
    if len(values) != rank and len(values) != 1:
        raise refuse(name, f"be an integer, or a sequence of {rank}", given)
    integers = [value if type(value) is int else _integer(name, value, given) for value in values]
    for value in integers:
        if not least <= value <= MAX_SIZE:
            raise refuse(name, f"be at least {least} and under 2^31", given)
    return integers if len(integers) == rank else integers * rank


def _padding(padding: str | Sizes, weight: Tensor, stride: list[int], gaps: list[int]) -> list[int]:
    if not isinstance(padding, str):
        return per_axis("padding", padding, len(gaps), 0) * 2
    if padding == "valid":
        return [0] * (2 * len(gaps))
    if padding != "same":
        raise refuse("padding", 'be "same", "valid" or numbers', repr(padding))
    if max(stride) != 1:
        raise refuse("stride", 'be 1 with padding="same"', tuple(stride))
    spans = spans_of(weight, gaps)
    return [(span - 1) // 2 for span in spans] + [span // 2 for span in spans]


def spans_of(weight: Tensor, gaps: Sequence[int]) -> list[int]:
    return [(weight.shape[2 + i] - 1) * gap + 1 for i, gap in enumerate(gaps)]


def read_options(
    rank: int, weight: Tensor, stride: Sizes, padding: str | Sizes, dilation: Sizes
) -> tuple[Sequence[int], Sequence[int], Sequence[int]]:
    """(stride, padding, dilation) as the ops take them."""
    steps, gaps = per_axis("stride", stride, rank, 1), per_axis("dilation", dilation, rank, 1)
    return steps, _padding(padding, weight, steps, gaps), gaps


def transposed_sizes(
    x: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    output_padding: Sequence[int],
    dilation: Sequence[int],
) -> list[int]:
    """The sizes of a transposed convolution's result, after its channels."""
    sizes, spans = x.shape[-len(stride) :], spans_of(weight, dilation)
    return [
        (sizes[i] - 1) * step + spans[i] - 2 * padding[i] + output_padding[i]
        for i, step in enumerate(stride)
    ]


def _check_tensors(
    rank: int, x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, transposed: bool
) -> None:
    if x.dim() != rank + 2 and x.dim() != rank + 1:
        expected = f"have shape (batch, channels, {_AXIS_NAMES[rank]}), or lack the batch"
        raise refuse("input", expected, tuple(x.shape))
    if weight.dim() != rank + 2:
        outer, inner = ("in", "out") if transposed else ("out", "in")
        expected = f"have shape ({outer}_channels, {inner}_channels / groups, {_AXIS_NAMES[rank]})"
        raise refuse("weight", expected, tuple(weight.shape))
    if x.dtype not in FLOATS and x.dtype not in INTEGERS and not x.dtype.is_complex:
        expected = "be float16, bfloat16, float32, float64, complex, uint8 or a signed integer"
        raise refuse("input", expected, x.dtype)
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.device != x.device:
            raise refuse(name, f"be on the device of the input, {x.device}", tensor.device)
        if tensor is not None and tensor.dtype != x.dtype:
            raise refuse(name, f"have the dtype of the input, {x.dtype}", tensor.dtype)

    rows, columns = weight.shape[0], weight.shape[1] * groups
    filters, channels = (columns, rows) if transposed else (rows, columns)
    if groups < 1 or rows % groups != 0:
        noun = "input channels" if transposed else "filters"
        raise refuse("groups", f"be a positive divisor of the weight's {rows} {noun}", groups)
    if rows == 0 or filters == 0 or 0 in weight.shape[2:]:
        raise refuse("weight", "have a filter, and a tap along each axis", tuple(weight.shape))
    if x.shape[-rank - 1] != channels:
        expected = f"have {channels} channels for weight {tuple(weight.shape)}"
        raise refuse("input", f"{expected} and groups={groups}", tuple(x.shape))
    if bias is not None and (bias.dim() != 1 or bias.shape[0] != filters):
        raise refuse("bias", f"have shape ({filters},)", tuple(bias.shape))


def check_conv(
    rank: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: str | Sizes,
    dilation: Sizes,
    groups: int,
) -> tuple[Sequence[int], Sequence[int], Sequence[int], int]:
    """Returns (stride, padding, dilation, groups). Padding is before each axis, then after."""
    groups = _integer("groups", groups, groups)
    _check_tensors(rank, x, weight, bias, groups, transposed=False)
    steps, pads, gaps = read_options(rank, weight, stride, padding, dilation)
    sizes, spans = x.shape[-rank:], spans_of(weight, gaps)
    for i in range(rank):
        padded = sizes[i] + pads[i] + pads[rank + i]
        if padded < spans[i]:
            expected = f"be, with its padding, as large as the dilated filter, {tuple(spans)}"
            raise refuse("input", expected, f"shape {tuple(x.shape)} and padding {padding!r}")
        if sizes[i] == 0 and 0 not in x.shape[:-rank]:
            raise refuse("input", "be empty only in its batch or its channels", tuple(x.shape))
    return steps, pads, gaps, groups


def check_transposed(
    rank: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: int,
    dilation: Sizes,
) -> tuple[Sequence[int], Sequence[int], Sequence[int], Sequence[int], int]:
    """Returns (stride, padding, output_padding, dilation, groups)."""
    groups = _integer("groups", groups, groups)
    _check_tensors(rank, x, weight, bias, groups, transposed=True)
    steps, gaps = per_axis("stride", stride, rank, 1), per_axis("dilation", dilation, rank, 1)
    pads = per_axis("padding", padding, rank, 0)
    extra = per_axis("output_padding", output_padding, rank, 0)
    for i, size in enumerate(transposed_sizes(x, weight, steps, pads, extra, gaps)):
        if x.shape[i - rank] == 0:
            raise refuse("input", "be empty only in its batch", tuple(x.shape))
        if extra[i] >= max(steps[i], gaps[i]):
            expected = f"be under the stride, {tuple(steps)}, or the dilation, {tuple(gaps)}"
            raise refuse("output_padding", expected, tuple(extra))
        if size < 1:
            expected = f"leave some of the result of an input of shape {tuple(x.shape)}"
            raise refuse("padding", expected, padding)
    return steps, pads, extra, gaps, groups


def expect_tensors(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    for name, value in (("input", x), ("weight", weight), ("bias", x if bias is None else bias)):
        if not isinstance(value, Tensor):
            raise not_a_tensor(name, value)
