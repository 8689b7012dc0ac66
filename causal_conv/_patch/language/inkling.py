"""Inkling's short convolutions, which add their input to their result."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._causal.functions import causal_conv1d_fn, causal_conv1d_update
from ..._light.functions import dynamicconv1d
from ..retype import plain_class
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


class DynamicResidualConv(Mixer):
    """Inkling 2's dynamic layer, whose taps are a channel's own plus its head's for this token.

    The model builds their sum for every channel and token in fp32. Here each part has its kernel.
    """

    parts = ("static_weight", "weight_proj", "num_heads", "conv_idx", "layer_idx")
    mask_name = "conv_mask"

    static_weight: Tensor
    weight_proj: torch.nn.Linear
    num_heads: int

    def fused(
        self,
        hidden: Tensor,
        dynamic_input: Tensor,
        cache: Any = None,
        conv_mask: Tensor | None = None,
        past_key_values: Any = None,
        cache_offset: int = 0,
        **keywords: Any,
    ) -> Tensor:
        cache = first_given(cache, past_key_values)
        call = Call(self, hidden, cache, keywords, conv_mask, cache_offset)
        x, width = masked(hidden, conv_mask).transpose(1, 2), self.static_weight.shape[0]
        # The model counts taps from the newest. Its scale and its residual go into the taps.
        scale = 1 / math.sqrt(2 * width + 1)
        filters = self.weight_proj(dynamic_input).unflatten(2, (self.num_heads, width))
        filters = (scale * filters.flip(3).float()).permute(0, 2, 3, 1)
        static = self.static_weight.float()
        static = scale * torch.cat([static[1:].flip(0), static[:1] + 1]).T

        state = past = call.state_to_update(x, static, filters)
        if state is None and call.cache is not None:
            past = call.append(call.tail(x, width).float(), width, width - 1)
            past = None if past is None else past.to(x.dtype)  # which is what it came from
        dynamic = dynamicconv1d(x, filters, seq_idx=call.seq_idx, initial_states=past)
        if conv_mask is not None:  # The residual alone is not masked.
            dynamic = dynamic + scale * (hidden.transpose(1, 2) - x)
        if state is not None:
            return causal_conv1d_update(x, state, static, residual=dynamic).transpose(1, 2)
        y: Tensor = causal_conv1d_fn(x, static, None, call.seq_idx, past, residual=dynamic)
        return y.transpose(1, 2)

    @classmethod
    def matches(cls, layer: Any) -> bool:
        return all(hasattr(layer, part) for part in cls.parts)

    @classmethod
    def decorate(cls, fused: Callable[..., Any]) -> Any:
        return fused

    @classmethod
    def trial_keywords(cls, layer: Any, tokens: int) -> dict[str, Any]:
        return {"dynamic_input": torch.randn(2, tokens, layer.weight_proj.in_features)}

    @classmethod
    def input_size(cls, layer: Any) -> int:
        return int(layer.static_weight.shape[1])


def needs_hook(parent: torch.nn.Module) -> bool:
    """Whether it calls one of Inkling's filters. That need not be fused yet: it may be later."""
    return any(
        ResidualConv.matches(child)
        and "conv_mask" in inspect.signature(plain_class(child).forward).parameters
        for child in parent.children()
    )


def send_documents_with_mask(
    _: torch.nn.Module, positional: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """A hook for the parents of these layers, which pass on `conv_mask` and no other keyword."""
    mask = keywords.get("conv_mask")
    if KEYWORD not in keywords or isinstance(mask, tuple):
        return None
    return positional, {**keywords, "conv_mask": (mask, keywords[KEYWORD])}
