"""A step over a pool of states: its shape, its inputs and its floor."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .harness import DEVICE, Contender, Floor

integers = partial(torch.tensor, dtype=torch.int32, device=DEVICE)


@dataclass(frozen=True)
class Step:
    batch: int
    seqlen: int = 1
    packing: str | None = None  # equal, or ragged: from one token to seqlen
    dim: int = 8192
    width: int = 4
    dilation: int = 1
    spare: int = 0  # columns of a slot beyond the history
    channel_first: bool = False
    dim_first: bool = False  # the pool is stored (slots, dim, columns)
    dtype: torch.dtype = torch.bfloat16
    weight_dtype: torch.dtype | None = None
    state_dtype: torch.dtype | None = None
    bias: bool = True
    gated: bool = False
    flags: bool = False  # every eighth sequence has no initial state
    write_slots: bool = False
    rollback: bool = False
    ring: bool = False

    @property
    def history(self) -> int:
        return (self.width - 1) * self.dilation

    @property
    def columns(self) -> int:
        return self.history + self.spare

    def draw(self, least: int, most: int) -> list[int]:
        """A number for each sequence, the same in every run."""
        return random.Random(f"{least} to {most}").choices(range(least, most + 1), k=self.batch)

    @cached_property
    def lengths(self) -> list[int]:
        return self.draw(1 if self.packing == "ragged" else self.seqlen, self.seqlen)

    @property
    def has_initial_state(self) -> list[bool]:
        return [not self.flags or i % 8 != 7 for i in range(self.batch)]

    @property
    def dropped(self) -> list[int]:
        return self.draw(0, self.spare if self.rollback else 0)

    def options(self) -> dict[str, Any]:
        """The keywords of our update. All sets of inputs share them, as a model's layers do."""
        # Slot 0 stays unused, since vLLM takes it for padding.
        slots = random.Random(0).sample(range(1, 2 * self.batch + 1), 2 * self.batch)
        options: dict[str, Any] = {
            "conv_state_indices": integers(slots[: self.batch]),
            "dilation": self.dilation,
        }
        if not self.gated:
            options["activation"] = "silu"
        if self.packing:
            options["cu_seqlens"] = integers([0, *accumulate(self.lengths)])
        if self.flags:
            options["has_initial_state"] = integers(self.has_initial_state).bool()
        if self.write_slots:
            options["write_indices"] = integers(slots[self.batch :])
        if self.rollback:
            options["rollback"] = integers(self.dropped)
        if self.ring:
            options["cache_seqlens"] = integers(self.draw(0, 1000))
        return options

    def make_inputs(self) -> tuple[Any, ...]:
        """x, the pool, the weight and the bias."""

        def randn(*sizes: int, dtype: torch.dtype | None = None, swapped: bool = False) -> Tensor:
            order = (0, 2, 1) if swapped else tuple(range(len(sizes)))
            like: dict[str, Any] = {"dtype": dtype or self.dtype, "device": DEVICE}
            return torch.empty_permuted(sizes, order, **like).normal_()

        rows, tokens = (1, sum(self.lengths)) if self.packing else (self.batch, self.seqlen)
        channels, slots = self.dim * (3 if self.gated else 1), 2 * self.batch + 1
        x = randn(rows, channels, tokens, swapped=not self.channel_first)
        return (
            x if self.packing or tokens > 1 else x[..., 0],
            randn(
                slots, self.dim, self.columns, dtype=self.state_dtype, swapped=not self.dim_first
            ),
            randn(self.dim, self.width, dtype=self.weight_dtype),
            randn(self.dim, dtype=self.weight_dtype) if self.bias else None,
        )

    def columns_moved(self) -> int:
        """The columns of state that our update must read or write, over all sequences."""
        moved = 0
        sequences = zip(self.lengths, self.has_initial_state, self.dropped, strict=True)
        for length, reads, dropped in sequences:
            kept = 0 if self.ring else self.columns - dropped - length
            written = min(length, self.columns) if self.ring else self.columns
            moved += reads * max(self.history, kept) + written
        return moved

    def floor(self, columns: int | None = None) -> Floor:
        """A copy of as many bytes as x, y and that many columns of state have together.

        The rotation is sized by the floor, so it is the slots in use that exceed L2.
        """
        columns = self.columns_moved() if columns is None else columns
        size = sum(self.lengths) * (4 if self.gated else 2) * self.dtype.itemsize
        size += columns * (self.state_dtype or self.dtype).itemsize
        return Floor(size * self.dim // (2 * self.dtype.itemsize), self.dtype, 2)


def stepping(function: Callable[..., Tensor], **options: Any) -> Contender:
    """Its results are y and all that the call writes: the pool, and any input after the bias."""
    return lambda x, pool, weight, bias, *buffers: (
        lambda: (function(x, pool, weight, bias, *buffers, **options), pool, *buffers)
    )
