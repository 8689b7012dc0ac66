"""The gated convolution of LFM2, LFM3 and Liquid-Codec."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from .._causal.functions import gated_conv1d_fn, gated_conv1d_update
from .call import Call
from .mixer import TokenMixer, new_fused

_new_fused = new_fused  # stored models name it here


class FusedGate(TokenMixer):
    fingerprints: ClassVar = {
        "5.17": "66aa0c2ca1",
        "5.21": "18c8c4fe98",
        "5.22": "12447bbc92",
        "5.24": "5a817767e2",
        "5.25": "909df6fed8",
    }
    filter_name = "conv"

    in_proj: torch.nn.Module
    conv: torch.nn.Conv1d
    out_proj: torch.nn.Module

    @classmethod
    def accepts(cls, layer: Any) -> bool:
        parts = dict([*layer.named_children(), *layer.named_parameters(recurse=False)])
        return parts.keys() == {"in_proj", "conv", "out_proj"} and super().accepts(layer)

    def mix(self, hidden: Tensor, call: Call) -> Tensor:
        bcx, weight, bias = self.in_proj(hidden).transpose(1, 2), self.conv.weight, self.conv.bias
        if (state := call.state_to_update(bcx, weight, bias)) is not None:
            y = gated_conv1d_update(bcx, state, weight, bias)
        else:
            past, width = None, weight.shape[2]
            if call.cache is not None:
                in_gate, _, x = call.tail(bcx, width).chunk(3, dim=1)
                past = call.append(in_gate * x, width, width - 1)
            y = gated_conv1d_fn(bcx, weight, bias, seq_idx=call.seq_idx, initial_states=past)
        result: Tensor = self.out_proj(y.transpose(1, 2))
        return result

    # A stored layer that accelerate once hooked names its bound forward so.
    _forward_5_17 = _forward_5_27 = property(lambda self: type(self).forward.__get__(self))
