"""Lightweight and dynamic convolution in plain PyTorch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._light.arguments import HeadArguments, check_heads
from ._causal import check_boundaries, copy_results, laid_out_like
from ._conv1d import last_columns
from ._timeline import Timeline, live_tokens


def lightconv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    padding_l: int | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
) -> Any:
    """`causal_conv.lightconv1d` in plain PyTorch."""
    a = HeadArguments(x, weight, bias, padding_l, False, initial_states, seq_idx, cu_seqlens)
    return convolve(a, return_final_states, final_states_out)


def dynamicconv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    padding_l: int | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
) -> Any:
    """`causal_conv.dynamicconv1d` in plain PyTorch."""
    a = HeadArguments(x, weight, bias, padding_l, True, initial_states, seq_idx, cu_seqlens)
    return convolve(a, return_final_states, final_states_out)


def convolve(a: HeadArguments, wants_states: bool, final_states_out: Tensor | None) -> Any:
    sizes = check_heads(a, wants_states, final_states_out)
    check_boundaries(a.x, a.cu_seqlens)
    return copy_results(heads_forward, a, sizes, wants_states, final_states_out, None)


def heads_forward(
    a: HeadArguments, final_len: int, final_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    """The op `heads_forward`, without its checks."""
    x, past, real = a.x, a.initial_states, torch.promote_types(a.x.dtype, torch.float32)
    filters = (a.weight if a.dynamic else a.weight[None, :, :, None]).to(real)
    (batch, dim, seqlen), (heads, width) = x.shape, filters.shape[1:3]
    padding_l = width - 1 if a.padding_l is None else a.padding_l
    u = x.to(real if past is None else torch.promote_types(real, past.dtype))
    past = None if past is None else past.to(u.dtype)

    if a.is_packed:
        live = live_tokens(x, a.seq_idx, a.cu_seqlens)
        timeline = Timeline(u, past, a.seq_idx, a.cu_seqlens)
        inputs = [timeline.tap(padding_l - tap, live) for tap in range(width)]
        final_states = timeline.last(final_len)
    else:
        padded = F.pad(u, (padding_l if past is None else 0, width - 1 - padding_l))
        if past is not None:
            padded = torch.cat([past[..., past.shape[2] - padding_l :], padded], 2)
        inputs = [padded[..., tap : seqlen + tap] for tap in range(width)]
        final_states = last_columns(u, past, int(final_len))

    by_head = (heads, dim // heads)
    y = filters.new_zeros(()) if a.bias is None else a.bias.to(real).view(*by_head, 1)
    for tap, window in enumerate(inputs):
        y = y + filters[:, :, tap, None] * window.to(real).reshape(batch, *by_head, seqlen)
    y = y.reshape(batch, dim, seqlen)
    y = torch.where(live[:, None], y, 0) if a.is_packed else y
    return laid_out_like(y.to(x.dtype), x), final_states.to(final_dtype or x.dtype)
