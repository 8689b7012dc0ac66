"""The split functions in plain PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._causal.arguments import StateShape, UpdateArguments, check_forward, check_update
from .._runtime.checks import activation_code
from .._split.arguments import (
    SplitArguments,
    SplitUpdateArguments,
    check_parts,
    read_parts,
    with_placeholders,
)
from . import _causal


def split_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    sizes: Sequence[int],
    l2norm: Sequence[int | None] | None = None,
    eps: float = 1e-6,
    activation: str | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    dilation: int = 1,
) -> Any:
    """`causal_conv.split_conv1d_fn` in plain PyTorch."""
    a = SplitArguments(
        x, weight, bias, initial_states, seq_idx, cu_seqlens, dilation,
        activation_code(activation), *read_parts(sizes, l2norm, eps),
    )  # fmt: skip
    return convolve(a, return_final_states, final_states_out)


def split_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    sizes: Sequence[int],
    l2norm: Sequence[int | None] | None = None,
    eps: float = 1e-6,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    write_indices: Tensor | None = None,
    rollback: Tensor | None = None,
    dilation: int = 1,
) -> tuple[Tensor, ...]:
    """`causal_conv.split_conv1d_update` in plain PyTorch."""
    a = SplitUpdateArguments(
        x, conv_state, weight, bias, activation_code(activation), *read_parts(sizes, l2norm, eps),
        cache_seqlens, conv_state_indices, cu_seqlens, has_initial_state, write_indices, rollback,
        dilation,
    )  # fmt: skip
    return update(a)[: len(a.sizes)]


def split_forward(
    a: SplitArguments, final_len: int, final_dtype: torch.dtype | None
) -> tuple[Tensor, ...]:
    """The op `split_forward`, without its checks: the parts, and then the final states."""
    conv = a.unsplit()._replace(x=_widened(a.x))
    y, final_states = _causal.causal_forward(conv, final_len, final_dtype or a.x.dtype)
    return *with_placeholders(_parts_of(y, a)), final_states


def _widened(x: Tensor) -> Tensor:
    """With this `x`, the convolution leaves its result unrounded for the norm."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _parts_of(y: Tensor, a: SplitArguments) -> tuple[Tensor, ...]:
    parts = []
    for part, head in zip(y.transpose(1, -1).split(list(a.sizes), -1), a.l2norm, strict=True):
        if head != 0:
            heads = part.contiguous().view(-1, head)
            part = (heads / (heads.square().sum(1, keepdim=True) + a.eps).sqrt()).view(part.shape)
        part = part.to(a.x.dtype, memory_format=torch.contiguous_format, copy=True)
        parts.append(part.transpose(1, -1))
    return tuple(parts)


def convolve(a: SplitArguments, wants_states: bool, final_states_out: Tensor | None) -> Any:
    shape = check_forward(a.unsplit(), None, final_states_out)
    check_parts(a)
    _causal.check_boundaries(a.x, a.cu_seqlens)
    return copy_states(split_forward, a, shape, wants_states, final_states_out)


def copy_states(
    forward: Callable[[SplitArguments, int, torch.dtype | None], tuple[Tensor, ...]],
    a: SplitArguments,
    shape: StateShape,
    wants_states: bool,
    final_states_out: Tensor | None,
) -> Any:
    """Runs `split_forward` or its reference, and copies the final states to their destination."""

    def run(a: SplitArguments, columns: int, dtype: torch.dtype | None) -> tuple[Any, Tensor]:
        results = forward(a, columns, dtype)
        return results[: len(a.sizes)], results[-1]

    return _causal.copy_results(run, a, shape, wants_states, final_states_out, None)


def update(
    a: SplitUpdateArguments,
    forward: Callable[[SplitArguments, int, None], tuple[Tensor, ...]] = split_forward,
) -> tuple[Tensor, ...]:
    """The op `split_update`, as a prefill by `forward` from the states that it then overwrites."""

    def prefill(conv: UpdateArguments, past: Tensor) -> tuple[Tensor, ...]:
        call = SplitArguments(
            conv.x, a.weight, a.bias, past, None, conv.cu_seqlens,
            a.dilation, a.activation, a.sizes, a.l2norm, a.eps,
        )  # fmt: skip
        return forward(call, 0, None)[: len(a.sizes)]

    sizes = check_update(a.unsplit())
    check_parts(a)
    parts = _causal.advance(
        a.unsplit(), sizes, prefill, lambda y: y.transpose(1, -1).contiguous().transpose(1, -1)
    )
    return with_placeholders(parts)
