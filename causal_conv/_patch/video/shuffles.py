"""Moves values between a pixel's channels and a block of pixels, and keeps the channels last.

*Pixels* are (batch, time, height, width, channels). *Blocks* have each of the middle axes split by
a factor: (batch, time, i, height, j, width, k, channels).
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._dense.gradient import is_ordinary
from ..._runtime.torch_private import is_jit_tracing

_WORD = torch.complex128  # the widest dtype, used here only to move 16 bytes at a time


def to_pixels(x: Tensor) -> Tensor:
    return x.movedim(1, -1)


def from_pixels(pixels: Tensor) -> Tensor:
    return pixels.movedim(-1, 1)


def split(pixels: Tensor, factors: Sequence[int]) -> Tensor:
    """A view as blocks."""
    (batch, time, height, width, channels), (i, j, k) = pixels.shape, factors
    return pixels.view(batch, time // i, i, height // j, j, width // k, k, channels)


def copy(target: Tensor, source: Tensor) -> Tensor:
    """Torch copies strided tensors by the element, which is three times as fast with wide ones."""
    if is_plain(source) and is_plain(target) and _has_words(source) and _has_words(target):
        target.view(_WORD).copy_(source.view(_WORD))
        return target
    return target.copy_(source)


def is_plain(x: Tensor) -> bool:
    """Whether nothing follows this tensor's ops, so that they may treat it as mere bytes."""
    return is_ordinary(x) and not is_jit_tracing() and (x.is_cuda or x.is_cpu)


def _has_words(x: Tensor) -> bool:
    steps = x.shape[-1], x.storage_offset(), *x.stride()[:-1]
    return x.stride(-1) == 1 and math.gcd(*steps) * x.itemsize % _WORD.itemsize == 0


def merge(blocks: Tensor) -> Tensor:
    batch, time, i, height, j, width, k, channels = blocks.shape
    if is_plain(blocks) and not blocks.is_contiguous():
        blocks = copy(blocks.new_empty(blocks.shape), blocks)
    return blocks.reshape(batch, time * i, height * j, width * k, channels)


def put_phases_first(x: Tensor, axis: int, phases: int) -> Tensor:
    """A view of channels in the order (c, i, j, k), as two axes in the order (i, j, k, c)."""
    return torch.unflatten(x, axis, (-1, phases)).transpose(axis, axis + 1)


def spread(pixels: Tensor, factors: Sequence[int], *, phases_first: bool = False) -> Tensor:
    """A view as blocks, of channels in the order (c, i, j, k), or else (i, j, k, c)."""
    if phases_first:
        return torch.unflatten(pixels, 4, (*factors, -1)).permute(0, 1, 4, 2, 5, 3, 6, 7)
    return torch.unflatten(pixels, 4, (-1, *factors)).permute(0, 1, 5, 2, 6, 3, 7, 4)


def gather(pixels: Tensor, factors: Sequence[int], *, phases_first: bool = False) -> Tensor:
    """Undoes `spread`, but for flattening the last four axes."""
    order = (2, 4, 6, 7) if phases_first else (7, 2, 4, 6)
    return split(pixels, factors).permute(0, 1, 3, 5, *order)


def group_means(pixels: Tensor, size: int) -> Tensor:
    return torch.unflatten(pixels, 4, (-1, size)).mean(5)


def gather_means(pixels: Tensor, factors: Sequence[int], size: int) -> Tensor:
    """The means of groups of gathered channels. A group of whole axes needs no copy."""
    gathered = gather(pixels, factors)
    for axes in (1, 2, 3):
        if math.prod(factors[-axes:]) == size:
            return gathered.mean(tuple(range(-axes, 0))).flatten(4)
    return group_means(gathered.flatten(4), size)


def spread_repeats(pixels: Tensor, factors: Sequence[int], repeats: int) -> Tensor:
    """Spreads repeated channels. Repeats that fill whole axes are left to broadcasting."""
    for axes in (1, 2, 3):
        if math.prod(factors[-axes:]) == repeats:
            return spread(pixels, (*factors[:-axes], *[1] * axes))
    return spread(pixels.repeat_interleave(repeats, 4), factors)
