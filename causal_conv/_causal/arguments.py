"""The arguments of the causal ops, and their checks for the routes that never reach the compiled
ones: the reference, and tracing."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime.autograd import needs_gradient
from .._runtime.checks import INTEGERS, MAX_WIDTH, expect, refuse
from .._runtime.extension import not_a_tensor

StateShape = tuple[int, int, int]  # sequences, dim, history


class ForwardArguments(NamedTuple):
    """What the forward and backward ops read, in the order of `causal_forward`'s schema."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None = None
    initial_states: Tensor | None = None
    residual: Tensor | None = None
    seq_idx: Tensor | None = None
    cu_seqlens: Tensor | None = None
    dilation: int = 1
    activation: int = 0
    gated: bool = False


class UpdateArguments(NamedTuple):
    """The arguments of `causal_update`, in the order of its schema."""

    x: Tensor
    conv_state: Tensor
    weight: Tensor
    bias: Tensor | None = None
    activation: int = 0
    cache_seqlens: Tensor | None = None
    conv_state_indices: Tensor | None = None
    gated: bool = False
    cu_seqlens: Tensor | None = None
    has_initial_state: Tensor | None = None
    write_indices: Tensor | None = None
    rollback: Tensor | None = None
    dilation: int = 1
    residual: Tensor | None = None


def split_legacy_activation(
    seq_idx: Tensor | str | None, initial_states: Tensor | str | None, activation: str | None
) -> tuple[Tensor | None, Tensor | None, str | None]:
    """causal-conv1d 1.0 took the activation as its fourth argument, and 1.1 as its fifth."""
    if not isinstance(seq_idx, str) and not isinstance(initial_states, str):
        return seq_idx, initial_states, activation
    first, *others = [name for name in (seq_idx, initial_states) if isinstance(name, str)]
    if others or activation is not None:
        second = others[0] if others else activation
        raise TypeError(f"causal_conv: got two activations, {first!r} and {second!r}")
    return (
        None if isinstance(seq_idx, str) else seq_idx,
        None if isinstance(initial_states, str) else initial_states,
        first,
    )


def is_tracked(a: ForwardArguments, out: Tensor | None, final_states_out: Tensor | None) -> bool:
    """Whether autograd must follow a call, which it cannot do into `out`."""
    inputs = (a.x, a.weight, a.bias, a.initial_states, a.residual)
    tracked = needs_gradient(*inputs, out, final_states_out)
    if tracked and out is not None:
        raise refuse("out", "be None where a gradient is needed", "a tensor")
    return tracked


def _check_packed(a: ForwardArguments | UpdateArguments, name: str) -> None:
    """Other libraries pack tokens in other shapes, which must not pass for a fault of `weight`."""
    if isinstance(a, ForwardArguments) and a.seq_idx is not None:
        raise RuntimeError("causal_conv: give seq_idx or cu_seqlens, got both")
    if a.weight.dim() < 2:
        return
    channels = a.weight.shape[0] * (3 if a.gated else 1)
    if a.x.dim() != 3 or a.x.shape[0] != 1 or a.x.shape[1] != channels:
        meaning = f"(1, {'3 * dim' if a.gated else 'dim'}, tokens)"
        expected = f"have shape {meaning}, which for this weight is (1, {channels}, tokens)"
        raise refuse(f"with cu_seqlens, {name}", expected, tuple(a.x.shape))


def raise_if_transposed(a: Any) -> None:
    """Most layers leave their channels last, which must not pass for a fault of `weight`."""
    x, weight, is_gated = a.x, a.weight, getattr(a, "gated", False)
    if not isinstance(weight, Tensor) or x.dim() != 3 or weight.dim() < 2:
        return
    name, channels = ("bcx", 3 * weight.shape[0]) if is_gated else ("x", weight.shape[0])
    if x.shape[1] != channels and x.shape[2] == channels and getattr(a, "cu_seqlens", None) is None:
        raise refuse_channels(name, x, channels) from None


