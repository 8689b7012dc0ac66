"""The causal and gated functions in plain PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._causal.arguments import (
    ForwardArguments,
    StateShape,
    UpdateArguments,
    check_forward,
    check_update,
    is_tracked,
    split_legacy_activation,
)
from .._runtime.autograd import Record, forget_history
from .._runtime.checks import ACTIVATIONS, activation_code, expect_flags, refuse
from .._runtime.history import deliver, expect_destination, for_reading, overwrite, saved_as_it_is
from .._runtime.tools import needs_torch_ops
from ._autocast import convolve_and_add, is_promoted, update_and_add
from ._conv1d import convolve_rows, last_columns
from ._slots import can_read_values, find_states
from ._timeline import Timeline, live_tokens

# An activation that is missing here raises, and so cannot pass for another.
_FORMULAS: dict[str | None, Callable[[Tensor], Tensor]] = {None: lambda z: z, "silu": F.silu}


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | str | None = None,
    initial_states: Tensor | str | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    dilation: int = 1,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Any:
    """`causal_conv.causal_conv1d_fn` in plain PyTorch."""
    seq_idx, initial_states, activation = split_legacy_activation(
        seq_idx, initial_states, activation
    )
    code = activation_code(activation)
    a = ForwardArguments(
        x, weight, bias, initial_states, residual, seq_idx, cu_seqlens, dilation, code
    )
    return convolve(a, return_final_states, final_states_out, out)


def gated_conv1d_fn(
    bcx: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    dilation: int = 1,
    out: Tensor | None = None,
) -> Any:
    """`causal_conv.gated_conv1d_fn` in plain PyTorch."""
    a = ForwardArguments(
        bcx, weight, bias, initial_states, None, seq_idx, cu_seqlens, dilation, 0, True
    )
    return convolve(a, return_final_states, final_states_out, out)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    write_indices: Tensor | None = None,
    rollback: Tensor | None = None,
    dilation: int = 1,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`causal_conv.causal_conv1d_update` in plain PyTorch."""
    code = activation_code(activation)
    a = UpdateArguments(
        x, conv_state, weight, bias, code, cache_seqlens, conv_state_indices, False,
        cu_seqlens, has_initial_state, write_indices, rollback, dilation, residual,
    )  # fmt: skip
    return update(a, out)


def gated_conv1d_update(
    bcx: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    write_indices: Tensor | None = None,
    rollback: Tensor | None = None,
    dilation: int = 1,
    out: Tensor | None = None,
) -> Tensor:
    """`causal_conv.gated_conv1d_update` in plain PyTorch."""
    a = UpdateArguments(
        bcx, conv_state, weight, bias, 0, cache_seqlens, conv_state_indices, True,
        cu_seqlens, has_initial_state, write_indices, rollback, dilation, None,
    )  # fmt: skip
    return update(a, out)


def causal_conv1d_ref(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    initial_states: Tensor | str | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
    seq_idx: Tensor | None = None,
) -> Any:
    """`reference.causal_conv1d_fn`, in the argument order of causal-conv1d's reference."""
    return causal_conv1d_fn(
        x, weight, bias, seq_idx, initial_states, return_final_states, final_states_out, activation
    )


def causal_conv1d_update_ref(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
) -> Tensor:
    """`reference.causal_conv1d_update`, with the arguments of causal-conv1d's reference."""
    return causal_conv1d_update(x, conv_state, weight, bias, activation, cache_seqlens)


