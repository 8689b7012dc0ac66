"""The causal and gated functions in plain PyTorch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._arguments import (
    ACTIVATIONS,
    activation_code,
    check_forward,
    check_update,
    refuse,
    split_legacy_activation,
)
from .._autograd import needs_gradient
from ._slots import Slots, can_read_values
from ._timeline import Timeline, live_tokens


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | str | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    dilation: int = 1,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Any:
    """The twin of `causal_conv.causal_conv1d_fn`."""
    seq_idx, activation = split_legacy_activation(seq_idx, activation)
    tensors = (x, weight, bias, initial_states, residual)
    options = (seq_idx, cu_seqlens, dilation, activation_code(activation), False)
    return convolve(tensors, options, return_final_states, final_states_out, out)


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
    """The twin of `causal_conv.gated_conv1d_fn`."""
    tensors = (bcx, weight, bias, initial_states, None)
    options = (seq_idx, cu_seqlens, dilation, 0, True)
    return convolve(tensors, options, return_final_states, final_states_out, out)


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
    """The twin of `causal_conv.causal_conv1d_update`."""
    code = activation_code(activation)
    return update(
        (x, conv_state, weight, bias, code, cache_seqlens, conv_state_indices, False),
        (cu_seqlens, has_initial_state, write_indices, rollback, dilation, residual),
        out,
    )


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
    """The twin of `causal_conv.gated_conv1d_update`."""
    return update(
        (bcx, conv_state, weight, bias, 0, cache_seqlens, conv_state_indices, True),
        (cu_seqlens, has_initial_state, write_indices, rollback, dilation, None),
        out,
    )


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
    initial_states, activation = split_legacy_activation(initial_states, activation)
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


def causal_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    """The op `causal_forward`, without its checks."""
    x, weight, bias, initial_states, residual, seq_idx, cu_seqlens = arguments[:7]
    dilation, activation, gated, final_len, final_dtype = arguments[7:]
    real = torch.promote_types(x.dtype, torch.float32)
    live = live_tokens(x, seq_idx, cu_seqlens)
    u = torch.where(live[:, None], x, 0).to(real)
    if gated:
        in_gate, out_gate, u = u.tensor_split(3, dim=1)
        u = _round_value(in_gate * u, x.dtype)
    if initial_states is None:
        sequences = x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
        initial_states = u.new_zeros(sequences, u.shape[1], 0)
    exact = torch.promote_types(real, initial_states.dtype)
    timeline = Timeline(u.to(exact), initial_states.to(exact), seq_idx, cu_seqlens)

    taps = weight.flatten(1).to(real)
    y = torch.zeros_like(u, dtype=real) + (0 if bias is None else bias.to(real)[:, None])
    for k in range(taps.shape[1]):
        y = y + taps[:, k, None] * timeline.tap((taps.shape[1] - 1 - k) * dilation, live).to(real)
    if activation == ACTIVATIONS["silu"]:
        y = F.silu(y)
    if gated:
        y = y * out_gate
    if residual is not None:
        y = y + residual
    y = torch.where(live[:, None], y, 0).to(x.dtype)
    return laid_out_like(y, x), timeline.last(final_len).to(final_dtype or x.dtype)


def _round_value(u: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds `u` but not its gradient, as a cast there and back would."""
    excess = (u - u.to(dtype)).detach()
    return u - torch.where(excess.isnan(), 0, excess)


def laid_out_like(y: Tensor, x: Tensor) -> Tensor:
    """`y` with its axes in memory in the order of those of `torch.empty_like(x)`."""
    strides = torch.empty_like(x).stride()
    order = sorted(range(x.dim()), key=lambda axis: -strides[axis])
    return y.permute(order).contiguous().permute([order.index(axis) for axis in range(x.dim())])


def convolve(
    tensors: tuple[Any, ...],
    options: tuple[Any, ...],
    return_final_states: bool,
    final_states_out: Tensor | None,
    out: Tensor | None,
) -> Any:
    """`tensors` and `options` are the leading arguments of the op `causal_forward`."""
    x, cu_seqlens = tensors[0], options[1]
    sizes = check_forward((*tensors, *options), out, final_states_out)
    if out is not None and needs_gradient(*tensors, out):
        raise refuse("out", "be None where a gradient is needed", "a tensor")
    _check_boundaries(x, cu_seqlens)

    if final_states_out is None:
        y, final_states = causal_forward(*tensors, *options, sizes[2], None)
    else:
        y, final_states = causal_forward(
            *tensors, *options, final_states_out.shape[2], final_states_out.dtype
        )
        final_states = final_states_out.copy_(final_states)
    y = y if out is None else out.copy_(y)
    return (y, final_states) if return_final_states else y


def update(leading: tuple[Any, ...], options: tuple[Any, ...], out: Tensor | None) -> Tensor:
    """`leading` and `options` are the arguments of the op `causal_update`."""
    x, conv_state, weight, bias, activation, counts, read, gated = leading
    cu_seqlens, has_initial, write, rollback, dilation, residual = options
    sizes = check_update((*leading, *options), out)
    _check_boundaries(x, cu_seqlens)
    with torch.no_grad():
        slots = Slots(conv_state, sizes, counts, read, has_initial, write, rollback)
        tokens = x[..., None] if x.dim() == 2 else x
        added = residual[..., None] if residual is not None and x.dim() == 2 else residual
        y, final_states = causal_forward(
            *(tokens, weight, bias, slots.read(), added, None, cu_seqlens),
            *(dilation, activation, gated, conv_state.shape[2], conv_state.dtype),
        )
        y = slots.overwrite_unserved(y, cu_seqlens)
        slots.write(final_states, tokens.shape[2] if cu_seqlens is None else cu_seqlens.diff())
        y = laid_out_like(y[..., 0] if x.dim() == 2 else y, x).detach()
        return y if out is None else out.copy_(y)


def _check_boundaries(x: Tensor, cu_seqlens: Tensor | None) -> None:
    if cu_seqlens is not None and can_read_values(cu_seqlens):
        bounded = [0, *cu_seqlens.tolist(), x.shape[2]]
        if bounded != sorted(bounded):
            raise refuse("cu_seqlens", f"be sorted, from 0 to {x.shape[2]}", bounded[1:-1])
