"""The autograd node of an ordinary eager layer.

A VAE trains at the pace of the host, so a whole layer is one node, and its forward is the one op
of inference. It keeps only its inputs: backward runs the pass again.
"""

from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._general.ops import allows_tf32, backward_kernels, with_strides_of
from .._runtime.allocation import raise_if_allocation
from .._runtime.autograd import Gradients, differentiate
from ..reference import _dense as reference
from . import ops
from .arguments import NO_PROLOGUE, DenseArguments, pass_arguments
from .gradient import bare_pass, is_ordinary, pass_gradients
from .plan import plan


class _Inputs(NamedTuple):
    x: Any = None
    initial_states: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    alpha: Tensor | None = None
    beta: Tensor | None = None
    weight: Any = None
    # These two are only added, so they are not saved.
    bias: Tensor | None = None
    residual: Tensor | None = None


_OF_THE_PASS = _Inputs._fields[:6]


def _with_inputs(a: DenseArguments, t: _Inputs) -> DenseArguments:
    p = a.prologue and a.prologue._replace(scale=t.scale, shift=t.shift, alpha=t.alpha, beta=t.beta)
    values = t.x, t.weight, t.bias, a.geometry, p, t.residual, t.initial_states
    return DenseArguments(*values, a.kept)


def run_layer(a: DenseArguments) -> tuple[Tensor, Tensor | None]:
    """`ops.run_layer` with a gradient, for a layer that is not transposed and has no epilogue."""
    p = a.prologue or NO_PROLOGUE
    inputs = a.x, a.initial_states, p.scale, p.shift, p.alpha, p.beta, a.weight, a.bias, a.residual
    return DenseLayer.apply(*inputs, a)  # type: ignore[no-any-return]


class DenseLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *values: Any) -> Any:
        *saved, _, _, a = values
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        ctx.layer = _with_inputs(a, _Inputs())
        y, states = ops.run_layer(a)
        if states is not None and not any(ctx.needs_input_grad[: len(_OF_THE_PASS)]):
            ctx.mark_non_differentiable(states)
        return y, states

    @staticmethod
    def backward(ctx: Any, dy: Any, dfinal: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs = _Inputs(*ctx.saved_tensors)
        wanted = list(compress(_Inputs._fields, ctx.needs_input_grad))

        def composed(inputs: _Inputs) -> tuple[Tensor, Tensor | None]:
            with torch.autocast(inputs.x.device.type, enabled=False):
                return reference.compose(_with_inputs(ctx.layer, inputs))

        if is_ordinary(dy):
            try:
                found = _gradients(_with_inputs(ctx.layer, inputs), dy, dfinal, wanted)
            except RuntimeError as error:
                raise_if_allocation(error)
                raise
        else:
            found = differentiate(composed, inputs, [dy, dfinal], wanted)
        return *[found.get(name) if name in wanted else None for name in _Inputs._fields], None


def _gradients(
    a: DenseArguments, dy: Tensor, dfinal: Tensor | None, wanted: list[str]
) -> Gradients:
    g, (borders, padding, weight) = a.geometry, plan(a, symmetric=False)
    p = pass_arguments(a.x, a.initial_states, borders, g, a.prologue)
    of_the_pass = [name for name in wanted if name in _OF_THE_PASS]
    wants_dweight = "weight" in wanted or "bias" in wanted  # one kernel sums both
    found = {"residual": dy}
    if not (of_the_pass or wants_dweight):
        return found

    u = a.x
    if a.prologue is not None or any(borders):
        u = bare_pass(*p) if wants_dweight else ops.empty_result(p)
    options = g.stride, padding, g.dilation, g.groups, True
    wants = bool(of_the_pass), wants_dweight, "bias" in wanted
    du, dweight, found["bias"] = backward_kernels(
        dy, u, weight, *options, *wants, allows_tf32(weight)
    )
    del u
    if "weight" in wanted and weight is a.weight:
        found["weight"] = with_strides_of(weight, dweight)
    elif "weight" in wanted:  # the first taps were idle
        found["weight"] = torch.zeros_like(a.weight)
        found["weight"][:, :, -weight.shape[2] :] = dweight
    return {**found, **pass_gradients(p, du, dfinal, of_the_pass)} if of_the_pass else found
