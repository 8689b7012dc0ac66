"""The dilated convolution in Qwen4's per-layer embedding."""

from typing import Any

import torch
from torch import Tensor

from ..._causal.functions import causal_conv1d_fn, causal_conv1d_update
from ..copies import shallow_copy
from .call import Call, first_given
from .mixer import Mixer


class EmbeddingConv(Mixer):
    parts = ("_short_conv", "short_conv_state_len")
    replaces = "_short_conv"
    mask_name = None
    conv_idx = 1

    conv1d: torch.nn.Conv1d
    short_conv_state_len: int

    @classmethod
    def miniature(cls, layer: Any) -> Any:
        """Without the embedding, whose table is huge."""
        return super().miniature(shallow_copy(layer, {"conv1d": layer.conv1d}))

    def fused(
        self, hidden_states: Tensor, cache: Any = None, past_key_values: Any = None, **keywords: Any
    ) -> Tensor:
        cache = first_given(cache, past_key_values)
        call = Call(self, hidden_states, cache, keywords)
        x, weight, bias = hidden_states.transpose(1, 2), self.conv1d.weight, self.conv1d.bias
        options: dict[str, Any] = {"activation": "silu", "dilation": self.conv1d.dilation[0]}
        if (state := call.state_to_update(x, weight, bias)) is not None:
            return causal_conv1d_update(x, state, weight, bias, **options).transpose(1, 2)
        past, history = None, self.short_conv_state_len
        if call.cache is not None:
            past = call.append(call.tail(x, history), history, history)
        y: Tensor = causal_conv1d_fn(x, weight, bias, call.seq_idx, past, **options)
        return y.transpose(1, 2)
