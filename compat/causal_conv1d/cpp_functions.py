"""The kernels without autograd, for clients that fuse them into a Function of their own."""

import torch
from torch import Tensor

import causal_conv
from causal_conv._backward import causal_conv1d_backward

__all__ = [
    "causal_conv1d_bwd_function",
    "causal_conv1d_fwd_function",
    "causal_conv1d_update_function",
]


def _activation(silu: bool) -> str | None:
    return "silu" if silu else None


def _or_zeros(initial_states: Tensor | None, x: Tensor, weight: Tensor) -> Tensor:
    """Absent states are zeros, whose gradient a caller may still ask for."""
    if initial_states is not None:
        return initial_states
    return x.new_zeros(x.shape[0], weight.shape[-1] - 1, x.shape[1]).mT


def _expect_buffer(name: str, buffer: Tensor | None, like: Tensor | None) -> None:
    """A result that is only written to a buffer would be lost without one, or broadcast into it."""
    got: object
    if like is None or buffer is None:
        if like is buffer:
            return
        expected, got = "be None" if like is None else "be a tensor", type(buffer).__name__
    elif buffer.shape != like.shape:
        expected, got = f"have shape {tuple(like.shape)}", tuple(buffer.shape)
    elif buffer.device != like.device:
        expected, got = f"be on {like.device}", buffer.device
    elif not buffer.is_floating_point():
        expected, got = "have a floating-point dtype", buffer.dtype
    else:
        return
    raise RuntimeError(f"causal_conv: {name} must {expected}, got {got}")


@torch.no_grad()
def causal_conv1d_fwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    final_states_out: Tensor | None,
    silu_activation: bool,
) -> Tensor:
    out: Tensor = causal_conv.causal_conv1d_fn(
        x,
        weight,
        bias,
        seq_idx,
        initial_states,
        False,
        final_states_out,
        _activation(silu_activation),
    )
    return out


@torch.no_grad()
def _causal_conv1d_fwd_cpp(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    out: Tensor,
    final_states_out: Tensor | None,
    silu_activation: bool,
) -> None:
    _expect_buffer("out", out, x)
    activation = _activation(silu_activation)
    causal_conv.causal_conv1d_fn(
        x, weight, bias, seq_idx, initial_states, False, final_states_out, activation, out=out
    )


@torch.no_grad()
def causal_conv1d_bwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dout: Tensor,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    dfinal_states: Tensor | None,
    dx: Tensor | None,
    return_dinitial_states: bool,
    silu_activation: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Returns (dx, dweight, dbias, dinitial_states). A given `dx` is written in place."""
    if return_dinitial_states:
        initial_states = _or_zeros(initial_states, x, weight)
    dx, dweight, dbias, dinitial_states = causal_conv1d_backward(
        dout,
        dfinal_states,
        x,
        weight,
        bias,
        initial_states,
        seq_idx,
        _activation(silu_activation),
        dx,
    )
    return dx, dweight, dbias, dinitial_states if return_dinitial_states else None


def causal_conv1d_update_function(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu_activation: bool,
    cache_seqlens: Tensor | None,
    conv_state_indices: Tensor | None,
) -> Tensor:
    return causal_conv.causal_conv1d_update(
        x, conv_state, weight, bias, _activation(silu_activation), cache_seqlens, conv_state_indices
    )
