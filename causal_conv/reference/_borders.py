"""Padding by slices, whose gradients add up in a fixed order. Those of `F.pad` use atomics."""

import torch
import torch.nn.functional as F
from torch import Tensor


def pad_axis(x: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    """`axis` counts from the front, and `mode` is a `padding_mode` of torch's convolutions."""
    size = x.shape[axis]
    if before == after == 0:
        return x
    if mode == "zeros" or size == 0:
        return F.pad(x, [0, 0] * (x.dim() - 1 - axis) + [before, after])
    if mode == "reflect":
        head = x.narrow(axis, 1, before).flip(axis)
        tail = x.narrow(axis, size - 1 - after, after).flip(axis)
    elif mode == "circular":
        head, tail = x.narrow(axis, size - before, before), x.narrow(axis, 0, after)
    else:
        head = x.narrow(axis, 0, 1).expand(*x.shape[:axis], before, *x.shape[axis + 1 :])
        tail = x.narrow(axis, size - 1, 1).expand(*x.shape[:axis], after, *x.shape[axis + 1 :])
    return torch.cat([head, x, tail], axis)
