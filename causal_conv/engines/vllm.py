"""The two functions of vLLM's `model_executor/layers/mamba/ops/causal_conv1d.py`.

`metadata` and `max_query_len` only size vLLM's launches, and we need neither. Arguments are checked
whatever `validate_data` says.
"""

from functools import partial
from typing import Any

from torch import Tensor

from .._runtime.checks import refuse
from . import _install, _ops, _vllm_short_conv
from ._adapt import Function

__all__ = ["causal_conv1d_fn", "causal_conv1d_update", "install"]


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor,
    query_start_loc: Tensor,
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    activation: bool | str | None = "silu",
    pad_slot_id: int | None = -1,
    null_block_id: int | None = 0,
    metadata: Any = None,
    validate_data: bool = False,
) -> Tensor:
    """Prefills the sequences packed in `x`, (dim, tokens), and stores their states.

    A slot of `conv_states`, (slots, dim, width - 1 or more), has its history in its first columns.
    Slot `null_block_id` and the negative ones are padding, whose output is 0.
    """
    if pad_slot_id is not None and pad_slot_id >= 0 and pad_slot_id != null_block_id:
        raise refuse("pad_slot_id", "be negative, or equal null_block_id", pad_slot_id)
    a = _ops.Prefill(
        x, conv_states, weight, bias, _ops.engine_activation(activation), cache_indices,
        -1 if null_block_id is None else null_block_id, query_start_loc, has_initial_state,
    )  # fmt: skip
    y: Tensor = _ops.prefill(a)
    return y


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: bool | str | None = None,
    conv_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    max_query_len: int = -1,
    null_block_id: int | None = 0,
    validate_data: bool = False,
    out: Tensor | None = None,
    enable_pdl: bool = False,
) -> Tensor:
    """Decodes `x`: (batch, dim), (batch, dim, seqlen), or with `query_start_loc` (tokens, dim).

    With `num_accepted_tokens`, a sequence's history starts at that column less one. Its slot then
    gets all but the oldest input of that history, followed by the new tokens.

    `enable_pdl` promises that the kernel before this one writes none of the index tensors.

    The result is `out` or a new tensor. Unlike vLLM's function, this one leaves `x` as it is.
    """
    a = _ops.VllmUpdate(
        x, conv_state, weight, bias, _ops.engine_activation(activation), conv_state_indices,
        -1 if null_block_id is None else null_block_id, num_accepted_tokens, query_start_loc,
    )  # fmt: skip
    y: Tensor = (_ops.vllm_early_update if enable_pdl else _ops.vllm_update)(a, out)
    return y


def install() -> list[str]:
    """Puts these functions in vLLM's place, and gives its ShortConv layer our fused gates.

    Returns the dotted names that it replaced, and logs them in one line, with whatever it had to
    leave. Call it in each process, before the model is built.
    """
    ours: dict[str, Function] = {
        "causal_conv1d_fn": causal_conv1d_fn,
        "causal_conv1d_update": causal_conv1d_update,
    }
    parts = _install.function_parts("vllm.model_executor.layers.mamba.ops.causal_conv1d", **ours)
    layer = {_vllm_short_conv.NAME: partial(_vllm_short_conv.register, ours)}
    return _install.install_parts("vllm", parts | layer)
