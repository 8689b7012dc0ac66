"""A residual of another dtype than `x`, which autocast makes of a model's fp32 stream.

The kernels add in one dtype. So it is added apart, and promotes as in `conv(x) + residual`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._causal.arguments import (
    ForwardArguments,
    UpdateArguments,
    check_sizes,
    check_update,
    is_tracked,
)
from .._runtime.checks import INTEGERS, expect
from .._runtime.history import deliver, expect_destination
from ._slots import Slots
from ._timeline import live_tokens


def is_promoted(x: Any, residual: Any) -> bool:
    if not isinstance(x, Tensor) or not isinstance(residual, Tensor) or x.dtype == residual.dtype:
        return False
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def convolve_and_add(
    convolve: Callable[..., Any],
    a: ForwardArguments,
    wants_states: bool,
    final_states_out: Tensor | None,
    out: Tensor | None,
) -> Any:
    is_tracked(a, out, final_states_out)  # for its check
    residual = _without_padding(a, a.seq_idx, out)
    add = (lambda y: y + residual) if final_states_out is None else _adder(a.x, residual)
    results = convolve(a._replace(residual=None), wants_states, final_states_out, None)
    y = deliver(add(results[0] if wants_states else results), out)
    return (y, results[1]) if wants_states else y


def update_and_add(update: Callable[..., Tensor], a: UpdateArguments, out: Tensor | None) -> Tensor:
    expect_destination("out", out)
    residual, a = _without_padding(a, None, out), a._replace(residual=None)
    if a.conv_state_indices is not None:
        tokens = residual if residual.dim() == 3 else residual[..., None]
        slots = Slots(a, check_update(a))
        residual = slots.overwrite_unserved(tokens, a.cu_seqlens).view_as(residual)
    add = _adder(a.x, residual)
    return deliver(add(update(a, None)), out)


def _adder(x: Tensor, residual: Tensor) -> Callable[[Tensor], Tensor]:
    """Adds the residual in memory that is allocated now, before a state is written."""
    total = torch.empty_like(x, dtype=torch.promote_types(x.dtype, residual.dtype))
    residual = residual.to(total.dtype)
    return lambda y: total.copy_(y).add_(residual)


def _without_padding(
    a: ForwardArguments | UpdateArguments, seq_idx: Tensor | None, out: Tensor | None
) -> Tensor:
    """The residual, once it and `out` are checked."""
    x, residual = a.x, a.residual
    assert residual is not None
    check_sizes(a)
    expect("seq_idx", seq_idx, x, (x.shape[0], x.shape[-1]), INTEGERS)
    expect("residual", residual, x, tuple(x.shape))
    expect("out", out, x, tuple(x.shape), (torch.promote_types(x.dtype, residual.dtype),))
    if seq_idx is None and a.cu_seqlens is None:
        return residual
    return torch.where(live_tokens(x, seq_idx, a.cu_seqlens)[:, None], residual, 0)
