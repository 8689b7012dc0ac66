"""Where a light layer keeps its latest inputs in fairseq's `incremental_state`."""

import uuid
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._runtime.history import can_follow, for_reading, overwrite

IncrementalState = dict[str, Any]

_PREFIX = "causal_conv."
_WRITES_A_STEP = 2  # a token, and a new order of the beams
_MOST_KEYS = 64  # a layer may be copied at every step of a training run

# The layer of this process that took each key.
_owners: WeakValueDictionary[str, "Incremental"] = WeakValueDictionary()


class Incremental(nn.Module):
    """A layer with a buffer, (history, batch, channels), in each dict that it decodes with.

    A copy of a layer may carry on with the original's states, or be the next layer of a stack and
    share new ones with it. So both keep the keys of the states that had begun, and each takes a
    new key for those that begin later.
    """

    _key: str
    _former_keys: tuple[str, ...] = ()

    def __init__(self) -> None:
        super().__init__()
        self._take_key()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        original = _owners.get(state.get("_key", ""))
        if original is not None and original._key == self._key:
            original._take_key()
        self._take_key()

    def reorder_incremental_state(
        self, incremental_state: IncrementalState | None, new_order: Tensor
    ) -> None:
        """Makes batch row `i` of this layer's buffer the old row `new_order[i]`."""
        if incremental_state and (key := self._key_in(incremental_state)) in incremental_state:
            buffer, order = incremental_state[key], new_order.clone()
            if len(order) == buffer.shape[1] and is_writable(buffer):
                overwrite(buffer, order, _reorder, _WRITES_A_STEP * len(buffer))
            else:
                incremental_state[key] = buffer.index_select(1, order)

    def _take_key(self) -> None:
        if hasattr(self, "_key"):
            self._former_keys = (self._key, *self._former_keys)[:_MOST_KEYS]
        self._key = f"{_PREFIX}{uuid.uuid4().hex}.input_buffer"
        _owners[self._key] = self

    def _key_in(self, incremental_state: IncrementalState) -> str:
        if self._key not in incremental_state:
            for key in self._former_keys:
                if key in incremental_state:
                    return key
        return self._key

    def _store(
        self, incremental_state: IncrementalState, tail: Tensor, tokens: int, history: int
    ) -> None:
        """Appends `tail`, a copy of the last of `tokens` new inputs, by ops that autograd follows.

        The buffer keeps its shape and its memory, so that a CUDA graph can replay a step. So it
        has zeros for what came before the first token.
        """
        key = self._key_in(incremental_state)
        old = buffer = incremental_state.get(key)
        if (
            old is not None
            and len(old) == history
            and holds_exactly(old, tail)
            and is_writable(old)
        ):
            overwrite(old, tail, _shift, _WRITES_A_STEP * history)
        else:
            inputs = tail if old is None else torch.cat([for_reading(old), tail])
            kept = F.pad(inputs, (0, 0, 0, 0, history - len(inputs), 0))  # this cuts, too
            buffer = incremental_state[key] = kept.contiguous()
        count_tokens(buffer, old, tokens)

    def _expect_first_step(self, incremental_state: IncrementalState, tokens: int) -> None:
        """At a first step, the only buffers are those that other layers have just made."""
        for key, buffer in incremental_state.items():
            if not str(key).startswith(_PREFIX):
                continue
            owner = _owners.get(key)
            if owner is None or (
                getattr(buffer, "tokens_seen", 0) > tokens and _are_alike(self, owner)
            ):
                raise RuntimeError(
                    "causal_conv: incremental_state has earlier tokens of another layer, and none "
                    "of this one. Only that layer, and copies made of it since, can continue them. "
                    "A layer that was rebuilt from a state dict needs a new incremental_state."
                )


def _shift(buffer: Tensor, tail: Tensor) -> None:
    buffer.copy_(torch.cat([buffer[len(tail) :], tail]))


def _reorder(buffer: Tensor, order: Tensor) -> None:
    buffer.copy_(buffer.index_select(1, order))


def count_tokens(buffer: Any, old: Tensor | None, tokens: int) -> None:
    if not is_compiling():
        buffer.tokens_seen = getattr(old, "tokens_seen", 0) + tokens


def holds_exactly(buffer: Tensor, inputs: Tensor) -> bool:
    dtype = buffer.dtype
    return dtype == inputs.dtype or dtype == torch.promote_types(dtype, inputs.dtype)


def is_writable(buffer: Tensor) -> bool:
    return can_follow(buffer) or torch.is_inference_mode_enabled()


def _are_alike(a: nn.Module, b: nn.Module) -> bool:
    pairs = zip(a.parameters(), b.parameters(), strict=False)
    return repr(a) == repr(b) and all(p.equal(q.to(p)) for p, q in pairs)
