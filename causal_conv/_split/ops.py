"""The Python half of csrc/ops/split_ops.cpp: shapes for tracing, and gradients."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._causal.arguments import check_forward, check_update, raise_if_transposed
from .._causal.ops import empty_gradients, empty_states
from .._causal.steps import register_shortcut, register_step
from .._runtime.autograd import Gradients, Incoming
from .._runtime.register import register
from ..reference import _split as reference
from .arguments import SplitArguments, SplitUpdateArguments, check_parts, with_placeholders


def empty_parts(x: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    return [x.new_empty((x.shape[0], *x.shape[2:], size)).movedim(-1, 1) for size in sizes]


def _fake_parts(a: SplitArguments | SplitUpdateArguments) -> tuple[Tensor, ...]:
    check_parts(a)
    return with_placeholders(empty_parts(a.x, a.sizes))


def _fake_forward(
    a: SplitArguments, final_len: int, final_dtype: torch.dtype | None
) -> tuple[Tensor, ...]:
    sequences, dim, _ = check_forward(a.unsplit())
    return *_fake_parts(a), empty_states(a.x, sequences, dim, final_len, final_dtype)


def _fake_forward_into(a: SplitArguments, final_states_out: Tensor) -> tuple[Tensor, ...]:
    check_forward(a.unsplit(), None, final_states_out)
    return _fake_parts(a)


def _fake_backward(a: SplitArguments, *incoming: Tensor | None) -> tuple[Tensor, ...]:
    return empty_gradients(a.unsplit())


def _fake_update(a: SplitUpdateArguments) -> tuple[Tensor, ...]:
    check_update(a.unsplit())
    return _fake_parts(a)


def _sharded_update(a: SplitUpdateArguments, _: Tensor | None) -> Any:
    from . import sharded

    return sharded.update(update, a)


def _gradients(a: SplitArguments, incoming: Incoming, _: Collection[str]) -> Gradients:
    found = backward(a, *incoming)
    return dict(zip(("x", "weight", "bias", "initial_states"), found, strict=True))


forward = register(
    "split_forward",
    SplitArguments,
    fake=_fake_forward,
    gradient=_gradients,
    reference=reference.split_forward,
    diagnose=raise_if_transposed,
)
forward_into = register(
    "split_forward_into", SplitArguments, fake=_fake_forward_into, diagnose=raise_if_transposed
)
backward = register("split_backward", SplitArguments, fake=_fake_backward)
update = register_step(
    "split_update",
    SplitUpdateArguments,
    fake=_fake_update,
    reference=reference.update,
    differentiable=partial(reference.update, forward=forward),
    sharded=_sharded_update,
    diagnose=raise_if_transposed,
)
decode = register_shortcut("split_decode", to="split_update")
