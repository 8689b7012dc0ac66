"""The Python half of csrc/ops/engine_ops.cpp. Each record is in the order of its op's schema."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._causal.steps import register_step
from .._runtime.checks import activation_code, refuse


class Prefill(NamedTuple):
    x: Tensor
    conv_states: Tensor
    weight: Tensor
    bias: Tensor | None
    activation: int
    cache_indices: Tensor | None
    null_slot: int
    query_start_loc: Tensor | None
    has_initial_state: Tensor | None
    gated: bool = False
    output_split_size: int = 0


class VllmUpdate(NamedTuple):
    x: Tensor
    conv_state: Tensor
    weight: Tensor
    bias: Tensor | None
    activation: int
    conv_state_indices: Tensor | None
    null_slot: int
    num_accepted_tokens: Tensor | None
    query_start_loc: Tensor | None
    gated: bool = False


class SglangUpdate(NamedTuple):
    x: Tensor
    conv_state: Tensor
    weight: Tensor
    bias: Tensor | None
    activation: int
    conv_state_indices: Tensor | None
    null_slot: int
    num_accept_tokens: Tensor | None
    intermediate_conv_window: Tensor | None
    intermediate_state_indices: Tensor | None
    retrieve_next_token: Tensor | None
    retrieve_next_sibling: Tensor | None
    retrieve_parent_token: Tensor | None


def engine_activation(activation: bool | str | None) -> int:
    """The engines also take True for SiLU."""
    if isinstance(activation, bool):
        activation = "silu" if activation else None
    return activation_code(activation)


def _empty_output(x: Tensor, channel_axis: int, gated: bool) -> Tensor:
    """The ops check all else when they run."""
    if x.dim() not in (2, 3):
        raise refuse("x", "have two or three dimensions", tuple(x.shape))
    return torch.empty_like(x.narrow(channel_axis, 0, x.shape[channel_axis] // 3) if gated else x)


def _fake_prefill(a: Prefill) -> Tensor:
    y, size = (
        _empty_output(a.x, 1 if a.query_start_loc is None else 0, a.gated),
        a.output_split_size,
    )
    if size == 0:
        return y
    if y.dim() != 2 or size < 0 or y.shape[0] % size != 0:
        raise refuse("output_split_size", "be 0, or divide the channels of a packed x", size)
    return y.new_empty((y.shape[0] // size, y.shape[1], size))


prefill = register_step("engine_prefill", Prefill, fake=_fake_prefill, takes_out=True)
vllm_update, vllm_early_update = (  # The second reads its indices before the prior kernel ends.
    register_step(name, VllmUpdate, fake=lambda a: _empty_output(a.x, 1, a.gated), takes_out=True)
    for name in ("vllm_update", "vllm_early_update")
)
sglang_update = register_step(
    "sglang_update", SglangUpdate, fake=lambda a: _empty_output(a.x, 1, False)
)
