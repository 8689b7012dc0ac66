"""Moves the states of an update out of their pool, and back."""

import torch
from torch import Tensor

from .._causal.arguments import StateShape, UpdateArguments
from .._runtime.checks import refuse
from .._runtime.tools import is_traced, needs_torch_ops
from .._runtime.torch_private import in_functorch_transform


def can_read_values(indices: Tensor) -> bool:
    """Whether checking them would neither stall a device nor break a trace."""
    is_watched = is_traced(indices) or in_functorch_transform() or needs_torch_ops(indices)
    return indices.is_cpu and not is_watched


class Rows:
    """The first rows of the pool, which are the states of an update without index tensors."""

    def __init__(self, sequences: int) -> None:
        self.sequences = sequences

    def read(self, pool: Tensor) -> Tensor:
        return pool[: self.sequences].clone()

    def write(self, pool: Tensor, states: Tensor, tokens: Tensor | int) -> None:
        pool[: self.sequences] = states

    def overwrite_unserved(self, y: Tensor, cu_seqlens: Tensor | None) -> Tensor:
        return y


def find_states(a: UpdateArguments, sizes: StateShape) -> "Rows | Slots":
    indices = a.cache_seqlens, a.conv_state_indices, a.has_initial_state, a.write_indices
    is_plain = all(tensor is None for tensor in (*indices, a.rollback))
    return Rows(sizes[0]) if is_plain else Slots(a, sizes)


class Slots:
    def __init__(self, a: UpdateArguments, sizes: StateShape) -> None:
        pool, counts, has_initial = a.conv_state, a.cache_seqlens, a.has_initial_state
        sequences, _, history = sizes
        slots, _, self.length = pool.shape
        own = torch.arange(sequences, device=pool.device)
        self.counts = counts
        self.columns = torch.arange(self.length, device=pool.device)
        self.read_slots = own if a.conv_state_indices is None else a.conv_state_indices.long()
        self.write_slots = self.read_slots if a.write_indices is None else a.write_indices.long()
        self.dropped = torch.zeros_like(own) if a.rollback is None else a.rollback.long()
        self.padding = self.read_slots < 0

        spare = self.length - history
        faults = {
            ("conv_state_indices", f"be under {slots}"): self.read_slots >= slots,
            ("write_indices", f"be under {slots}"): self.write_slots >= slots,
            ("rollback", f"be from 0 to {spare}"): (self.dropped < 0) | (self.dropped > spare),
            ("cache_seqlens", "not be negative"): (own if counts is None else counts) < 0,
        }
        self.invalid = torch.stack(list(faults.values())).any(0) & ~self.padding
        live = ~self.padding & ~self.invalid
        self.reads = live if has_initial is None else live & has_initial.bool()
        self.writes = live & (self.write_slots >= 0)
        if can_read_values(own):
            for (name, expected), faulty in faults.items():
                if where := (faulty & self.invalid).nonzero().flatten().tolist():
                    raise refuse(name, expected, f"another value for sequences {where}")
            self._check_no_clash(own)

    def _check_no_clash(self, own: Tensor) -> None:
        written = self.write_slots[:, None]
        used = (written == self.read_slots) & self.reads | (
            written == self.write_slots
        ) & self.writes
        if clashes := (used & self.writes[:, None] & (own[:, None] != own)).nonzero().tolist():
            raise refuse(
                "write_indices and conv_state_indices",
                "not let one sequence write a slot that another uses",
                f"sequences {clashes[0]}",
            )

    def read(self, pool: Tensor) -> Tensor:
        """(sequences, dim, state_len), newest last."""
        if pool.numel() == 0:
            return pool.new_zeros(self.reads.shape[0], *pool.shape[1:])
        column = self.columns - self.dropped[:, None]
        if self.counts is not None:
            column = (column + self.counts[:, None] % self.length) % self.length
        wanted = self.reads[:, None] & (column >= 0)
        slot = torch.where(self.reads, self.read_slots, 0)
        past = pool.transpose(1, 2)[slot[:, None], torch.where(wanted, column, 0)]
        return torch.where(wanted[..., None], past, 0).transpose(1, 2)

    def write(self, pool: Tensor, states: Tensor, tokens: Tensor | int) -> None:
        if pool.numel() == 0 or states.shape[0] == 0:
            return
        if self.counts is not None:
            oldest = self.counts % self.length + tokens
            column = (self.columns - oldest[:, None]) % self.length
            states = states.gather(2, column[:, None].expand_as(states))
        # Those that store nothing repeat the first one that does, or else put slot 0 back as it
        # is: picking out the others would stall the device.
        first = self.writes.int().argmax(0, keepdim=True)
        own = torch.arange(states.shape[0], device=first.device)
        source = torch.where(self.writes, own, first)
        any_writes = self.writes.any()
        slots = torch.where(any_writes, self.write_slots[source], 0)
        rows = torch.where(any_writes, states[source], pool[:1])
        is_repeat = ~self.writes & (own != first)  # each would get the slot's gradient again
        pool[slots] = torch.where(is_repeat[:, None, None], rows.detach(), rows).to(pool.dtype)

    def overwrite_unserved(self, y: Tensor, cu_seqlens: Tensor | None) -> Tensor:
        """`y` with 0 for padding sequences, and NaN for those with an index out of range."""
        for flags, value in ((self.padding, 0.0), (self.invalid, torch.nan)):
            tokens = flags[:, None]
            if cu_seqlens is not None:
                t = torch.arange(y.shape[2], device=y.device)
                inside = (cu_seqlens[:-1, None] <= t) & (t < cu_seqlens[1:, None])
                tokens = (tokens & inside).any(0, keepdim=True)
            y = y.masked_fill(tokens[:, None], value)
        return y
