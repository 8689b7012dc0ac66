"""Argument checks for the routes that never reach the compiled ones: the reference, and tracing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# The values are those of `Activation` in csrc/core/activation.h.
ACTIVATIONS: dict[str | None, int] = {None: 0, "silu": 1, "swish": 1}
MAX_WIDTH = 4096
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.int32, torch.int64)


def activation_code(activation: str | None) -> int:
    try:
        return ACTIVATIONS[activation]
    except (KeyError, TypeError):
        raise NotImplementedError(
            f'causal_conv: activation must be None, "silu" or "swish", got {activation!r}'
        ) from None


def split_legacy_activation(
    fourth: Tensor | str | None, activation: str | None
) -> tuple[Tensor | None, str | None]:
    """causal-conv1d 1.0 took the activation as its fourth argument."""
    if not isinstance(fourth, str):
        return fourth, activation
    if activation is not None:
        raise TypeError(f"causal_conv: got two activations, {fourth!r} and {activation!r}")
    return None, fourth


def refuse(name: str, expected: str, got: object) -> RuntimeError:
    return RuntimeError(f"causal_conv: {name} must {expected}, got {got}")


def expect(
    name: str,
    tensor: Tensor | None,
    x: Tensor,
    shape: tuple[int, ...],
    dtypes: tuple[torch.dtype, ...] = FLOATS,
    *,
    or_longer: bool = False,
) -> None:
    """Checks an optional tensor. With `or_longer`, its last dimension may be larger."""
    if tensor is None:
        return
    if tensor.device != x.device:
        raise refuse(name, f"be on the device of the input, {x.device}", tensor.device)
    if tensor.dtype not in dtypes:
        raise refuse(name, "be " + " or ".join(str(dtype) for dtype in dtypes), tensor.dtype)
    got = tuple(tensor.shape)
    if or_longer and len(got) == len(shape) and got[-1] >= shape[-1]:
        got = (*got[:-1], shape[-1])
    if got != shape:
        longer = ", or a longer last dimension" if or_longer else ""
        raise refuse(name, f"have shape {shape}{longer}", tuple(tensor.shape))


def check_causal(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dilation: int,
    gated: bool,
    *,
    is_update: bool = False,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[int, int, int]:
    """Checks what all causal calls share, and returns (sequences, dim, history)."""
    name = "bcx" if gated else "x"
    if x.dim() != 3 and not (is_update and x.dim() == 2):
        raise refuse(name, "have shape (batch, channels, seqlen)", tuple(x.shape))
    if gated and x.shape[1] % 3 != 0:
        raise refuse(name, "have 3 * dim channels", tuple(x.shape))
    batch, dim = x.shape[0], x.shape[1] // 3 if gated else x.shape[1]
    expect(name, x, x, tuple(x.shape))
    expect("weight", weight, x, (dim, 1, 1) if weight.dim() == 3 else (dim, 1), or_longer=True)
    if weight.shape[-1] > MAX_WIDTH:
        raise refuse("weight", f"have a width from 1 to {MAX_WIDTH}", tuple(weight.shape))
    if dilation < 1:
        raise refuse("dilation", "be at least 1", dilation)
    expect("bias", bias, x, (dim,))
    expect("seq_idx", seq_idx, x, (batch, x.shape[-1]), INTEGERS)
    expect("cu_seqlens", cu_seqlens, x, (1,), INTEGERS, or_longer=True)
    expect("residual", residual, x, (batch, dim, *x.shape[2:]), (x.dtype,))
    expect("out", out, x, (batch, dim, *x.shape[2:]), (x.dtype,))
    history = (weight.shape[-1] - 1) * dilation
    if cu_seqlens is None:
        return batch, dim, history
    if seq_idx is not None:
        raise RuntimeError("causal_conv: give seq_idx or cu_seqlens, got both")
    if x.dim() != 3 or batch != 1:
        raise refuse(
            f"with cu_seqlens, {name}", "have a batch of 1 and a token axis", tuple(x.shape)
        )
    return cu_seqlens.shape[0] - 1, dim, history


def check_forward(
    arguments: Sequence[Any], out: Tensor | None = None, final_states_out: Tensor | None = None
) -> tuple[int, int, int]:
    """`check_causal` and the states, for the leading arguments of the op `causal_forward`."""
    x, weight, bias, initial_states, residual, seq_idx, cu_seqlens, dilation, _, gated = arguments
    given = {"seq_idx": seq_idx, "cu_seqlens": cu_seqlens, "residual": residual, "out": out}
    sizes = check_causal(x, weight, bias, dilation, gated, **given)
    expect("initial_states", initial_states, x, sizes, or_longer=True)
    expect("final_states_out", final_states_out, x, sizes, or_longer=True)
    return sizes


def check_update(arguments: Sequence[Any], out: Tensor | None = None) -> tuple[int, int, int]:
    """`check_causal` and the pool, for the arguments of the op `causal_update`."""
    x, conv_state, weight, bias, _, cache_seqlens, conv_state_indices, gated = arguments[:8]
    cu_seqlens, has_initial_state, write_indices, rollback, dilation, residual = arguments[8:]
    given = {"cu_seqlens": cu_seqlens, "residual": residual, "out": out}
    sizes = check_causal(x, weight, bias, dilation, gated, is_update=True, **given)
    sequences, dim, history = sizes
    slots = conv_state.shape[0] if conv_state.dim() == 3 else sequences
    if conv_state_indices is None and slots < sequences:
        slots = sequences
    expect("conv_state", conv_state, x, (slots, dim, history), or_longer=True)
    expect("cache_seqlens", cache_seqlens, x, (sequences,), INTEGERS)
    expect("conv_state_indices", conv_state_indices, x, (sequences,), INTEGERS)
    expect("has_initial_state", has_initial_state, x, (sequences,), (torch.bool, *INTEGERS))
    expect("write_indices", write_indices, x, (sequences,), INTEGERS)
    expect("rollback", rollback, x, (sequences,), INTEGERS)
    if rollback is not None and cache_seqlens is not None:
        raise RuntimeError("causal_conv: give rollback or cache_seqlens, got both")
    return sizes
