"""Inkling's short convolution, which adds its input to its result."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from .._causal.functions import causal_conv1d_fn, causal_conv1d_update
from .call import Call, masked
from .documents import KEYWORD
from .mixer import Mixer


class ResidualConv(Mixer):
    """The model casts to fp32 and back. Our kernels sum in fp32 and round once, with no copies."""

    fingerprints: ClassVar = {
        "5.17": "253327f119",
        "5.21": "3e03f6be07",
        "5.24": "eeceb133cd",
        "5.25": "dafdb429e3",
    }

    conv1d: torch.nn.Conv1d
    conv_idx: int

    def forward(
        self, hidden_states: Tensor, cache: Any = None, conv_mask: Any = None, **keywords: Any
    ) -> Tensor:
        if isinstance(conv_mask, tuple):
            conv_mask, keywords[KEYWORD] = conv_mask
        call = Call(self, hidden_states, cache, keywords, self.conv_idx)
        x, residual = (
            masked(hidden_states, conv_mask).transpose(1, 2),
            hidden_states.transpose(1, 2),
        )
        weight, bias = self.conv1d.weight, self.conv1d.bias
        if (state := call.state_to_update(x, weight, bias)) is not None:
            return causal_conv1d_update(x, state, weight, bias, residual=residual).transpose(1, 2)
        past, width = None, weight.shape[2]
        if call.cache is not None:
            past = call.append(call.tail(x, width).float(), width, width - 1)
        y: Tensor = causal_conv1d_fn(x, weight, bias, call.seq_idx, past, residual=residual)
        return y.transpose(1, 2)


def send_documents_with_mask(
    _: torch.nn.Module, positional: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """A hook for the parents of these layers, which pass on `conv_mask` and no other keyword."""
    mask = keywords.get("conv_mask")
    if KEYWORD not in keywords or isinstance(mask, tuple):
        return None
    return positional, {**keywords, "conv_mask": (mask, keywords[KEYWORD])}
