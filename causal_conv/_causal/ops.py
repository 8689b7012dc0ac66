"""The Python half of csrc/ops/causal_ops.cpp: shapes for tracing, and gradients."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._runtime.autograd import Gradients, Incoming
from .._runtime.register import register
from ..reference import _causal as reference
from ..reference._timeline import live_tokens
from .arguments import (
    ForwardArguments,
    UpdateArguments,
    check_forward,
    check_update,
    raise_if_transposed,
)
from .steps import register_shortcut, register_step


def empty_output(x: Tensor, gated: bool) -> Tensor:
    return torch.empty_like(x[:, : x.shape[1] // 3] if gated else x)


def empty_states(
    x: Tensor, sequences: int, dim: int, columns: int, dtype: torch.dtype | None
) -> Tensor:
    """Channel-last, and no view: autograd refuses to follow a write to a view from `no_grad`."""
    return x.new_empty((sequences, columns, dim), dtype=dtype).transpose(1, 2).detach()


def empty_gradients(a: ForwardArguments) -> tuple[Tensor, ...]:
    dbias = a.x.new_empty(0) if a.bias is None else a.bias.new_empty(a.bias.shape)
    dinitial = a.x.new_empty(0) if a.initial_states is None else torch.empty_like(a.initial_states)
    return torch.empty_like(a.x), a.weight.new_empty(a.weight.shape), dbias, dinitial


def _fake_forward(
    a: ForwardArguments, final_len: int, final_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    sequences, dim, _ = check_forward(a)
    return empty_output(a.x, a.gated), empty_states(a.x, sequences, dim, final_len, final_dtype)


def _fake_forward_into(a: ForwardArguments, out: Tensor, final_states_out: Tensor | None) -> None:
    check_forward(a, out, final_states_out)


def _fake_backward(a: ForwardArguments, dout: Tensor, dfinal: Tensor | None) -> tuple[Tensor, ...]:
    return empty_gradients(a)


def _fake_backward_into(
    a: ForwardArguments, dout: Tensor, dfinal: Tensor | None, dx: Tensor
) -> tuple[Tensor, ...]:
    return _fake_backward(a, dout, dfinal)[1:]


def _fake_update(a: UpdateArguments) -> Tensor:
    check_update(a)
    return empty_output(a.x, a.gated)


def _sharded_update(a: UpdateArguments, out: Tensor | None) -> Any:
    from . import sharded

    return sharded.update(update, a, out)


def gradients(a: ForwardArguments, incoming: Incoming, wanted: Collection[str]) -> Gradients:
    dy, dfinal_states = incoming
    dy = empty_output(a.x, a.gated).zero_() if dy is None else dy
    dx, dweight, dbias, dinitial = backward(a, dy, dfinal_states)
    if "residual" in wanted and (a.seq_idx is not None or a.cu_seqlens is not None):
        dy = torch.where(live_tokens(a.x, a.seq_idx, a.cu_seqlens)[:, None], dy, 0)
    return {"x": dx, "weight": dweight, "bias": dbias, "initial_states": dinitial, "residual": dy}


forward = register(
    "causal_forward",
    ForwardArguments,
    fake=_fake_forward,
    gradient=gradients,
    reference=reference.causal_forward,
    unsaved=["residual"],
    diagnose=raise_if_transposed,
)
forward_into = register("causal_forward_into", ForwardArguments, fake=_fake_forward_into)
backward = register("causal_backward", ForwardArguments, fake=_fake_backward)
backward_into = register("causal_backward_into", ForwardArguments, fake=_fake_backward_into)
update = register_step(
    "causal_update",
    UpdateArguments,
    fake=_fake_update,
    reference=reference.update,
    differentiable=partial(reference.update, forward=forward),
    sharded=_sharded_update,
    diagnose=raise_if_transposed,
    takes_out=True,
)
decode = register_shortcut("causal_decode", to="causal_update")

expect_apart = torch.ops.causal_conv.expect_apart.default
torch.library.register_fake(expect_apart, lambda *_: None)  # such tensors have no memory
