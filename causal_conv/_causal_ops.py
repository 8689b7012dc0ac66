"""The Python half of csrc/ops/causal_ops.cpp: shapes for tracing, and gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _extension  # noqa: F401 (defines the ops)
from ._arguments import check_forward, check_update
from ._autograd import Gradients, differentiable, not_differentiable
from .reference._causal import causal_forward
from .reference._timeline import live_tokens

_RESIDUAL = 4  # its position among causal_forward's arguments

_ops = torch.ops.causal_conv
forward_into = not_differentiable(_ops.causal_forward_into.default)
backward = not_differentiable(_ops.causal_backward.default)
backward_into = not_differentiable(_ops.causal_backward_into.default)
decode = _ops.causal_decode.default
update = _ops.causal_update.default
update_into = _ops.causal_update_into.default

# The result of an update is a constant by definition, so autograd need not see one at all.
_library = torch.library.Library("causal_conv", "IMPL")
for _op in (decode, update, update_into):
    _library.impl(_op, torch.library.fallthrough_kernel, "Autograd")


def empty_output(x: Tensor, gated: bool) -> Tensor:
    return torch.empty_like(x[:, : x.shape[1] // 3] if gated else x)


def empty_states(
    x: Tensor, sequences: int, dim: int, columns: int, dtype: torch.dtype | None
) -> Tensor:
    return x.new_empty((sequences, columns, dim), dtype=dtype).transpose(1, 2)


@torch.library.register_fake("causal_conv::causal_forward")
def _(*arguments: Any) -> tuple[Tensor, Tensor]:
    x, *_, gated, final_len, final_dtype = arguments
    sequences, dim, _history = check_forward(arguments[:-2])
    return empty_output(x, gated), empty_states(x, sequences, dim, final_len, final_dtype)


@torch.library.register_fake("causal_conv::causal_forward_into")
def _(*arguments: Any) -> None:
    check_forward(arguments[:-2], *arguments[-2:])


@torch.library.register_fake("causal_conv::causal_backward_into")
def _fake_parameter_gradients(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    x, weight, bias, initial_states = arguments[2:6]
    return (
        weight.new_empty(weight.shape),
        x.new_empty(0) if bias is None else bias.new_empty(bias.shape),
        x.new_empty(0) if initial_states is None else torch.empty_like(initial_states),
    )


@torch.library.register_fake("causal_conv::causal_backward")
def _(*arguments: Any) -> tuple[Tensor, ...]:
    return torch.empty_like(arguments[2]), *_fake_parameter_gradients(*arguments)


@torch.library.register_fake("causal_conv::causal_decode")
def _(
    x: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None, activation: int, gated: bool
) -> Tensor:
    leading = (x, conv_state, weight, bias, activation, None, None, gated)
    check_update((*leading, None, None, None, None, 1, None))
    return empty_output(x, gated)


@torch.library.register_fake("causal_conv::causal_update")
def _(*arguments: Any) -> Tensor:
    check_update(arguments)
    x, *_, gated = arguments[:8]
    return empty_output(x, gated)


@torch.library.register_fake("causal_conv::causal_update_into")
def _(*arguments: Any) -> None:
    check_update(arguments[:-1], arguments[-1])


def _gradients(arguments: Sequence[Any], incoming: Gradients, wanted: Sequence[bool]) -> Gradients:
    x, weight, bias, initial_states, _, seq_idx, cu_seqlens, dilation, activation, gated = (
        arguments[:10]
    )
    dy, dfinal_states = incoming
    if dy is None:
        dy = empty_output(x, gated).zero_()
    gradients = backward(
        dy,
        dfinal_states,
        x,
        weight,
        bias,
        initial_states,
        seq_idx,
        cu_seqlens,
        dilation,
        activation,
        gated,
    )
    residual_is_masked = wanted[_RESIDUAL] and (seq_idx is not None or cu_seqlens is not None)
    if residual_is_masked:
        return *gradients, torch.where(live_tokens(x, seq_idx, cu_seqlens)[:, None], dy, 0)
    return *gradients, dy


forward = differentiable(
    _ops.causal_forward.default,
    inputs=5,
    backward=_gradients,
    reference=causal_forward,
    unsaved=[_RESIDUAL],
)
