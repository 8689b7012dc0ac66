"""Gives transformers' LFM2 layers the fused gate. It works without importing transformers."""

import functools
import inspect
import sys
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._causal.functions import gated_conv1d_fn, gated_conv1d_update
from .._runtime.autograd import needs_gradient

_LAYERS = (
    "transformers.models.lfm2.modeling_lfm2.Lfm2ShortConv",
    "transformers.models.lfm2_moe.modeling_lfm2_moe.Lfm2MoeShortConv",
)


class FusedGate:
    """Mixed into a layer's class, ahead of it."""

    in_proj: torch.nn.Module
    conv: torch.nn.Conv1d
    out_proj: torch.nn.Module
    layer_idx: int

    def _forward_5_17(
        self,
        hidden_states: Tensor,
        past_key_values: Any = None,
        attention_mask: Tensor | None = None,
        seq_idx: Tensor | None = None,
    ) -> Tensor:
        return self._mix(hidden_states, past_key_values, attention_mask, seq_idx, None)

    def _forward_5_27(
        self,
        hidden_states: Tensor,
        cache: Any = None,
        attention_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        cache = kwargs.get("past_key_values") if cache is None else cache  # its former name
        seq_idx = kwargs.get("seq_idx")
        cu_seqlens = kwargs.get("cu_seqlens") if seq_idx is None else None
        return self._mix(hidden_states, cache, attention_mask, seq_idx, cu_seqlens)

    def _mix(
        self,
        hidden: Tensor,
        cache: Any,
        mask: Tensor | None,
        seq_idx: Tensor | None,
        cu_seqlens: Tensor | None,
    ) -> Tensor:
        if mask is not None:
            hidden = (hidden * mask[:, :, None]).to(hidden.dtype)
        bcx, weight, bias = self.in_proj(hidden).mT, self.conv.weight, self.conv.bias
        is_step = bcx.shape[2] == 1 and seq_idx is None and not needs_gradient(bcx, weight, bias)
        if is_step and _is_decoding(cache, self.layer_idx):
            layer = cache.layers[self.layer_idx]
            y = gated_conv1d_update(bcx, layer.conv_states[0], weight, bias)
            _count_tokens(layer, 1)
        else:
            past = None if cache is None else _advance(cache, self.layer_idx, bcx, weight.shape[2])
            y = gated_conv1d_fn(
                bcx, weight, bias, seq_idx=seq_idx, cu_seqlens=cu_seqlens, initial_states=past
            )
        result: Tensor = self.out_proj(y.mT)
        return result

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Pickle cannot find a class made at run time by its name.
        return _new_fused, (type(self).__bases__[1],), self.__getstate__()  # type: ignore[attr-defined]


def _is_decoding(cache: Any, index: int) -> bool:
    if cache is None or not cache.has_previous_state(index):
        return False
    return not cache.layers[index].record_past


def _advance(cache: Any, index: int, bcx: Tensor, width: int) -> Tensor | None:
    """Appends `B * x` to a cache, and returns the columns that it held before, if any."""
    has_past, layer = cache.has_previous_state(index), cache.layers[index]
    # Unless it records for a rollback, the cache keeps `width` columns: only those are computed.
    in_gate, _, x = (bcx if layer.record_past else bcx[:, :, -width:]).chunk(3, dim=1)
    columns = cache.update_conv_state(in_gate * x, index, conv_kernel_size=width)
    _count_tokens(layer, bcx.shape[2] - x.shape[2])
    if not has_past:
        return None
    past = columns[:, :, : columns.shape[2] - x.shape[2]]
    return F.pad(past, (width - 1 - past.shape[2], 0))  # cuts, or fills with zeros, to the history


def _count_tokens(layer: Any, unseen: int) -> None:
    if hasattr(layer, "cumulative_length_linear"):  # since after 5.17
        layer.cumulative_length_linear.add_(unseen)


def _parameters(function: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


_FORWARDS = {_parameters(f): f for f in (FusedGate._forward_5_17, FusedGate._forward_5_27)}


@functools.cache
def _fused_class(layer: Any) -> Any:
    # The decorator brings the filter to its device, where accelerate has offloaded it.
    with_hooks = sys.modules[layer.__module__].force_accelerate_hooks("conv")
    members = {"forward": with_hooks(_FORWARDS[_parameters(layer.forward)]), "__module__": __name__}
    return type(f"Fused{layer.__name__}", (FusedGate, layer), members)


def _new_fused(layer: Any) -> Any:
    return object.__new__(_fused_class(layer))


def _is_recognised(module: Any) -> bool:
    layer = type(module)
    if f"{layer.__module__}.{layer.__qualname__}" not in _LAYERS:
        return False
    # accelerate moves a module's forward to `_old_forward`. Any other stand-in is someone's change.
    forward = module._old_forward if hasattr(module, "_hf_hook") else module.forward
    parts = {
        name for name, _ in (*module.named_children(), *module.named_parameters(recurse=False))
    }
    return (
        getattr(forward, "__func__", None) is layer.forward
        and _parameters(layer.forward) in _FORWARDS
        and hasattr(sys.modules[layer.__module__], "force_accelerate_hooks")
        and parts == {"in_proj", "conv", "out_proj"}
        and _is_causal_filter(module.conv)
    )


def _is_causal_filter(conv: Any) -> bool:
    return (
        isinstance(conv, torch.nn.Conv1d)
        and conv.in_channels == conv.out_channels == conv.groups
        and conv.stride == conv.dilation == (1,)
        and conv.padding == (conv.kernel_size[0] - 1,)
    )


def switch(module: Any) -> bool:
    """Fuses the gate of `module` if it is an LFM2 layer that we know, and says whether it did."""
    if not _is_recognised(module):
        return False
    module.__class__ = _fused_class(module.__class__)
    if hasattr(module, "_hf_hook"):
        module._old_forward = MethodType(type(module).forward, module)
    else:
        vars(module).pop("forward", None)  # a removed hook leaves the former one bound here
    return True
