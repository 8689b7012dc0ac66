"""The arguments of the split ops, and their checks."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._causal.arguments import ForwardArguments, UpdateArguments
from .._runtime.checks import refuse

MAX_PARTS = 4
_FLOAT32 = torch.finfo(torch.float32)
_LEAST_EPS, _MOST_EPS = _FLOAT32.tiny, _FLOAT32.max


class SplitArguments(NamedTuple):
    """What the forward and backward ops read. In `l2norm`, 0 stands for a part without a norm."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    initial_states: Tensor | None
    seq_idx: Tensor | None
    cu_seqlens: Tensor | None
    dilation: int
    activation: int
    sizes: Sequence[int]
    l2norm: Sequence[int]
    eps: float

    def unsplit(self) -> ForwardArguments:
        return ForwardArguments(
            self.x, self.weight, self.bias, self.initial_states, None,
            self.seq_idx, self.cu_seqlens, self.dilation, self.activation,
        )  # fmt: skip


class SplitUpdateArguments(NamedTuple):
    """The arguments of `split_update`, in the order of its schema."""

    x: Tensor
    conv_state: Tensor
    weight: Tensor
    bias: Tensor | None
    activation: int
    sizes: Sequence[int]
    l2norm: Sequence[int]
    eps: float
    cache_seqlens: Tensor | None = None
    conv_state_indices: Tensor | None = None
    cu_seqlens: Tensor | None = None
    has_initial_state: Tensor | None = None
    write_indices: Tensor | None = None
    rollback: Tensor | None = None
    dilation: int = 1

    def unsplit(self) -> UpdateArguments:
        return UpdateArguments(
            self.x, self.conv_state, self.weight, self.bias, self.activation, self.cache_seqlens,
            self.conv_state_indices, False, self.cu_seqlens, self.has_initial_state,
            self.write_indices, self.rollback, self.dilation,
        )  # fmt: skip


def with_placeholders(parts: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """An op always has `MAX_PARTS` results for the parts."""
    return *parts, *[parts[0].new_empty(0) for _ in range(len(parts), MAX_PARTS)]


def read_parts(sizes: Any, l2norm: Any, eps: Any) -> tuple[list[int], list[int], float]:
    """`sizes`, `l2norm` and `eps` as the ops take them. Plain numbers take the fewest steps."""
    if not isinstance(sizes, (tuple, list)):
        raise refuse("sizes", "be a tuple or list of channel counts", repr(sizes))
    counts, heads = [], []
    for size in sizes:
        counts.append(size if type(size) is int else _positive("sizes", size))
    if l2norm is None:
        heads = [0] * len(counts)
    elif isinstance(l2norm, (tuple, list)):
        for head in l2norm:
            is_plain = type(head) is int and head > 0
            heads.append(head if is_plain else 0 if head is None else _positive("l2norm", head))
    else:
        raise refuse("l2norm", "be None, or have None or a head size for each part", repr(l2norm))
    if type(eps) is not float:
        if isinstance(eps, bool) or not isinstance(eps, (Real, torch.SymFloat)):
            raise refuse("eps", "be a number", repr(eps))
        eps = float(eps)
    return counts, heads, eps


def _positive(name: str, count: Any) -> Any:
    # True would pass for a head of one channel.
    if isinstance(count, bool) or not isinstance(count, (Integral, torch.SymInt)) or count <= 0:
        allowed = "None or a positive integer" if name == "l2norm" else "a positive integer"
        raise refuse(f"each entry of {name}", f"be {allowed}", repr(count))
    return count if isinstance(count, torch.SymInt) else int(count)


def check_parts(a: SplitArguments | SplitUpdateArguments) -> None:
    """For the routes that never reach a compiled op, once the shape of `x` has been checked."""
    sizes, dim = a.sizes, a.x.shape[1]
    if not 1 <= len(sizes) <= MAX_PARTS or any(size <= 0 for size in sizes) or sum(sizes) != dim:
        expected = f"be 1 to {MAX_PARTS} positive channel counts that add up to dim = {dim}"
        raise refuse("sizes", expected, tuple(sizes))
    if len(a.l2norm) != len(sizes):
        raise refuse("l2norm", f"have an entry for each of the {len(sizes)} parts", len(a.l2norm))
    if not _LEAST_EPS <= a.eps <= _MOST_EPS:
        raise refuse("eps", "be a positive number in the normal range of float32", a.eps)
    for i, (size, head) in enumerate(zip(sizes, a.l2norm, strict=True)):
        if head != 0 and size % head != 0:
            expected = f"be None or a head size that divides sizes[{i}] = {size}"
            raise refuse(f"l2norm[{i}]", expected, head)
