"""The adapter for transformers' cache and keywords, the same for every layer and release."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.autograd import needs_gradient
from .documents import BOUNDARIES, KEYWORD, given_documents

CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by release and model


def first_given(*values: Any) -> Any:
    for value in values:
        if value is not None:
            return value
    return None


def masked(hidden: Tensor, mask: Tensor | None) -> Tensor:
    """`hidden` with zeros at its padding tokens."""
    return hidden if mask is None else (hidden * mask[:, :, None]).to(hidden.dtype)


def _gather(x: Tensor, tokens: Tensor) -> Tensor:
    return x.gather(2, tokens[:, None].expand(-1, x.shape[1], -1))


def _last_kept(skipped: Tensor, count: int) -> Tensor:
    """The last `count` places of each row that are not skipped. Skipped ones fill up in front."""
    return skipped.to(torch.int8).argsort(dim=1, descending=True, stable=True)[:, -count:]


class Call:
    """One call of one layer.

    A layer first asks for `state_to_update`. If there is none, it hands `append` the `tail` of
    its inputs, and convolves them whole from the states that it gets back.
    """

    def __init__(
        self,
        layer: Any,
        hidden: Tensor,
        cache: Any,
        keywords: dict[str, Any],
        mask: Tensor | None = None,
        layer_offset: int = 0,
    ) -> None:
        real = None if mask is None or hidden.shape[1] == 1 else mask.to(hidden.device, torch.bool)
        self.documents = keywords.get(KEYWORD) or given_documents(keywords, hidden, real)
        self.seq_idx = None if self.documents is None else self.documents.ids.to(hidden.device)
        self.keywords = {k: v for k, v in keywords.items() if k not in (KEYWORD, *BOUNDARIES)}
        self.cache, self.seqlen, self.state_index = cache, hidden.shape[1], layer.conv_idx
        self.layer_index = layer.layer_idx + layer_offset
        self.slot: Any = None if cache is None else cache.layers[self.layer_index]
        self.is_warm = self.slot is not None and self.slot.has_previous_state[layer.conv_idx]
        # Padding at the end of a row must not reach the cache, nor come between it and the row.
        self.skipped: Tensor | None = None
        if real is not None and self.slot is not None and not self.slot.record_past:
            before, after = real.cumsum(1) == 0, real.flip(1).cumsum(1).flip(1) == 0
            self.skipped = before | after if self.is_warm else after & ~before
            if self.is_warm:
                ids = torch.zeros_like(real).int() if self.seq_idx is None else self.seq_idx
                self.seq_idx = ids.masked_fill(self.skipped, -1)

    def state_to_update(self, *inputs: Tensor | None) -> Tensor | None:
        """The cache's conv state, if this is a step that an update kernel is to advance it by."""
        if not self.is_warm or self.slot.record_past or self.seq_idx is not None:
            return None
        state: Tensor = self.slot.conv_states[self.state_index]
        if self.seqlen > state.shape[2] or needs_gradient(state, *inputs):
            return None
        self._count_tokens(self.seqlen)
        return state

    def tail(self, x: Tensor, columns: int) -> Tensor:
        """The tokens of `x` that the cache keeps: all of them while it records for a rollback."""
        if self.skipped is None:
            return x if self.slot.record_past else x[:, :, -columns:]
        return _gather(x, _last_kept(self.skipped, columns))

    def append(self, tail: Tensor, columns: int, history: int) -> Tensor | None:
        """Stores `tail` in a conv state of `columns`, and returns the `history` that it held."""
        state, length = self.slot.conv_states[self.state_index], tail.shape[2]
        # A negative padding cuts. Either way the result is a copy.
        past = F.pad(state, (history - state.shape[2], 0)) if self.is_warm else None
        if self.documents is not None:  # what follows continues the last document
            ids = self.tail(self.documents.ids.to(tail.device)[:, None], columns)
            tail = tail.masked_fill(ids != ids[:, :, -1:], 0)
        if self.skipped is not None:  # a row with few tokens keeps some of its state
            earlier = state if self.is_warm else tail.new_zeros(*tail.shape[:2], columns)
            skipped = F.pad(self.tail(self.skipped[:, None], columns)[:, 0], (columns, 0))
            tail = _gather(torch.cat([earlier, tail], dim=2), _last_kept(skipped, columns))
            length = columns
        if self.is_warm and not self.slot.record_past and length == state.shape[2]:
            state.copy_(tail)
            self._count_tokens(self.seqlen)
        else:
            self.cache.update_conv_state(
                tail, self.layer_index, state_idx=self.state_index, conv_kernel_size=columns
            )
            self._count_tokens(self.seqlen - length)
        return past

    def recurrent_state(self) -> Tensor | None:
        return self.slot.recurrent_states[0] if self.is_warm else None

    def recurrent_states_to_keep(self) -> int:
        """After how many of the last tokens the cache wants the state, to roll a draft back."""
        if not hasattr(self.cache, "get_recurrent_states_to_keep"):  # before 5.25
            return 0
        wanted: int = self.cache.get_recurrent_states_to_keep(self.layer_index)
        return min(wanted, self.seqlen)

    def store_recurrent(self, states: list[Tensor]) -> None:
        if self.cache is not None:
            self.cache.update_recurrent_state(
                states if len(states) > 1 else states[0], self.layer_index
            )

    def _count_tokens(self, unseen: int) -> None:
        """Adds the tokens that `update_conv_state` did not see. Before 5.25 there is no count."""
        if self.state_index == 0 and hasattr(self.slot, "cumulative_length_linear"):
            self.slot.cumulative_length_linear.add_(unseen)
