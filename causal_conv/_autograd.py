"""Ties ops to autograd, so that every way of differentiating gives the gradient or an error."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from ._extension import has_kernels
from ._torch_private import (
    below_autograd,
    in_forward_mode,
    in_functorch_transform,
    is_transformed,
)

Gradients = Sequence[Tensor | None]

_library = torch.library.Library("causal_conv", "IMPL")


def needs_reference(x: Tensor) -> bool:
    return is_transformed() or not has_kernels(x)


def needs_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def has_tangent(*tensors: Tensor | None) -> bool:
    return in_forward_mode() and any(
        tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None
        for tensor in tensors
    )


def differentiable(
    op: Any,
    *,
    inputs: int,
    backward: Callable[[Sequence[Any], Gradients, Sequence[bool]], Gradients],
    reference: Callable[..., Any],
    unsaved: Sequence[int] = (),
) -> Callable[..., Any]:
    """Registers the gradient of the functional `op`, and returns the function to call it by.

    Args:
        inputs: how many leading arguments are differentiable.
        backward: their gradients, from (arguments, gradients of the results, which are wanted).
            Results are never saved for it, so callers may change them in place.
        reference: the op in plain PyTorch. It serves what `backward` cannot: tangents,
            torch.func, and gradients that need gradients of their own.
        unsaved: positions of inputs that are only added to the first result; they come as None.
    """

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> Any:
            ctx.set_materialize_grads(False)
            kept = [None if i in unsaved else value for i, value in enumerate(arguments)]
            ctx.save_for_backward(*[v if isinstance(v, Tensor) else None for v in kept])
            ctx.options = [None if isinstance(v, Tensor) else v for v in kept]
            with below_autograd():
                return op(*arguments)

        @staticmethod
        def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
            saved, wanted = zip(ctx.saved_tensors, ctx.options, strict=True), ctx.needs_input_grad
            arguments = [option if tensor is None else tensor for tensor, option in saved]
            if torch.is_grad_enabled() or is_transformed():
                found = differentiate(reference, arguments, incoming, wanted)
            else:
                found = backward(arguments, incoming, wanted)
            return tuple(found[i] if is_wanted else None for i, is_wanted in enumerate(wanted))

    named: Any = type(op.__name__.partition(".")[0], (Function,), {})  # as profiles will show it

    def route(*arguments: Any) -> Any:
        if is_transformed():
            return reference(*arguments)
        if needs_gradient(*arguments[:inputs]):
            return named.apply(*arguments)
        with below_autograd():
            return op(*arguments)

    # Traced and exported graphs hold the bare op, and reach `route` through the dispatcher.
    # `register_autograd` would drop their tangents. Eager calls save that trip.
    _library.impl(op, route, "Autograd")
    return lambda *arguments: op(*arguments) if is_compiling() else route(*arguments)


def not_differentiable(op: Any) -> Callable[..., Any]:
    """Makes `op` raise in a traced graph that is differentiated through it.

    Returns the function to call it by, which trusts that no gradient is needed.
    """

    def run(*arguments: Any) -> Any:
        with below_autograd():
            return op(*arguments)

    def run_or_refuse(*arguments: Any) -> Any:
        tensors = [value for value in arguments if isinstance(value, Tensor)]
        if needs_gradient(*tensors) or has_tangent(*tensors):
            raise RuntimeError(
                f"causal_conv: {op} has no derivative. For derivatives of higher order, call the "
                "package's functions in eager mode, or use torch.func."
            )
        return run(*arguments)

    _library.impl(op, run_or_refuse, "Autograd")
    return lambda *arguments: op(*arguments) if is_compiling() else run(*arguments)


def differentiate(
    reference: Callable[..., Any],
    arguments: Sequence[Any],
    incoming: Gradients,
    wanted: Sequence[bool],
) -> Gradients:
    """The gradients of `reference(*arguments)`, in a form that can be differentiated again."""
    given = {i: gradient for i, gradient in enumerate(incoming) if gradient is not None}
    primals = {i: value for i, value in enumerate(arguments) if wanted[i] and value is not None}
    for i, value in enumerate(arguments):
        if wanted[i] and value is None and 0 in given:  # an unsaved addend: any value will do
            primals[i] = torch.zeros(given[0].shape, dtype=given[0].dtype, device=given[0].device)

    def function(*values: Tensor) -> list[Tensor]:
        replaced = dict(zip(primals, values, strict=True))
        results = reference(*(replaced.get(i, value) for i, value in enumerate(arguments)))
        return [(results if isinstance(results, tuple) else (results,))[i] for i in given]

    found = _pull_back(function, list(primals.values()), list(given.values()))
    by_position = dict(zip(primals, found, strict=True))
    return [by_position.get(i) for i in range(len(arguments))]


def _pull_back(
    function: Callable[..., list[Tensor]], primals: list[Tensor], gradients: list[Tensor]
) -> Gradients:
    if in_functorch_transform():
        return torch.func.vjp(function, *primals)[1](gradients)  # type: ignore[no-any-return]
    # torch.func refuses to run under the hooks of activation checkpointing and offloading.
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep the arguments apart where one is, or was computed from, another.
        aliases = [
            p.view_as(p) if p.requires_grad else p.view_as(p).requires_grad_() for p in primals
        ]
        pairs = [
            (y, dy) for y, dy in zip(function(*aliases), gradients, strict=True) if y.requires_grad
        ]
    if not pairs:
        return [None] * len(primals)
    results, incoming = zip(*pairs, strict=True)
    return torch.autograd.grad(
        results, aliases, incoming, create_graph=create_graph, allow_unused=True
    )
