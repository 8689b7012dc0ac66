"""The autograd history of the buffers that step after step writes in place, such as a state.

To autograd each write depends on the one before, so a loop that decodes without `no_grad` would
keep the activations of every step. But old tokens leave a state. So now and then its history is
built anew from the latest writes alone, and a gradient that does reach further back raises.

Autograd also has one history for all the views of a pool, which would tie each layer's state to
the others' past. So each view is written through an alias with a history of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .autograd import forget_history, needs_gradient
from .checks import refuse
from .register import library
from .tools import is_eager, is_traced, needs_torch_ops
from .torch_private import base_of, is_transformed

Write = Callable[[Tensor, Tensor], object]  # takes the buffer and the source

_LEAST_STEPS = 8  # how long a slot may lie idle, and still pass its gradient on
_MOST_VIEWS = 256  # each write to a pool takes time for each of them
_KEY = "causal_conv.pool"  # in the metadata of a pool's node, so anyone else's write drops it


class _Place(NamedTuple):
    """Where a view lies in its pool."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    start: int
    end: int

    @staticmethod
    def of(view: Tensor, pool: Tensor) -> "_Place":
        start = int(view.storage_offset() - pool.storage_offset())
        reach = sum((n - 1) * step for n, step in zip(view.shape, view.stride(), strict=True))
        return _Place(view.shape, view.stride(), start, start + reach + 1)

    def within(self, pool: Tensor) -> Tensor:
        return pool.as_strided(self.size, self.stride, pool.storage_offset() + self.start)


@dataclass
class _View:
    alias: Tensor
    log: list[tuple[Write, Tensor]] = field(default_factory=list)

    def keep_only(self, writes: int) -> None:
        self.log = self.log[-writes:]
        # Autograd runs a node only if it leads to a tensor whose gradient was asked for.
        anchors = torch.empty(0, requires_grad=True), self.log[0][1]
        scratch = _Forgotten.apply(self.alias.detach(), *anchors)
        for write, source in self.log:
            write(scratch, source)
        self.alias = _Join.apply(self.alias.detach(), scratch, [])


@dataclass
class _Pool:
    """It must not hold the pool itself, whose node holds it."""

    rest: Tensor  # an alias with the history of what no view has overwritten
    views: dict[_Place, _View] = field(default_factory=dict)

    def has_room_for(self, new: _Place) -> bool:
        is_apart = all(new.end <= old.start or old.end <= new.start for old in self.views)
        return is_apart and len(self.views) < _MOST_VIEWS


def can_follow(buffer: Tensor | None) -> bool:
    """Whether autograd can record a write to `buffer`."""
    if not isinstance(buffer, Tensor):
        return True
    if buffer.requires_grad and base_of(buffer).is_leaf:
        return False
    return is_compiling() or not buffer.is_inference()


def expect_destination(name: str, buffer: Tensor | None) -> None:
    if buffer is not None and needs_gradient(buffer) and base_of(buffer).is_leaf:
        raise refuse(name, "not be a leaf that requires a gradient", "one")


def for_reading(buffer: Tensor) -> Tensor:
    """The memory of `buffer`, with no more history than that of its own values."""
    base = base_of(buffer)
    if not needs_gradient(buffer) or not _is_ordinary(buffer):
        return buffer
    pool, place = _pool_of(base), _Place.of(buffer, base)
    # Autograd refuses a view from `unbind` or `no_grad` after a write, but not a new one.
    return pool.views[place].alias if pool and place in pool.views else place.within(base)


def saved_as_it_is(copy: Tensor) -> Tensor:
    """Makes Inductor save this copy for backward.

    It would otherwise copy again there, from a buffer that has been overwritten by then.
    """
    is_at_risk = torch.is_grad_enabled() and is_traced(copy) and not is_transformed()
    return _opaque_copy(copy) if is_at_risk and not needs_torch_ops(copy) else copy


library.define("opaque_copy(Tensor x) -> Tensor")
_opaque_copy: Callable[[Tensor], Tensor] = torch.ops.causal_conv.opaque_copy.default
library.impl("opaque_copy", torch.clone, "CompositeExplicitAutograd")
torch.library.register_fake("causal_conv::opaque_copy", torch.empty_like)
torch.library.register_autograd("causal_conv::opaque_copy", lambda _, gradient: gradient)


def overwrite(buffer: Tensor, source: Tensor, write: Write, steps: int = 1) -> None:
    """Calls `write(buffer, source)`, which keeps a value through up to `steps` such calls.

    It may be called again on a scratch buffer, so nothing else may change what it reads.
    """
    if not needs_gradient(buffer, source):
        write(buffer, source)
        forget_history(buffer)
        return
    if not _is_ordinary(buffer) or not can_follow(buffer):
        write(buffer, source)
        return

    base = base_of(buffer)
    pool, place = _pool_of(base), _Place.of(buffer, base)
    if pool is None or not (place in pool.views or pool.has_room_for(place)):
        pool = _Pool(_Join.apply(base.detach(), base, []))
    if place not in pool.views:
        own = place.within(pool.rest)
        pool.views[place] = _View(_Join.apply(own.detach(), own, []))
    view, kept = pool.views[place], max(steps, _LEAST_STEPS)
    write(view.alias, source)
    view.log.append((write, source))
    is_captured = base.is_cuda and torch.cuda.is_current_stream_capturing()
    if len(view.log) >= 2 * kept and not is_captured:  # a graph would replay the old writes
        view.keep_only(kept)
    aliases = [view.alias for view in pool.views.values()]
    _Join.apply(base.detach_(), pool.rest, list(pool.views), *aliases)
    if base.grad_fn is not None:
        base.grad_fn.metadata[_KEY] = pool  # type: ignore[index]


def deliver(y: Tensor, out: Tensor | None) -> Tensor:
    """`y`, or `out` with its values and its history."""
    if out is None:
        return y
    overwrite(out, y, Tensor.copy_)
    return out


def _is_ordinary(buffer: Tensor) -> bool:
    return is_eager(buffer) and base_of(buffer).dtype == buffer.dtype and buffer.numel() > 0


def _pool_of(base: Tensor) -> _Pool | None:
    return None if base.grad_fn is None else base.grad_fn.metadata.get(_KEY)  # type: ignore[attr-defined, no-any-return]


class _Join(torch.autograd.Function):
    """Gives `buffer` the history of `views` at their `places`, and that of `rest` elsewhere."""

    @staticmethod
    def forward(
        ctx: Any, buffer: Tensor, rest: Tensor, places: list[_Place], *views: Tensor
    ) -> Tensor:
        ctx.mark_dirty(buffer)
        ctx.strides, ctx.places = buffer.stride(), places
        return buffer

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.places:
            gradient = gradient.new_empty_strided(gradient.shape, ctx.strides).copy_(gradient)
        views = [place.within(gradient).clone() for place in ctx.places]
        for place in ctx.places:
            place.within(gradient).zero_()
        return None, gradient, None, *views


class _Forgotten(torch.autograd.Function):
    """Stands for what a buffer held before its latest writes."""

    @staticmethod
    def forward(ctx: Any, like: Tensor, *anchors: Tensor) -> Tensor:
        return torch.zeros_like(like)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        if gradient.any():
            raise RuntimeError(
                "causal_conv: this gradient reaches values that lay in a state or buffer through "
                "many later updates, which have dropped their history. To train through such a "
                "state, call causal_conv1d_fn with initial_states and return_final_states."
            )
        return None, None, None
