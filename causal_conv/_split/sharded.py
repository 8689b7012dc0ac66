"""The split functions on DTensors. Each rank runs the ordinary call on its own sequences. A shard
of the channels would cut across parts and heads, so channels are gathered first."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._causal import sharded
from .._causal.arguments import check_forward, check_update
from .arguments import SplitArguments, SplitUpdateArguments, check_parts
from .ops import empty_parts


def convolve(
    on_shards: Callable[..., Any], a: SplitArguments, wants_states: bool, final_states_out: Any
) -> Any:
    check_forward(a.unsplit())
    check_parts(a)

    def run(shards: Any, wants_states: bool, states: Tensor | None, _: None) -> Any:
        return on_shards(_with(a, shards), wants_states, states)

    parts = empty_parts(sharded.outline(a.x), a.sizes)
    return sharded.convolve(run, a.unsplit(), wants_states, final_states_out, None, parts)


def update(on_shards: Callable[..., Any], a: SplitUpdateArguments) -> Any:
    check_update(a.unsplit())
    check_parts(a)
    parts = empty_parts(sharded.outline(a.x), a.sizes)

    def run(shards: Any, _: None) -> Any:
        return on_shards(_with(a, shards))[: len(parts)]

    return sharded.update(run, a.unsplit(), None, parts)


def _with(a: Any, shards: Any) -> Any:
    """`a` with the tensors of the unsplit record `shards`."""
    named = zip(a._fields, a, strict=True)
    return type(a)(*[getattr(shards, n) if isinstance(v, Tensor) else v for n, v in named])
