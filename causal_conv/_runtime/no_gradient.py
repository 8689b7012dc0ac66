"""Results that have no gradient to give: backward raises, where a constant would lose it."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .register import library


def without_gradient(compute: Callable[[], Any], inputs: Iterable[Tensor], reason: str) -> Any:
    """The tensor or tuple that `compute` makes of `inputs`, such that backward raises `reason`."""
    zero = _NoGradient.apply(reason, *[tensor for tensor in inputs if tensor.requires_grad])
    with torch.no_grad():
        y = compute()
    return tuple([part + zero for part in y]) if isinstance(y, tuple) else y + zero


def _raise(gradient: Tensor, reason: str) -> Tensor:
    raise RuntimeError(f"causal_conv: {reason}")


# The compiler traces backward ahead of time, so only an op can wait with the error until it runs.
library.define("refuse_gradient(Tensor gradient, str reason) -> Tensor")
library.impl("refuse_gradient", _raise, "CompositeExplicitAutograd")
torch.library.register_fake("causal_conv::refuse_gradient", lambda g, _: torch.empty_like(g))


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, reason: str, *inputs: Tensor) -> Tensor:
        ctx.reason, ctx.shapes = reason, [tensor.shape for tensor in inputs]
        return inputs[0].new_full((), -0.0)  # adding it changes no bit

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        never = torch.ops.causal_conv.refuse_gradient(gradient, ctx.reason)
        return None, *[never.expand(shape) for shape in ctx.shapes]