def causal_forward(
    a: ForwardArguments, final_len: int, final_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    """The op `causal_forward`, without its checks."""
    x, past = a.x, a.initial_states
    real = torch.promote_types(x.dtype, torch.float32)
    is_packed = a.seq_idx is not None or a.cu_seqlens is not None
    as_conv1d = not is_packed and needs_torch_ops(x, a.weight, a.bias) and x.numel() > 0
    live = None if as_conv1d else live_tokens(x, a.seq_idx, a.cu_seqlens)
    u = _masked(x, live).to(real)
    if a.gated:
        dim = int(a.weight.shape[0])
        in_gate, out_gate, u = u[:, :dim], u[:, dim : 2 * dim], u[:, 2 * dim :]
        u = _round_value(in_gate * u, x.dtype)
    if live is None:
        y = convolve_rows(u, past, a.weight, a.bias, a.dilation)
        final_states = last_columns(u, past, int(final_len))
    else:
        y, final_states = _sum_taps(a, u, live, final_len)
    y = _FORMULAS[ACTIVATIONS[a.activation]](y)
    if a.gated:
        y = y * out_gate
    if a.residual is not None:
        y = y + a.residual
    return laid_out_like(_masked(y, live).to(x.dtype), x), final_states.to(final_dtype or x.dtype)


def _masked(tokens: Tensor, live: Tensor | None) -> Tensor:
    return tokens if live is None else torch.where(live[:, None], tokens, 0)


def _sum_taps(
    a: ForwardArguments, u: Tensor, live: Tensor, final_len: int
) -> tuple[Tensor, Tensor]:
    """The sums before the activation, and the final states."""
    past, real = a.initial_states, u.dtype
    exact = real if past is None else torch.promote_types(real, past.dtype)
    past = None if past is None else past.to(exact)
    timeline = Timeline(u.to(exact), past, a.seq_idx, a.cu_seqlens)

    taps = a.weight.flatten(1).to(real)
    y = torch.zeros_like(u) + (0 if a.bias is None else a.bias.to(real)[:, None])
    for k in range(taps.shape[1]):
        distance = (taps.shape[1] - 1 - k) * a.dilation
        y = y + taps[:, k, None] * timeline.tap(distance, live).to(real)
    return y, timeline.last(final_len)


def _round_value(u: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds `u` but not its gradient, as a cast there and back would."""
    if u.dtype == dtype:
        return u
    excess = (u - u.to(dtype)).detach()
    return u - torch.where(excess.isnan(), 0, excess)


def laid_out_like(y: Tensor, x: Tensor) -> Tensor:
    """`y` with its axes in memory in the order of those of `torch.empty_like(x)`."""
    strides = torch.empty_like(x).stride()
    order = sorted(range(x.dim()), key=lambda axis: -strides[axis])
    if order == sorted(order):
        return y.contiguous()
    return y.permute(order).contiguous().permute([order.index(axis) for axis in range(x.dim())])


def convolve(
    a: ForwardArguments, wants_states: bool, final_states_out: Tensor | None, out: Tensor | None
) -> Any:
    if is_promoted(a.x, a.residual):
        return convolve_and_add(convolve, a, wants_states, final_states_out, out)
    sizes = check_forward(a, out, final_states_out)
    is_tracked(a, out, None)  # for its check
    check_boundaries(a.x, a.cu_seqlens)
    return copy_results(causal_forward, a, sizes, wants_states, final_states_out, out)


def copy_results(
    forward: Callable[[Record, int, torch.dtype | None], tuple[Any, Tensor]],
    a: Record,
    sizes: StateShape,
    wants_states: bool,
    final_states_out: Tensor | None,
    out: Tensor | None,
) -> Any:
    """Runs a forward op or its reference, and copies its results to their destinations."""
    expect_flags(return_final_states=wants_states)
    if final_states_out is None:
        y, states = forward(a, sizes[2] if wants_states else 0, None)
    else:
        y, states = forward(a, final_states_out.shape[2], final_states_out.dtype)
        states = final_states_out.copy_(states)
    y = y if out is None else out.copy_(y)
    if not torch.is_grad_enabled():
        forget_history(out, final_states_out)
    return (y, states) if wants_states else y


def update(
    a: UpdateArguments,
    out: Tensor | None = None,
    forward: Callable[[ForwardArguments, int, None], tuple[Tensor, Tensor]] = causal_forward,
) -> Tensor:
    """An update as a prefill by `forward`, from the states that it then overwrites."""

    def prefill(a: UpdateArguments, past: Tensor) -> tuple[Tensor]:
        call = ForwardArguments(
            a.x, a.weight, a.bias, past, a.residual, None,
            a.cu_seqlens, a.dilation, a.activation, a.gated,
        )  # fmt: skip
        return (forward(call, 0, None)[0],)

    if is_promoted(a.x, a.residual):
        return update_and_add(update, a, out)
    sizes = check_update(a, out)
    expect_destination("out", out)
    (y,) = advance(a, sizes, prefill, lambda y: laid_out_like(y, a.x))
    return deliver(y, out)


def advance(
    a: UpdateArguments,
    sizes: StateShape,
    prefill: Callable[[UpdateArguments, Tensor], Sequence[Tensor]],
    lay_out: Callable[[Tensor], Tensor],
) -> list[Tensor]:
    """Gives `prefill` a call of three dimensions and its states, and stores the next states.

    They are stored last, so that a call that finds no memory for its results can be tried again.
    """
    check_boundaries(a.x, a.cu_seqlens)
    a = _with_copies(a)
    slots, cu_seqlens, is_token = find_states(a, sizes), a.cu_seqlens, a.x.dim() == 2
    if is_token:
        a = a._replace(
            x=a.x[..., None], residual=None if a.residual is None else a.residual[..., None]
        )
    # What padding holds must reach no gradient.
    x = slots.overwrite_unserved(a.x, cu_seqlens)
    results = prefill(a._replace(x=x), saved_as_it_is(slots.read(for_reading(a.conv_state))))
    results = [slots.overwrite_unserved(y, cu_seqlens) for y in results]
    results = [lay_out(y.squeeze(2) if is_token else y) for y in results]

    def store(pool: Tensor, u: Tensor) -> None:
        exact = torch.promote_types(u.dtype, pool.dtype)
        u, past, columns = u.to(exact), slots.read(pool).to(exact), int(pool.shape[2])
        if cu_seqlens is None:
            slots.write(pool, last_columns(u, past, columns), u.shape[2])
        else:
            slots.write(pool, Timeline(u, past, None, cu_seqlens).last(columns), cu_seqlens.diff())

    if a.gated:
        x = x if cu_seqlens is None else _masked(x, live_tokens(x, None, cu_seqlens))
        x = x[:, : sizes[1]] * x[:, 2 * sizes[1] :]
    overwrite(a.conv_state, x, store, a.conv_state.shape[2])
    return results


def _with_copies(a: UpdateArguments) -> UpdateArguments:
    """Backward needs `x` and the indices, which a caller may refill for its next step."""
    copies: dict[str, Any] = {
        name: saved_as_it_is(value.clone())
        for name, value in zip(a._fields, a, strict=True)
        if isinstance(value, Tensor) and (name == "x" or not value.is_floating_point())
    }
    return a._replace(**copies)


def check_boundaries(x: Tensor, cu_seqlens: Tensor | None) -> None:
    if cu_seqlens is not None and can_read_values(cu_seqlens):
        bounded = [0, *cu_seqlens.tolist(), x.shape[2]]
        if bounded != sorted(bounded):
            raise refuse("cu_seqlens", f"be sorted, from 0 to {x.shape[2]}", bounded[1:-1])
