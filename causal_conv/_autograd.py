"""Makes a functional op differentiable, at the least host time that each caller allows."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._extension import has_kernels
from ._torch_private import below_autograd, is_transformed

Gradients = Sequence[Tensor | None]


def needs_reference(x: Tensor) -> bool:
    return is_transformed() or not has_kernels(x)


def needs_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def differentiable(
    op: Any,
    *,
    inputs: int,
    backward: Callable[[Sequence[Any], Gradients, Sequence[bool]], Gradients],
    reference: Callable[..., Any],
    unsaved: Sequence[int] = (),
) -> Callable[..., Any]:
    """Registers the gradient of `op`, and returns the function to call it by.

    The op's first `inputs` arguments are the differentiable ones.
    `backward(arguments, gradients, wanted)` returns their gradients.
    Only arguments are saved for it, never results; those at the positions
    `unsaved`, which the op only adds to its first result, come as None.
    `reference` is the op in plain PyTorch,
    and is differentiated in place of `backward` where a gradient needs a gradient of its own.
    """

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.set_materialize_grads(False)
        kept = [None if i in unsaved else value for i, value in enumerate(inputs)]
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in kept))
        ctx.options = [None if isinstance(value, Tensor) else value for value in kept]

    def run_backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        arguments = [
            option if tensor is None else tensor
            for tensor, option in zip(ctx.saved_tensors, ctx.options, strict=True)
        ]
        if torch.is_grad_enabled() or is_transformed():
            results = _differentiate_reference(ctx, arguments, gradients)
        else:
            results = backward(arguments, gradients, ctx.needs_input_grad)
        return tuple(
            results[i] if needed else None for i, needed in enumerate(ctx.needs_input_grad)
        )

    def _differentiate_reference(ctx: Any, arguments: list[Any], gradients: Gradients) -> Gradients:
        wanted = [i for i in range(inputs) if ctx.needs_input_grad[i]]
        given = [i for i, gradient in enumerate(gradients) if gradient is not None]

        def function(*values: Tensor) -> list[Tensor]:
            replaced = dict(zip(wanted, values, strict=True))
            results = reference(*(replaced.get(i, value) for i, value in enumerate(arguments)))
            return [(results if isinstance(results, tuple) else (results,))[i] for i in given]

        if any(arguments[i] is None for i in wanted):  # an unsaved one: any value will do
            result = reference(*arguments)
            zeros = torch.zeros_like(result[0] if isinstance(result, tuple) else result)
            arguments = [zeros if i in wanted and v is None else v for i, v in enumerate(arguments)]
        pull_back = torch.func.vjp(function, *(arguments[i] for i in wanted))[1]
        found = dict(zip(wanted, pull_back([gradients[i] for i in given]), strict=True))
        return [found.get(i) for i in range(inputs)]

    # Tracing needs the registered gradient. Eager calls avoid it: it costs three times a Function.
    torch.library.register_autograd(op, run_backward, setup_context=setup_context)

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> Any:
            setup_context(ctx, arguments, None)
            with below_autograd():
                return op(*arguments)

        backward = staticmethod(run_backward)

    Function.__name__ = Function.__qualname__ = op.__name__.partition(".")[0]

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return op(*arguments)
        if needs_gradient(*arguments[:inputs]):
            return Function.apply(*arguments)
        with below_autograd():
            return op(*arguments)

    return call
