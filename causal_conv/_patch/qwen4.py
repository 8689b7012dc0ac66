"""The dilated convolution in Qwen4's per-layer embedding."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from .._causal.functions import causal_conv1d_fn, causal_conv1d_update
from .call import Call
from .mixer import Mixer


class EmbeddingConv(Mixer):
    """Before 5.26 the layer calls its Conv1d, which is then patched as any other is."""

    fingerprints: ClassVar = {"5.26": "ad65402d46"}
    replaces = ("_short_conv",)

    conv1d: torch.nn.Conv1d
    short_conv_state_len: int

    @classmethod
    def accepts(cls, layer: Any) -> bool:
        return True

    def _short_conv(self, hidden_states: Tensor, cache: Any, **keywords: Any) -> Tensor:
        call = Call(self, hidden_states, cache, keywords, state_index=1)
        x, weight, bias = hidden_states.transpose(1, 2), self.conv1d.weight, self.conv1d.bias
        options: dict[str, Any] = {"activation": "silu", "dilation": self.conv1d.dilation[0]}
        if (state := call.state_to_update(x, weight, bias)) is not None:
            return causal_conv1d_update(x, state, weight, bias, **options).transpose(1, 2)
        past, history = None, self.short_conv_state_len
        if call.cache is not None:
            past = call.append(call.tail(x, history), history, history)
        y: Tensor = causal_conv1d_fn(x, weight, bias, call.seq_idx, past, **options)
        return y.transpose(1, 2)
