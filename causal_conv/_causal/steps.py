"""The route to an op that serves a model: it writes buffers in place, and has no gradient."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from .._runtime.allocation import raise_if_allocation
from .._runtime.autograd import (
    Record,
    expect_no_tangent,
    forget_history,
    needs_gradient,
    update_needs_reference,
)
from .._runtime.checks import expect, refuse
from .._runtime.extension import has_kernels
from .._runtime.register import register
from .._runtime.torch_private import (
    CAN_REWRITE,
    in_functorch_transform,
    is_jit_tracing,
    is_transformed,
    mark_written,
    without_wrapper,
    written_positions,
)
from .pool_views import hide_views_of_the_pool

Taken = TypeVar("Taken", contravariant=True)


class Step(Protocol[Taken]):
    def __call__(self, a: Taken, out: Tensor | None = None) -> Tensor: ...


def register_step(
    name: str,
    record: type[Record],
    *,
    fake: Callable[[Record], Tensor],
    reference: Callable[[Record], Tensor] | None = None,
    takes_out: bool = False,
) -> Step[Record]:
    """Returns the function to call the op `name` by.

    Args:
        record: a NamedTuple with the op's arguments, in the order of its schema. `x` is the first.
        fake: allocates the result, for tracing.
        reference: the op in plain PyTorch. Without it, a device that has no kernels is an error.
        takes_out: there is also an op `{name}_into`, which takes `out` last.
    """
    traced = register(name, record, fake=fake, constant=True)
    hide_views_of_the_pool(name)
    written = written_positions(getattr(torch.ops.causal_conv, name).default)
    # Decoding is bound by host time, so an ordinary call goes straight to the dispatcher.
    allocating = without_wrapper(name)
    if takes_out:
        register(f"{name}_into", record, fake=lambda a, out: None, constant=True)
        into = without_wrapper(f"{name}_into")

    def otherwise(a: Any, out: Tensor | None) -> Tensor:
        expect_no_tangent(*[value for value in a if isinstance(value, Tensor)])
        if out is not None:
            expect("out", out, a.x, tuple(fake(a).shape), (a.x.dtype,))
        if reference is not None and update_needs_reference(a.x, a.weight, a.bias):
            y = reference(a)
        elif not CAN_REWRITE and is_compiling():
            raise RuntimeError(f"causal_conv: {name} cannot be compiled on this release of torch")
        elif has_kernels(a.x) and not in_functorch_transform():
            y = traced(a)
        else:
            expected = "be on a device that this build has kernels for, and outside torch.func"
            raise refuse("x", expected, f"a tensor on {a.x.device}")
        return y if out is None else out.copy_(y)

    def step(a: Record, out: Tensor | None = None) -> Tensor:
        if out is not None and needs_gradient(out):
            raise refuse("out", "not require a gradient", "a tensor that does")
        x, is_eager = a[0], True
        is_traced = type(x) is not Tensor or is_dynamo_compiling() or is_jit_tracing()
        if is_traced or is_transformed() or not has_kernels(x):
            y, is_eager = otherwise(a, out), not is_compiling()
        else:
            try:
                if out is None:
                    y = allocating(*a)
                else:
                    into(*a, out)
                    y = out
            except RuntimeError as error:
                raise_if_allocation(error)
                raise
        buffers = [] if out is None else [out]
        for position in written:
            if a[position] is not None:
                buffers.append(a[position])
        if is_eager:
            mark_written(buffers)
        forget_history(*buffers)
        return y

    return step