def refuse_channels(name: str, x: Tensor, channels: int) -> RuntimeError:
    cure = f". Pass {name}.mT, which copies nothing" if x.shape[-1] == channels else ""
    return refuse(name, f"have shape (batch, {channels}, seqlen)", f"{tuple(x.shape)}{cure}")


def check_history(width: int, dilation: int) -> int:
    if dilation < 1 or max(width - 1, 1) * dilation >= 2**31:
        raise refuse("dilation", "be at least 1, with (width - 1) * dilation under 2^31", dilation)
    return (width - 1) * dilation


def check_sizes(a: ForwardArguments | UpdateArguments) -> StateShape:
    """Checks the arguments from which the shapes of the results follow."""
    x, weight, name = a.x, a.weight, "bcx" if a.gated else "x"
    if not isinstance(weight, Tensor):
        raise not_a_tensor("weight", weight)
    if a.cu_seqlens is not None:
        _check_packed(a, name)
    if x.dim() != 3 and not (x.dim() == 2 and isinstance(a, UpdateArguments)):
        raise refuse(name, "have shape (batch, channels, seqlen)", tuple(x.shape))
    raise_if_transposed(a)
    if a.gated and x.shape[1] % 3 != 0:
        raise refuse(name, "have 3 * dim channels", tuple(x.shape))
    batch, dim = x.shape[0], x.shape[1] // 3 if a.gated else x.shape[1]
    expect(name, x, x, tuple(x.shape))
    expect("weight", weight, x, (dim, 1, 1) if weight.dim() == 3 else (dim, 1), or_longer=True)
    if weight.shape[-1] > MAX_WIDTH:
        raise refuse("weight", f"have a width from 1 to {MAX_WIDTH}", tuple(weight.shape))
    history = check_history(weight.shape[-1], a.dilation)
    if a.cu_seqlens is None:
        return batch, dim, history
    expect("cu_seqlens", a.cu_seqlens, x, (1,), INTEGERS, or_longer=True)
    return a.cu_seqlens.shape[0] - 1, dim, history


def _check_shared(a: ForwardArguments | UpdateArguments, out: Tensor | None) -> StateShape:
    sequences, dim, history = check_sizes(a)
    expect("bias", a.bias, a.x, (dim,))
    for name, tensor in (("residual", a.residual), ("out", out)):
        expect(name, tensor, a.x, (a.x.shape[0], dim, *a.x.shape[2:]), (a.x.dtype,))
    return sequences, dim, history


def check_forward(
    a: ForwardArguments, out: Tensor | None = None, final_states_out: Tensor | None = None
) -> StateShape:
    sizes = _check_shared(a, out)
    expect("seq_idx", a.seq_idx, a.x, (a.x.shape[0], a.x.shape[2]), INTEGERS)
    expect("initial_states", a.initial_states, a.x, sizes, or_longer=True)
    expect("final_states_out", final_states_out, a.x, sizes, or_longer=True)
    return sizes


def check_update(a: UpdateArguments, out: Tensor | None = None) -> StateShape:
    sequences, dim, history = _check_shared(a, out)
    slots = a.conv_state.shape[0] if a.conv_state.dim() == 3 else sequences
    if a.conv_state_indices is None and slots < sequences:
        slots = sequences
    expect("conv_state", a.conv_state, a.x, (slots, dim, history), or_longer=True)
    for name in ("cache_seqlens", "conv_state_indices", "write_indices", "rollback"):
        expect(name, getattr(a, name), a.x, (sequences,), INTEGERS)
    expect("has_initial_state", a.has_initial_state, a.x, (sequences,), (torch.bool, *INTEGERS))
    if a.rollback is not None and a.cache_seqlens is not None:
        raise RuntimeError("causal_conv: give rollback or cache_seqlens, got both")
    return sequences, dim, history
