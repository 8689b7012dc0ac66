"""The causal and gated functions: each picks a route, and leaves the checks to it."""

from typing import Any

from torch import Tensor
from torch.compiler import is_compiling
from torch.fx.node import has_side_effect

from .._runtime.autograd import forget_history, needs_reference
from .._runtime.checks import activation_code, expect_flags
from .._runtime.tools import is_sharded, is_symbolic, record_call
from .._runtime.torch_private import mark_written, may_autocast
from ..reference import _causal as reference
from ..reference._autocast import convolve_and_add, is_promoted, update_and_add
from . import ops
from .arguments import (
    ForwardArguments,
    UpdateArguments,
    check_forward,
    check_sizes,
    is_tracked,
    split_legacy_activation,
)
from .eager import CausalConvolution
from .ops import decode as _decode
from .ops import update as _update
from .routes import apart_from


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
    """Causal depthwise convolution: `activation(conv(x) + bias) + residual`.

    With `history = (width - 1) * dilation`:

    Args:
        x: (batch, dim, seqlen), with any strides.
        weight: (dim, width) or (dim, 1, width).
        bias: (dim,).
        seq_idx: (batch, seqlen) ids. A token sees only tokens of its own id; negative is padding.
        initial_states: (sequences, dim, history or more): the inputs before each first token.
        return_final_states: also return the last `history` inputs of each sequence.
        final_states_out: where to write those; it may have more columns.
        activation: None, "silu" or "swish".
        cu_seqlens: (sequences + 1,) boundaries of the sequences packed in a batch of 1.
        dilation: the distance between taps.
        residual: added after the activation; x's shape, and outside autocast its dtype.
        out: where to write the result, if no gradient is needed.

    Returns:
        y, laid out like x; or (y, final_states).
    """
    seq_idx, initial_states, activation = split_legacy_activation(
        seq_idx, initial_states, activation
    )
    code = activation_code(activation)
    a = ForwardArguments(
        x, weight, bias, initial_states, residual, seq_idx, cu_seqlens, dilation, code
    )
    return _convolve(a, return_final_states, final_states_out, out)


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
    """LFM's `C * conv(B * x)` in one pass.

    `bcx` is (batch, 3 * dim, seqlen), its channels in the order B, C, x. `B * x` is rounded to its
    dtype, and is what states hold. The other arguments are those of `causal_conv1d_fn`.
    """
    a = ForwardArguments(
        bcx, weight, bias, initial_states, None, seq_idx, cu_seqlens, dilation, 0, True
    )
    return _convolve(a, return_final_states, final_states_out, out)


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
    """Convolves new tokens and advances `conv_state` in place: decode, chunked prefill or a mix.

    Args:
        x: (batch, dim) or (batch, dim, seqlen); with `cu_seqlens`, (1, dim, tokens).
        conv_state: (slots, dim, history or more), newest column last.
        cache_seqlens: makes the state a ring; the tokens that each sequence has seen so far.
        conv_state_indices: each sequence's slot. A negative one marks padding.
        has_initial_state: where false, the sequence starts from zeros and its slot is not read.
        write_indices: the slot to store each state in, if not the one read. Negative: nowhere.
        rollback: how many of the slot's newest columns to drop first.

    The other arguments are those of `causal_conv1d_fn`.
    """
    code = activation_code(activation)
    if (
        cache_seqlens is conv_state_indices is cu_seqlens is has_initial_state is None
        and write_indices is rollback is residual is out is None
        and dilation == 1
    ):
        return _decode((x, conv_state, weight, bias, code, False))  # type: ignore[no-any-return]
    fields = (
        x, conv_state, weight, bias, code, cache_seqlens, conv_state_indices, False,
        cu_seqlens, has_initial_state, write_indices, rollback, dilation, residual,
    )  # fmt: skip
    if residual is not None and may_autocast() and is_promoted(x, residual):
        return update_and_add(_update, UpdateArguments(*fields), out)
    return _update(fields, out)  # type: ignore[no-any-return]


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
    """`gated_conv1d_fn` over a pool of states, with the arguments of `causal_conv1d_update`."""
    if (
        cache_seqlens is conv_state_indices is cu_seqlens is has_initial_state is None
        and write_indices is rollback is out is None
        and dilation == 1
    ):
        return _decode((bcx, conv_state, weight, bias, 0, True))  # type: ignore[no-any-return]
    fields = (
        bcx, conv_state, weight, bias, 0, cache_seqlens, conv_state_indices, True,
        cu_seqlens, has_initial_state, write_indices, rollback, dilation, None,
    )  # fmt: skip
    return _update(fields, out)  # type: ignore[no-any-return]


@has_side_effect
def _convolve(
    a: ForwardArguments, wants_states: bool, final_states_out: Tensor | None, out: Tensor | None
) -> Any:
    if is_symbolic(a.x, a.weight):
        return record_call(_convolve, a, wants_states, final_states_out, out)
    if a.residual is not None and is_promoted(a.x, a.residual):
        return convolve_and_add(_convolve, a, wants_states, final_states_out, out)
    if is_sharded(a.x):
        from .sharded import convolve

        return convolve(_convolve, a, wants_states, final_states_out, out)
    if needs_reference(a.x, a.weight, a.bias):
        return reference.convolve(a, wants_states, final_states_out, out)
    if out is None and final_states_out is None and not wants_states:
        if a.residual is None and not is_compiling() and is_tracked(a, None, None):
            return CausalConvolution.apply(a.x, a.weight, a.bias, a.initial_states, a)
        return ops.forward(a, 0, None)[0]

    if wants_states is not True:
        expect_flags(return_final_states=wants_states)
    sizes = check_sizes(a)
    if not is_tracked(a, out, final_states_out) and not is_compiling():
        y, states = ops.empty_output(a.x, a.gated) if out is None else out, final_states_out
        if states is None and wants_states:
            states = ops.empty_states(a.x, *sizes, None)
        ops.forward_into(a, y, states)
        mark_written((y,) if states is None else (y, states))
        forget_history(out, final_states_out)
        return (y, states) if wants_states else y

    # Autograd and the compiler follow a functional op, and copies of its results.
    if out is not None or final_states_out is not None:
        check_forward(a, out, final_states_out)
    if final_states_out is not None and not is_compiling():
        a = apart_from(final_states_out, a)
    return reference.copy_results(ops.forward, a, sizes, wants_states, final_states_out, out)
