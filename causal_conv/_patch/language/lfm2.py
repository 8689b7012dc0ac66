"""The gated convolution of LFM2, LFM3 and Liquid-Codec."""

import torch
from torch import Tensor

from ..._causal.functions import gated_conv1d_fn, gated_conv1d_update
from .call import Call
from .mixer import TokenMixer


class FusedGate(TokenMixer):
    parts = ("in_proj", "conv", "out_proj")
    filter_name = "conv"

    in_proj: torch.nn.Module
    conv: torch.nn.Conv1d
    out_proj: torch.nn.Module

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
