"""The two functions of SGLang's `kernels/ops/mamba/causal_conv1d_triton.py`.

The values in `block_table`, `metadata` and `seq_lens_cpu` only size SGLang's launches, and we need
none of them. Arguments are checked whatever `validate_data` says.
"""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from .._causal import functions
from .._runtime.checks import refuse
from . import _install, _ops

__all__ = ["causal_conv1d_fn", "causal_conv1d_update", "install"]


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor,
    query_start_loc: Tensor | None,
    seq_lens_cpu: Sequence[int] | None,
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    activation: bool | str | None = "silu",
    pad_slot_id: int | None = -1,
    validate_data: bool = False,
    block_table: Tensor | None = None,
    output_split_size: int = 0,
    **kwargs: Any,
) -> Tensor:
    """Prefills the sequences packed in `x`, (dim, tokens), and stores their states.

    A slot of `conv_states`, (slots, dim, width - 1 or more), has its history in its first columns.
    Slot `pad_slot_id` and the negative ones are padding, whose output is 0. `output_split_size`
    cuts the result into dense planes, (dim / size, tokens, size). `kwargs` mean nothing to SGLang's
    function either, so they only get a warning.
    """
    if ignored := [name for name, value in kwargs.items() if value is not None]:
        message = f"causal_conv: SGLang's causal_conv1d_fn ignores {', '.join(ignored)}"
        warnings.warn(message, stacklevel=2)
    if block_table is None and seq_lens_cpu is not None and isinstance(query_start_loc, Tensor):
        # SGLang serves only the listed sequences, and its other tensors may end with those.
        boundaries = len(seq_lens_cpu) + 1
        if query_start_loc.numel() > boundaries:
            query_start_loc = query_start_loc[:boundaries]
    a = _ops.Prefill(
        x, conv_states, weight, bias, _ops.engine_activation(activation), cache_indices,
        -1 if pad_slot_id is None else pad_slot_id, query_start_loc, has_initial_state,
        False, output_split_size,
    )  # fmt: skip
    y: Tensor = _ops.prefill(a)
    return y


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: bool | str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    num_accept_tokens: Tensor | None = None,
    intermediate_conv_window: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    retrieve_next_token: Tensor | None = None,
    retrieve_next_sibling: Tensor | None = None,
    retrieve_parent_token: Tensor | None = None,
    pad_slot_id: int | None = -1,
    metadata: Any = None,
    validate_data: bool = False,
) -> Tensor:
    """Decodes `x`, (batch, dim) or (batch, dim, seqlen), or verifies it as drafts.

    Args:
        num_accept_tokens: as vLLM's `num_accepted_tokens`.
        intermediate_conv_window: (rows, seqlen, dim, width - 1). It gets the state after each
            token of sequence i, in row `intermediate_state_indices[i]`. A chain's may overlap.
        retrieve_next_token, retrieve_next_sibling: make the tokens a tree, by each one's first
            child and next sibling, or -1. The slot still advances as for a chain.
        retrieve_parent_token: gets each token's parent in that tree, and 0 for the root.
    """
    if cache_seqlens is not None:
        expected = "be None, since SGLang's function describes a ring but does not keep one"
        raise refuse("cache_seqlens", expected, "a tensor")
    a = _ops.SglangUpdate(
        x, conv_state, weight, bias, _ops.engine_activation(activation), conv_state_indices,
        -1 if pad_slot_id is None else pad_slot_id, num_accept_tokens, intermediate_conv_window,
        intermediate_state_indices, retrieve_next_token, retrieve_next_sibling,
        retrieve_parent_token,
    )  # fmt: skip
    y: Tensor = _ops.sglang_update(a)
    return y


def _layer_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    conv_states: Tensor | None = None,
    activation: str | None = "silu",
    pad_slot_id: int = -1,
    *,
    seq_lens_cpu: Sequence[int] | None = None,
    validate_data: bool = False,
    block_table: Tensor | None = None,
    output_split_size: int = 0,
) -> Any:
    """SGLang's second prefill, which also takes (batch, dim, seqlen), and needs no pool.

    The keywords are those that it hands on to the first.
    """
    if conv_states is not None:
        return causal_conv1d_fn(
            x, weight, bias, conv_states, query_start_loc, seq_lens_cpu, cache_indices,
            has_initial_state, activation, pad_slot_id, validate_data, block_table,
            output_split_size,
        )  # fmt: skip
    if cache_indices is not None or has_initial_state is not None:
        raise refuse("conv_states", "be given with cache_indices or has_initial_state", None)
    stateless = partial(functions.causal_conv1d_fn, weight=weight, bias=bias, activation=activation)
    if query_start_loc is None:
        return stateless(x)
    return stateless(x[None], cu_seqlens=query_start_loc)[0]


def _layer_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    pad_slot_id: int = -1,
) -> Tensor:
    """SGLang's second update, which does keep a ring."""
    if cache_seqlens is None:
        return causal_conv1d_update(
            x, conv_state, weight, bias, activation, None, conv_state_indices,
            pad_slot_id=pad_slot_id,
        )  # fmt: skip
    if pad_slot_id >= 0:
        raise refuse("with cache_seqlens, pad_slot_id", "be negative", pad_slot_id)
    return functions.causal_conv1d_update(
        x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices
    )


def install() -> list[str]:
    """Puts these functions in SGLang's place, and also behind its layers' second entry.

    Returns the dotted names that it replaced, and logs them in one line, with whatever it had to
    leave. Call it in each process, before the model is built.
    """
    kernels = _install.function_parts(
        "sglang.kernels.ops.mamba.causal_conv1d_triton",
        causal_conv1d_fn=causal_conv1d_fn,
        causal_conv1d_update=causal_conv1d_update,
    )
    layers = _install.function_parts(
        "sglang.srt.layers.attention.mamba.causal_conv1d",
        causal_conv1d_fn=_layer_fn,
        causal_conv1d_update=_layer_update,
    )
    return _install.install_parts("sglang", kernels | layers)
