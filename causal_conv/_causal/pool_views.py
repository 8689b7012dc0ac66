"""Lets compiled code update a view of a pool, such as `pool[layer]`, in place.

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
)


def hide_views_of_the_pool(name: str) -> None:
    """For an op whose second argument is the pool that it writes. Defines `name`_view."""
    update = getattr(torch.ops.causal_conv, name).default
    view = "SymInt[] size, SymInt[] stride, SymInt offset"
    library.define(f"{name}_view({parameters_of(update)}, {view}) -> {results_of(update)}")
    update_view = getattr(torch.ops.causal_conv, f"{name}_view").default

    def take_view(x: Tensor, pool: Tensor, *arguments: Any) -> Any:
        *options, size, stride, offset = arguments
        return update(x, pool.as_strided(size, stride, pool.storage_offset() + offset), *options)

    def hide_view(x: Tensor, conv_state: Tensor, *options: Any) -> tuple[Any, tuple[Any, ...]]:
        pool = traced_base(conv_state)
        if pool is None or pool.dtype != conv_state.dtype:
            return update, (x, conv_state, *options)
        offset = conv_state.storage_offset() - pool.storage_offset()
        return update_view, (x, pool, *options, conv_state.shape, conv_state.stride(), offset)

    library.impl(update_view, take_view, "CompositeExplicitAutograd")
    library.impl(update_view, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(update_view, take_view)
    rewrite_when_functionalized(update, hide_view)
