"""Lets compiled code write a view of a pool, such as `pool[layer]`, in place.

The compiler rebuilds a view that a custom op writes, and gets its offset wrong where that is
symbolic, or where the pool has an offset itself: another layer's state would be advanced.
So it is handed the whole pool, and the view is taken inside an op that it cannot look into.
"""

from typing import Any

import torch
from torch import Tensor

from .._runtime.register import library
from .._runtime.torch_private import (
    parameters_of,
    results_of,
    rewrite_when_functionalized,
    traced_base,
    written_positions,
)


def hide_views_of_the_pool(name: str) -> None:
    """Defines the op `{name}_view`, which the compiler then traces in place of the op `name`.

    It takes pools for the written arguments, and at its end each view's size, stride and offset.
    An empty size means that the argument is no view.
    """
    op = getattr(torch.ops.causal_conv, name).default
    written = written_positions(op)
    geometry = ", ".join(
        f"SymInt[] size{i or ''}, SymInt[] stride{i or ''}, SymInt offset{i or ''}"
        for i in range(len(written))
    )
    library.define(f"{name}_view({parameters_of(op)}, {geometry}) -> {results_of(op)}")
    view_op = getattr(torch.ops.causal_conv, f"{name}_view").default

    def take_views(*values: Any) -> Any:
        count = len(values) - 3 * len(written)
        arguments = list(values[:count])
        for i, position in enumerate(written):
            pool, (size, stride, offset) = values[position], values[count + 3 * i :][:3]
            if len(size) > 0:
                arguments[position] = pool.as_strided(size, stride, pool.storage_offset() + offset)
        return op(*arguments)

    def hide_views(*values: Any) -> tuple[Any, tuple[Any, ...]]:
        arguments, views = list(values), list[Any]()
        for position in written:
            view = values[position]
            if (pool := _pool_of(view)) is None:
                views += [], [], 0
            else:
                arguments[position] = pool
                views += view.shape, view.stride(), view.storage_offset() - pool.storage_offset()
        any_view = any(arguments[position] is not values[position] for position in written)
        return (view_op, (*arguments, *views)) if any_view else (op, values)

    library.impl(view_op, take_views, "CompositeExplicitAutograd")
    library.impl(view_op, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(view_op, take_views)
    rewrite_when_functionalized(op, hide_views)


def _pool_of(view: Tensor | None) -> Tensor | None:
    pool = None if view is None else traced_base(view)
    return pool if view is not None and pool is not None and pool.dtype == view.dtype else None
