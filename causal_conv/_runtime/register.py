"""Gives an op all that it needs from Python, in one call.

Torch passes an op's arguments by position. This file alone turns them into a record and back, by
the names in the schema. Every way of differentiating an op gives the gradient or an error.
"""

from collections.abc import Callable, Collection
from itertools import compress
from operator import itemgetter
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .allocation import raise_if_allocation
from .autograd import Gradients, Incoming, Record, find_gradients, has_tangent, needs_gradient
from .checks import refuse
from .tools import is_exporting_onnx
from .torch_private import any_requires_grad, arguments_of, below_autograd, is_transformed

Rest = ParamSpec("Rest")
Result = TypeVar("Result")

library = torch.library.Library("causal_conv", "FRAGMENT")


def register(
    name: str,
    record: type[Record],
    *,
    fake: Callable[Concatenate[Record, Rest], Result],
    gradient: Callable[[Record, Incoming, Collection[str]], Gradients] | None = None,
    reference: Callable[..., Result] | None = None,
    unsaved: Collection[str] = (),
    constant: bool = False,
    diagnose: Callable[[Record], None] | None = None,
) -> Callable[Concatenate[Record, Rest], Result]:
    """Returns the function to call the op `name` by.

    That function, `fake` and `reference` all take a `record`, and then the op's other arguments.

    Args:
        record: a NamedTuple whose fields are named as in the schema. Those that the op lacks keep
            their defaults.
        fake: checks the arguments and allocates the results, for tracing.
        gradient: from (record, gradients of the results, names wanted). Results are never saved
            for it, so callers may change them in place. An op without one raises in a traced
            graph that is differentiated through it; an eager call trusts that none is needed.
        reference: the op in plain PyTorch. It serves what `gradient` cannot: tangents, torch.func,
            and gradients that need gradients of their own.
        unsaved: inputs that are only added to the first result. `gradient` gets None for them.
        constant: the results are constants by definition, so autograd need not see the op at all.
        diagnose: may raise a better error, after an eager call has failed.
    """
    op = getattr(torch.ops.causal_conv, name).default
    names = [argument.name for argument in arguments_of(op)]
    others = [name for name in names if name not in record._fields]
    positions = [[*record._fields, *others].index(name) for name in names]
    defaults = record._field_defaults
    in_record_order = itemgetter(*map([*names, *defaults].index, [*record._fields, *others]))
    in_schema_order, run = itemgetter(*positions), below_autograd(name)

    def by_name(values: Collection[Any]) -> tuple[Any, ...]:
        everything = in_record_order((*values, *defaults.values()))
        return record._make(everything[: len(record._fields)]), *everything[len(record._fields) :]

    def run_or_refuse(*values: Any) -> Any:
        tensors = [value for value in values if isinstance(value, Tensor)]
        if needs_gradient(*tensors) or has_tangent(*tensors):
            raise RuntimeError(
                f"causal_conv: {op} has no derivative. For derivatives of higher order, call the "
                "package's functions in eager mode, or use torch.func."
            )
        return run(*values)

    eager, traced = (op, torch.library.fallthrough_kernel) if constant else (run, run_or_refuse)
    if gradient is not None:
        assert reference is not None, f"{name} has a gradient, so it needs a reference"
        eager = _with_autograd(op, run, by_name, gradient, reference, unsaved)

        def traced(*values: Any) -> Any:
            # The ONNX exporter may be given a program that was exported with our ops in it.
            return reference(*by_name(values)) if is_exporting_onnx() else eager(*values)

    # Traced and exported graphs hold the bare op, and reach autograd through the dispatcher.
    # `register_autograd` would drop their tangents. Eager calls save that trip.
    library.impl(op, traced, "Autograd")
    torch.library.register_fake(op, lambda *values: fake(*by_name(values)))  # type: ignore[call-arg]

    # Torch would run the op on a copy of a negative view, and aborts where it has to copy back.
    def resolve_negation(*values: Any) -> Any:
        for argument, value in zip(arguments_of(op), values, strict=True):
            if argument.is_write and value is not None and value.is_neg():
                raise refuse(argument.name, "not be a negative view, since it is written", "one")
        return op(*[v.resolve_neg() if isinstance(v, Tensor) else v for v in values])

    library.impl(op, resolve_negation, "Negative")
    library.impl(op, torch.library.fallthrough_kernel, "Conjugate")  # the op refuses complex dtypes

    def call(a: Record, /, *rest: Rest.args, **_: Rest.kwargs) -> Any:
        values = (*a, *rest)
        if not is_compiling():
            try:
                return eager(*in_schema_order(values))
            except RuntimeError as error:
                raise_if_allocation(error)
                if diagnose is not None:
                    diagnose(a)
                raise
        if reference is not None and is_transformed():
            return reference(a, *rest)
        return op(*[values[position] for position in positions])

    return call


def _with_autograd(
    op: Any,
    run: Callable[..., Any],
    by_name: Callable[[Collection[Any]], tuple[Any, ...]],
    gradient: Callable[[Record, Incoming, Collection[str]], Gradients],
    reference: Callable[..., Any],
    unsaved: Collection[str],
) -> Callable[..., Any]:
    """The op, by the cheapest route that is right for its caller."""
    names = [argument.name for argument in arguments_of(op)]
    tensors = [i for i, argument in enumerate(arguments_of(op)) if "Tensor" in str(argument.type)]
    saved = [i for i in tensors if names[i] not in unsaved]

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *values: Any) -> Any:
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(*[values[i] for i in saved])
            ctx.options = [None if i in tensors else value for i, value in enumerate(values)]
            return run(*values)

        @staticmethod
        def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
            values = list(ctx.options)
            for i, tensor in zip(saved, ctx.saved_tensors, strict=True):
                values[i] = tensor
            a, *rest = by_name(values)
            wanted = list(compress(names, ctx.needs_input_grad))
            found = find_gradients(gradient, lambda a: reference(a, *rest), a, incoming, wanted)
            return tuple([found.get(name) if name in wanted else None for name in names])

    named: Any = type(op.__name__.partition(".")[0], (Function,), {})  # as profiles will show it

    def route(*values: Any) -> Any:
        if is_transformed():
            return reference(*by_name(values))
        is_tracked = torch.is_grad_enabled() and any_requires_grad(*values)
        return named.apply(*values) if is_tracked else run(*values)

    return route
