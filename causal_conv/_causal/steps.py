"""The route of every update: an op that serves a model, and writes its buffers in place.

An ordinary call goes straight to the op, since decoding is bound by host time. Any other call, and
one that needs a gradient, takes `_route`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.fx.node import has_side_effect

from .._runtime.allocation import raise_if_allocation
from .._runtime.autograd import (
    Record,
    expect_no_tangent,
    forget_history,
    needs_gradient,
    update_needs_reference,
)
from .._runtime.checks import expect, refuse
from .._runtime.extension import HAS_GPU_KERNELS, has_kernels
from .._runtime.history import can_follow, deliver, expect_destination
from .._runtime.no_gradient import without_gradient
from .._runtime.register import library, register
from .._runtime.tools import (
    PLAIN_TYPES,
    is_sharded,
    is_symbolic,
    is_traced,
    needs_torch_ops,
    record_call,
)
from .._runtime.torch_private import (
    CAN_REWRITE,
    any_requires_grad,
    arguments_of,
    in_functorch_transform,
    is_jit_tracing,
    is_transformed,
    mark_written,
    parameters_of,
    results_of,
    without_wrapper,
    written_positions,
)
from .pool_views import hide_views_of_the_pool

_NO_DERIVATIVE = (
    "an engine's function has no gradient. To train, call causal_conv1d_fn or causal_conv1d_update."
)
_NO_HISTORY = (
    "this update has no gradient, since it wrote an inference tensor or a leaf that requires a "
    "gradient, which autograd cannot follow. Pass it a clone of that tensor."
)


class Step(Protocol):
    def __call__(self, fields: Sequence[Any], out: Tensor | None = None) -> Any:
        """Takes the op's record, or its fields as a plain tuple, which is quicker to make."""


@dataclass(frozen=True)
class _Op:
    record: Any
    written: list[int]
    kernel: Callable[[Any], Any]
    traced: Callable[..., Any]
    fake: Callable[[Any], Any]
    reference: Callable[[Any], Any] | None
    differentiable: Callable[[Any], Any] | None
    sharded: Callable[[Any, Tensor | None], Any] | None
    diagnose: Callable[[Any], None] | None


_OPS: dict[str, _Op] = {}  # by name, which is what an fx graph can store


def register_step(
    name: str,
    record: type[Record],
    *,
    fake: Callable[[Record], Any],
    reference: Callable[[Record], Any] | None = None,
    differentiable: Callable[[Record], Any] | None = None,
    sharded: Callable[[Record, Tensor | None], Any] | None = None,
    diagnose: Callable[[Record], None] | None = None,
    takes_out: bool = False,
) -> Step:
    """Returns the function to call the op `name` by.

    Args:
        record: a NamedTuple with the op's arguments, in the order of its schema. It begins with
            `x`, the pool of states, `weight` and `bias`.
        fake: allocates the results, for tracing.
        reference: the op in plain PyTorch. Without it, a device that has no kernels is an error.
        differentiable: the op in steps that autograd can follow. Without it, backward raises.
        sharded: the op on DTensors, with `out`.
        diagnose: as for `register`.
        takes_out: there is also an op `{name}_into`, which takes `out` last.
    """
    op = getattr(torch.ops.causal_conv, name).default
    kernel = register(name, record, fake=fake, constant=True, diagnose=diagnose)
    hide_views_of_the_pool(name)
    if takes_out:
        register(f"{name}_into", record, fake=lambda a, out: None, constant=True)

    # An exported program learns only when it runs whether a gradient is needed, so it holds an op
    # that asks. The compiler looks into that op, and so its code calls the bare one.
    library.define(f"routed_{name}({parameters_of(op)}) -> {results_of(op)}")
    traced = getattr(torch.ops.causal_conv, f"routed_{name}").default
    library.impl(traced, lambda *a: _run(_OPS[name], record(*a)), "CompositeImplicitAutograd")  # type: ignore[call-overload]

    written = written_positions(op)
    _OPS[name] = _Op(
        record, written, kernel, traced, fake, reference, differentiable, sharded, diagnose
    )
    return _direct(name, name, without_wrapper(f"{name}_into") if takes_out else None)


