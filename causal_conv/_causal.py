"""The causal and gated functions: each picks a route, and leaves the checks to it."""

from typing import Any

import torch
from torch import Tensor

from . import _causal_ops as ops
from ._arguments import activation_code, check_causal, expect, refuse, split_legacy_activation
from ._autograd import needs_gradient, needs_reference
from ._extension import has_kernels, trace_kernels
from ._torch_private import in_functorch_transform, mark_written, without_wrapper
from .reference import _causal as reference

_is_compiling = torch.compiler.is_compiling
_eager_decode = without_wrapper(ops.decode)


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
        and _is_eager(x)
    ):
        y: Tensor = _eager_decode(x, conv_state, weight, bias, code, False)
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
        and _is_eager(bcx)
    ):
        y: Tensor = _eager_decode(bcx, conv_state, weight, bias, 0, True)
        mark_written((conv_state,))
        return y
    return _update(
        (bcx, conv_state, weight, bias, 0, cache_seqlens, conv_state_indices, True),
        (cu_seqlens, has_initial_state, write_indices, rollback, dilation, None),
        out,
    )


def _is_eager(x: Tensor) -> bool:
    return not _is_compiling() and not in_functorch_transform() and has_kernels(x)


def _convolve(
    tensors: tuple[Any, ...],
    options: tuple[Any, ...],
    return_final_states: bool,
    final_states_out: Tensor | None,
    out: Tensor | None,
) -> Any:
    """`tensors` and `options` are the leading arguments of the op `causal_forward`."""
    x, weight, bias, initial_states, _ = tensors
    seq_idx, cu_seqlens, dilation, _, gated = options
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
    if not tracked and not _is_compiling():
        y = ops.empty_output(x, gated) if out is None else out
        final_states = final_states_out
        if final_states is None and return_final_states:
            final_states = ops.empty_states(x, *sizes, None)
        ops.forward_into(*tensors, *options, y, final_states)
        mark_written([tensor for tensor in (out, final_states_out) if tensor is not None])
    elif final_states_out is None:
        y, final_states = ops.forward(
            *tensors, *options, sizes[2] if return_final_states else 0, None
        )
    else:
        expect("final_states_out", final_states_out, x, sizes, or_longer=True)
        y, final_states = ops.forward(
            *tensors, *options, final_states_out.shape[2], final_states_out.dtype
        )
        if not _is_compiling():
            with trace_kernels(dry_run=True):  # for its checks of shared memory alone
                ops.forward_into(*tensors, *options, y, final_states_out)
            if _starts_with(final_states_out, initial_states):
                raise refuse(
                    "final_states_out",
                    "not be initial_states where a gradient is needed",
                    "the same tensor",
                )
        final_states = final_states_out.copy_(final_states)
    if out is not None and y is not out:
        y = out.copy_(y)
    return (y, final_states) if return_final_states else y


def _starts_with(a: Tensor, b: Tensor | None) -> bool:
    return b is not None and a.numel() > 0 and not a.is_meta and a.data_ptr() == b.data_ptr()


def _update(leading: tuple[Any, ...], options: tuple[Any, ...], out: Tensor | None) -> Tensor:
    """`leading` and `options` are the arguments of the op `causal_update`."""
    x, conv_state = leading[:2]
    if in_functorch_transform() or not has_kernels(x):
        return reference.update(leading, options, out)
    if out is None:
        y: Tensor = ops.update(*leading, *options)
    elif _is_compiling():
        y = out.copy_(ops.update(*leading, *options))
    else:
        if needs_gradient(out):
            raise refuse("out", "not require a gradient", "a tensor that does")
        ops.update_into(*leading, *options, out)
        y = out
    if not _is_compiling():
        mark_written((conv_state,) if out is None else (conv_state, out))
    return y
