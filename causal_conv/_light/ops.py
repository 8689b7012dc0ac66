"""The Python half of csrc/ops/light_ops.cpp: shapes for tracing, gradients, and the route."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.fx.node import has_side_effect

from .._causal.ops import empty_states
from .._causal.routes import apart_from
from .._runtime.autograd import (
    Gradients,
    Incoming,
    forget_history,
    needs_gradient,
    needs_reference,
)
from .._runtime.checks import expect_flags
from .._runtime.register import register
from .._runtime.tools import is_symbolic, record_call
from .._runtime.torch_private import mark_written
from ..reference import _light as reference
from ..reference._causal import copy_results
from .arguments import HeadArguments, check_heads


def _fake_forward(
    a: HeadArguments, final_len: int, final_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    sequences, dim, _ = check_heads(a, final_len > 0)
    return torch.empty_like(a.x), empty_states(a.x, sequences, dim, final_len, final_dtype)


def _fake_forward_into(a: HeadArguments, final_states_out: Tensor) -> Tensor:
    check_heads(a, True, final_states_out)
    return torch.empty_like(a.x)


def _fake_backward(a: HeadArguments, dout: Tensor, dfinal: Tensor | None) -> tuple[Tensor, ...]:
    dbias = a.x.new_empty(0) if a.bias is None else a.bias.new_empty(a.bias.shape)
    dinitial = a.x.new_empty(0) if a.initial_states is None else torch.empty_like(a.initial_states)
    return torch.empty_like(a.x), torch.empty_like(a.weight), dbias, dinitial


def _gradients(a: HeadArguments, incoming: Incoming, wanted: Collection[str]) -> Gradients:
    dy, dfinal_states = incoming
    found = backward(a, torch.zeros_like(a.x) if dy is None else dy, dfinal_states)
    return dict(zip(("x", "weight", "bias", "initial_states"), found, strict=True))


_forward = register(
    "heads_forward",
    HeadArguments,
    fake=_fake_forward,
    gradient=_gradients,
    reference=reference.heads_forward,
)
_forward_into = register("heads_forward_into", HeadArguments, fake=_fake_forward_into)
backward = register("heads_backward", HeadArguments, fake=_fake_backward)


@has_side_effect
def convolve(
    kind: str, a: HeadArguments, wants_states: bool = False, final_states_out: Tensor | None = None
) -> Any:
    """`kind` is "light" or "dynamic". It overrules `a.dynamic`, which old fx graphs lack."""
    if is_symbolic(a.x, a.weight):
        return record_call(convolve, kind, a, wants_states, final_states_out)
    if a.dynamic is not (kind == "dynamic"):
        a = a._replace(dynamic=kind == "dynamic")
    if needs_reference(a.x, a.weight, a.bias):
        return reference.convolve(a, wants_states, final_states_out)
    if a.is_packed and not a.dynamic and a.padding_l is not None:
        a = _as_dynamic_if_it_looks_ahead(a)
    if final_states_out is None and not wants_states:
        return _forward(a, 0, None)[0]

    if final_states_out is not None and not is_compiling():
        if not needs_gradient(a.x, a.weight, a.bias, a.initial_states, final_states_out):
            expect_flags(return_final_states=wants_states)
            y = _forward_into(a, final_states_out)
            mark_written((final_states_out,))
            forget_history(final_states_out)
            return (y, final_states_out) if wants_states else y
        a = apart_from(final_states_out, a)
    sizes = check_heads(a, wants_states, final_states_out)
    return copy_results(_forward, a, sizes, wants_states, final_states_out, None)


def _as_dynamic_if_it_looks_ahead(a: HeadArguments) -> HeadArguments:
    """The depthwise kernels keep documents apart only under a causal filter."""
    if check_heads(a)[2] == a.padding_l:
        return a
    # Autograd adds up the gradients of all tokens, which 16 bits would round one by one.
    real = torch.promote_types(torch.promote_types(a.x.dtype, a.weight.dtype), torch.float32)
    filters = a.weight.to(real)[None, :, :, None].expand(a.x.shape[0], -1, -1, a.x.shape[2])
    return a._replace(weight=filters, dynamic=True)