def register_shortcut(name: str, *, to: str) -> Step:
    """For an op with only some of the arguments of the op `to`. Each one less saves host time."""
    register(name, _OPS[to].record, fake=_OPS[to].fake, constant=True)
    return _direct(name, to, None)


def _direct(name: str, full_name: str, into: Callable[..., None] | None) -> Step:
    op, record = getattr(torch.ops.causal_conv, name).default, _OPS[full_name].record
    names = [argument.name for argument in arguments_of(op)]
    allocating, written = without_wrapper(name), written_positions(op)
    writes_only_the_pool = written == [1]

    def as_record(fields: Sequence[Any]) -> Any:
        return record(**dict(zip(names, fields, strict=True)))

    # Each test here costs about a hundredth of a decode step's host time.
    def step(fields: Sequence[Any], out: Tensor | None = None) -> Any:
        x, pool = fields[0], fields[1]
        if (
            type(x) is not Tensor
            or is_dynamo_compiling()
            or is_jit_tracing()
            or is_transformed()
            or not ((HAS_GPU_KERNELS and x.is_cuda) or x.is_cpu)
            or (type(fields[2]) not in PLAIN_TYPES and _is_foreign(x, fields[2]))
            or (is_grad_enabled() and any_requires_grad(*fields, out))
        ):
            return _route(full_name, as_record(fields), out)
        try:
            if out is None:
                y = allocating(*fields)
                if writes_only_the_pool and not pool.requires_grad:
                    mark_written((pool,))
                    return y
            else:
                into(*fields, out)  # type: ignore[misc]
                y = out
                if writes_only_the_pool and not (pool.requires_grad or out.requires_grad):
                    mark_written((pool, out))
                    return y
        except RuntimeError as error:
            raise_if_allocation(error)
            if (diagnose := _OPS[full_name].diagnose) is not None:
                diagnose(as_record(fields))
            raise
        buffers = [] if out is None else [out]
        for position in written:
            if fields[position] is not None:
                buffers.append(fields[position])
        mark_written(buffers)
        for buffer in buffers:
            if buffer.requires_grad:
                forget_history(buffer)
        return y

    return step


def _is_foreign(x: Tensor, weight: Tensor) -> bool:
    return is_symbolic(x, weight) or needs_torch_ops(weight)


@has_side_effect
def _route(name: str, a: Any, out: Tensor | None) -> Any:
    if is_symbolic(a.x, a.weight):
        return record_call(_route, name, a, out)
    op = _OPS[name]
    expect_destination("out", out)
    if op.sharded is not None and is_sharded(a.x):
        return op.sharded(a, out)
    expect_no_tangent(*_tensors(a))
    is_served = has_kernels(a.x)
    if out is not None:
        expect("out", out, a.x, tuple(op.fake(a).shape), (a.x.dtype,))
    if op.reference is not None and update_needs_reference(a.x, a.weight, a.bias):
        y = _run(op, a, op.reference)
    elif not is_served or in_functorch_transform():
        expected = "be on a device that this build has kernels for, and outside torch.func"
        raise refuse("x", expected, f"a tensor on {a.x.device}")
    elif is_compiling() and not CAN_REWRITE:
        raise RuntimeError(f"causal_conv: {name} cannot be compiled on this release of torch")
    elif is_compiling() and all(can_follow(a[position]) for position in op.written):
        y = op.traced(*a)  # inside it, the compiler shows no tensor as a leaf
    else:
        y = _run(op, a)
    return deliver(y, out)


def _run(op: _Op, a: Any, reference: Callable[[Any], Any] | None = None) -> Any:
    """The results, with their gradient if one is needed, or else with an error in backward."""
    buffers = [a[position] for position in op.written if a[position] is not None]

    def constant() -> Any:
        y = (reference or op.kernel)(a)
        if not is_traced(a.x):
            mark_written(buffers)
        forget_history(*buffers)
        return y

    if not needs_gradient(*_tensors(a)):
        return constant()
    if op.differentiable is None:
        return without_gradient(constant, _tensors(a), _NO_DERIVATIVE)
    if not all(map(can_follow, buffers)):
        return without_gradient(constant, _tensors(a), _NO_HISTORY)
    return (reference or op.differentiable)(a)


def _tensors(a: Sequence[Any]) -> list[Tensor]:
    return [value for value in a if isinstance(value, Tensor)]
