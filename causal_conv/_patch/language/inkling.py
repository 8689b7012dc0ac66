"""Inkling's short convolution, which adds its input to its result."""

import math
from typing import Any

import torch
from torch import Tensor

from ..._causal.functions import causal_conv1d_fn, causal_conv1d_update
from .call import Call, first_given, masked
from .documents import KEYWORD
from .mixer import Mixer


class ResidualConv(Mixer):
    """The model casts to fp32 and back. Our kernels sum in fp32 and round once, with no copies."""

    parts = ("conv1d", "conv_idx")
    mask_name = "conv_mask"

    conv1d: torch.nn.Conv1d

    def fused(
        self,
        hidden: Tensor,
        cache: Any = None,
        conv_mask: Any = None,
        past_key_values: Any = None,
        dynamic_input: Tensor | None = None,  # only the dynamic layer reads it
        cache_offset: int = 0,
        **keywords: Any,
    ) -> Tensor:
        if isinstance(conv_mask, tuple):
            conv_mask, keywords[KEYWORD] = conv_mask
        cache = first_given(cache, past_key_values)
        call = Call(self, hidden, cache, keywords, conv_mask, cache_offset)
        x, residual = masked(hidden, conv_mask).transpose(1, 2), hidden.transpose(1, 2)
        return self.convolve(x, residual, call).transpose(1, 2)

    def convolve(self, x: Tensor, residual: Tensor, call: Call) -> Tensor:
        weight, bias = self.conv1d.weight, self.conv1d.bias
        if (state := call.state_to_update(x, weight, bias)) is not None:
            return causal_conv1d_update(x, state, weight, bias, residual=residual)
        past, width = None, weight.shape[2]
        if call.cache is not None:
            past = call.append(call.tail(x, width).float(), width, width - 1)
        y: Tensor = causal_conv1d_fn(x, weight, bias, call.seq_idx, past, residual=residual)
        return y


class ScaledResidualConv(ResidualConv):
    """Inkling 2's static layer."""

    parts = ResidualConv.parts

    def convolve(self, x: Tensor, residual: Tensor, call: Call) -> Tensor:
        return super().convolve(x, residual, call) / math.sqrt(self.conv1d.kernel_size[0] + 1)


def send_documents_with_mask(
    _: torch.nn.Module, positional: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """A hook for the parents of these layers, which pass on `conv_mask` and no other keyword."""
    mask = keywords.get("conv_mask")
    if KEYWORD not in keywords or isinstance(mask, tuple):
        return None
    return positional, {**keywords, "conv_mask": (mask, keywords[KEYWORD])}
