"""The public `Stream`: its states, its slots, and the checks of a call."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from .._general.functions import autocast
from .._runtime.checks import INTEGERS, expect, refuse
from .._runtime.extension import not_a_tensor
from .proof import prove
from .step import Step

Slots = Tensor | Sequence[int] | None


class Stream(nn.Module):
    """Runs a stack of causal convolutions chunk by chunk, for up to `slots` sequences at a time.

    A slot's chunks, joined, are what one long call of `module` gives. `module` is not changed, and
    its weights are read at each call. A `ModuleList` counts as its members in turn. A module that
    looks ahead, or remembers by other means, is refused with the layer's name.

    The states are buffers, so they are in `state_dict()` and follow `to()`. A call that fails, as
    for lack of memory, leaves them as they were.

    Attributes:
        hop: a chunk's length must be a multiple of this.
        lead_in: the zeros that each sequence's output starts with. Only a module that trims its
            start has any, such as Qwen3-Omni's vocoder.
    """

    states: Tensor  # a row for each slot, so that one launch can copy or clear all of its layers
    position: Tensor | None  # each slot's count of hops, if a layer treats the first ones apart

    def __init__(self, module: nn.Module, slots: int = 1) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            kind = type(module).__name__
            raise TypeError(f"causal_conv: module must be a torch.nn.Module, got {kind}")
        if operator.index(slots) < 1:
            raise refuse("slots", "be at least 1", slots)
        plan = prove(module)
        self.module, self.slots = module, operator.index(slots)
        self.channels, self.hop, self.lead_in = plan.channels, plan.hop, plan.lead_in
        self.training = module.training
        with torch.inference_mode(False):
            like = autocast(next(module.parameters()).new_empty(0))
            self.register_buffer("states", like.new_zeros(slots, plan.state_size))
            position = like.new_zeros(slots, dtype=torch.int64) if plan.needs_position else None
            self.register_buffer("position", position)

    @torch.no_grad()
    def forward(self, x: Tensor, slots: Slots = None) -> Tensor:
        """The next outputs for `x`, (batch, channels, time). It does not wait for the GPU.

        Args:
            slots: each row's slot, by default its own number. A negative one is padding, whose
                output is 0. In a CUDA graph they must be a tensor on the GPU.
        """
        states, position = self.states, self.position
        self._check(x, states, slots is None)
        indices = None if slots is None else self._indices(slots, x.device, distinct=True)
        expect("slots", indices, x, (len(x),), INTEGERS)
        rows = slice(len(x)) if indices is None else indices.clamp(0, self.slots - 1).long()
        hops = x.shape[2] // self.hop
        step = Step(states, indices, None if position is None else position[rows], max(hops, 1))

        with _undone_on_failure(states, rows):
            y = step.silenced(step.run(self.module, x))
            if indices is not None and y is not step.served:
                y = y.masked_fill((indices < 0).view(-1, 1, 1), 0)
            y = y.contiguous()
            # The position is written last, when nothing else can fail.
            if position is not None and indices is not None:
                position.index_add_(0, rows, (rows == indices) * hops)  # type: ignore[arg-type]
            elif position is not None:
                position[rows].add_(hops)
        return y

    @torch.no_grad()
    def reset(self, slots: Slots | int = None) -> None:
        """Starts these slots afresh, by default all. A negative one is padding."""
        device = self.states.device
        chosen = torch.ones((), dtype=torch.bool, device=device)
        if slots is not None:
            indices = self._indices(slots, device, distinct=False).flatten()
            chosen = (torch.arange(self.slots, device=device)[:, None] == indices).any(1)
        self.states.masked_fill_(chosen[..., None], 0)
        if self.position is not None:
            self.position.masked_fill_(chosen, 0)

    def _check(self, x: Tensor, states: Tensor, takes_own_slots: bool) -> None:
        if not isinstance(x, Tensor):
            raise not_a_tensor("x", x)
        if x.dim() != 3 or x.shape[1] != self.channels:
            raise refuse("x", f"have shape (batch, {self.channels}, time)", tuple(x.shape))
        if x.shape[2] % self.hop:
            expected = f"have a multiple of {self.hop} tokens, which the strides divide"
            raise refuse("x", expected, x.shape[2])
        if takes_own_slots and len(x) > self.slots:
            raise refuse("x", f"have at most a row for each of the {self.slots} slots", len(x))
        if x.device != states.device:
            raise refuse("x", f"be on the device of the stream, {states.device}", x.device)
        if x.dtype is not states.dtype and not torch.is_autocast_enabled(x.device.type):
            raise refuse("x", f"have the dtype of the stream, {states.dtype}", x.dtype)

    def _indices(self, slots: Slots | int, device: torch.device, *, distinct: bool) -> Tensor:
        """Slots on the host are checked. Reading those on the GPU would wait for it."""
        if isinstance(slots, Tensor) and not slots.is_cpu:
            indices = slots
        else:
            try:
                indices = torch.as_tensor(slots, device="cpu")
            except (RuntimeError, TypeError, ValueError):
                expected = "a list of integers or a tensor"
                raise TypeError(f"causal_conv: slots must be {expected}, got {slots!r}") from None
            indices = indices if indices.numel() else indices.long()
        if indices.dtype not in INTEGERS:
            raise refuse("slots", "be int32 or int64", indices.dtype)
        if not indices.is_cpu:
            return indices
        live = [slot for slot in indices.flatten().tolist() if slot >= 0]
        if max(live, default=0) >= self.slots:
            raise refuse("slots", f"be under {self.slots}", max(live))
        if distinct and len(set(live)) != len(live):
            raise refuse("slots", "not name a slot twice", live)
        if device.type != "cuda":
            return indices.to(device)
        if torch.cuda.is_current_stream_capturing():
            raise refuse("slots", "be a tensor on the GPU while a graph is captured", "host values")
        return indices.clone().pin_memory().to(device, non_blocking=True)

    def extra_repr(self) -> str:
        return f"slots={self.slots}, hop={self.hop}, lead_in={self.lead_in}"


@contextmanager
def _undone_on_failure(states: Tensor, rows: Tensor | slice) -> Iterator[None]:
    """Each layer advances its own state, so a failure would leave a slot partly a step ahead."""
    if states.is_cuda and torch.cuda.is_current_stream_capturing():
        yield  # A capture writes nothing, and a replay allocates nothing.
        return
    before = states.index_select(0, rows) if isinstance(rows, Tensor) else states[rows].clone()
    try:
        yield
    except BaseException:
        states[rows] = before
        raise
