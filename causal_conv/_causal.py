"""The causal and gated functions: each picks a route, and leaves the checks to it."""

from typing import Any

from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from . import _causal_ops as ops
from . import _pool_views  # noqa: F401 (registers a rule with the compiler)
from ._arguments import activation_code, check_causal, expect, refuse, split_legacy_activation
from ._autograd import has_tangent, needs_gradient, needs_reference
from ._extension import has_kernels, trace_kernels
from ._torch_private import (
    in_functorch_transform,
    is_transformed,
    mark_written,
    shares_storage,
    without_wrapper,
)
from .reference import _causal as reference

# Decoding is bound by host time, so an update counts its Python frames and its arguments.
_decode, _update_new, _update_into = map(without_wrapper, (ops.decode, ops.update, ops.update_into))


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
        residual: added after the activation; x's shape and dtype.
        out: where to write the result, if no gradient is needed.

    Returns:
        y, laid out like x; or (y, final_states).
    """
    seq_idx, activation = split_legacy_activation(seq_idx, activation)
    tensors = (x, weight, bias, initial_states, residual)
    options = (seq_idx, cu_seqlens, dilation, activation_code(activation), False)
    return _convolve(tensors, options, return_final_states, final_states_out, out)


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
    tensors = (bcx, weight, bias, initial_states, None)
    options = (seq_idx, cu_seqlens, dilation, 0, True)
    return _convolve(tensors, options, return_final_states, final_states_out, out)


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

    The other arguments are those of `causal_conv1d_fn`. The result never requires a gradient.
    """
    code = activation_code(activation)
    if (
        cache_seqlens is conv_state_indices is cu_seqlens is has_initial_state is None
        and write_indices is rollback is residual is out is None
        and dilation == 1
        and _is_ordinary(x)
    ):
        y: Tensor = _decode(x, conv_state, weight, bias, code, False)
        mark_written((conv_state,))
        return y
    return _update(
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
    """`gated_conv1d_fn` over a pool of states, with the arguments of `causal_conv1d_update`."""
    if (
        cache_seqlens is conv_state_indices is cu_seqlens is has_initial_state is None
        and write_indices is rollback is out is None
        and dilation == 1
        and _is_ordinary(bcx)
    ):
        y: Tensor = _decode(bcx, conv_state, weight, bias, 0, True)
        mark_written((conv_state,))
        return y
    return _update(
        (bcx, conv_state, weight, bias, 0, cache_seqlens, conv_state_indices, True),
        (cu_seqlens, has_initial_state, write_indices, rollback, dilation, None),
        out,
    )


def _is_ordinary(x: Tensor) -> bool:
    """Whether nothing stands between this call and a kernel."""
    return (
        type(x) is Tensor and not is_dynamo_compiling() and not is_transformed() and has_kernels(x)
    )


def _is_sharded(x: Tensor) -> bool:
    # DTensor is slow to import, so it is known by its looks.
    return type(x) is not Tensor and hasattr(x, "device_mesh")


def _convolve(
    tensors: tuple[Any, ...],
    options: tuple[Any, ...],
    return_final_states: bool,
    final_states_out: Tensor | None,
    out: Tensor | None,
) -> Any:
    """`tensors` and `options` are the leading arguments of the op `causal_forward`."""
    x, weight, bias, *_ = tensors
    seq_idx, cu_seqlens, dilation, _, gated = options
    if _is_sharded(x):
        from ._sharded import convolve

        return convolve(_convolve, tensors, options, return_final_states, final_states_out, out)
    if needs_reference(x):
        return reference.convolve(tensors, options, return_final_states, final_states_out, out)
    if out is None and final_states_out is None and not return_final_states:
        return ops.forward(*tensors, *options, 0, None)[0]

    sizes = check_causal(
        x, weight, bias, dilation, gated, seq_idx=seq_idx, cu_seqlens=cu_seqlens, out=out
    )
    tracked = needs_gradient(*tensors, out, final_states_out)
    if tracked and out is not None:
        raise refuse("out", "be None where a gradient is needed", "a tensor")
    if not tracked and not is_compiling():
        y = ops.empty_output(x, gated) if out is None else out
        states = final_states_out
        if states is None and return_final_states:
            states = ops.empty_states(x, *sizes, None)
        ops.forward_into(*tensors, *options, y, states)
        mark_written((y,) if states is None else (y, states))
        return (y, states) if return_final_states else y

    # Autograd and the compiler follow a functional op, and copies of its results.
    if final_states_out is None:
        y, states = ops.forward(*tensors, *options, sizes[2] if return_final_states else 0, None)
    else:
        expect("final_states_out", final_states_out, x, sizes, or_longer=True)
        if not is_compiling():
            tensors = _apart_from(final_states_out, tensors, options)
        columns, dtype = final_states_out.shape[2], final_states_out.dtype
        y, states = ops.forward(*tensors, *options, columns, dtype)
        states = final_states_out.copy_(states)
    y = y if out is None else out.copy_(y)
    return (y, states) if return_final_states else y


def _apart_from(
    final_states_out: Tensor, tensors: tuple[Any, ...], options: tuple[Any, ...]
) -> tuple[Any, ...]:
    """`tensors`, such that backward finds them unchanged after `final_states_out` is written."""
    detached: list[Any] = [None if t is None else t.detach() for t in (*tensors, final_states_out)]
    x, _, _, initial_states, _, _ = detached
    with trace_kernels(dry_run=True):  # for its checks of shared memory alone
        ops.forward_into(*detached[:-1], *options, ops.empty_output(x, options[-1]), detached[-1])
    if (
        initial_states is not None
        and initial_states.numel() > 0
        and shares_storage(initial_states, final_states_out)
        and initial_states.storage_offset() == final_states_out.storage_offset()
    ):
        expected = "not be initial_states where a gradient is needed"
        raise refuse("final_states_out", expected, "the same tensor")
    # Disjoint slices of a buffer share its version counter, so autograd would think them changed.
    return tuple(
        t.clone() if t is not None and shares_storage(t, final_states_out) else t for t in tensors
    )


def _update(leading: tuple[Any, ...], options: tuple[Any, ...], out: Tensor | None) -> Tensor:
    """`leading` and `options` are the arguments of the op `causal_update`."""
    if out is not None and needs_gradient(out):
        raise refuse("out", "not require a gradient", "a tensor that does")
    if not _is_ordinary(leading[0]):
        return _update_otherwise(leading, options, out)
    if out is None:
        y: Tensor = _update_new(*leading, *options)
        mark_written((leading[1],))
        return y
    _update_into(*leading, *options, out)
    mark_written((leading[1], out))
    return out


def _update_otherwise(
    leading: tuple[Any, ...], options: tuple[Any, ...], out: Tensor | None
) -> Tensor:
    x, conv_state, weight, bias, *_, gated = leading
    if _is_sharded(x):
        from ._sharded import update

        return update(_update, leading, options, out)
    if has_tangent(x, conv_state, weight, bias, options[-1]):
        raise NotImplementedError(
            "causal_conv: an update has no derivative, got a tensor with a tangent. "
            "To differentiate through a state, pass it as initial_states."
        )
    if in_functorch_transform() or not has_kernels(x):
        return reference.update(leading, options, out)
    if out is not None:
        expect("out", out, x, tuple(ops.empty_output(x, gated).shape), (x.dtype,))
    y: Tensor = ops.update(*leading, *options)
    if not is_compiling():
        mark_written((conv_state,))
    return y if out is None else out.copy_(y)
