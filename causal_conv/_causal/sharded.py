"""The causal functions on DTensors. Sequences and channels are independent, so each rank runs the
ordinary call on its own shards, and nothing is sent."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._runtime.autograd import Record, forget_history, needs_gradient
from .._runtime.checks import refuse
from .._runtime.history import deliver
from .._runtime.no_gradient import without_gradient
from .arguments import ForwardArguments, UpdateArguments, check_forward, check_update, is_tracked
from .ops import empty_output, empty_states

# Where each tensor argument has the axes that can be split. A new argument must be listed here.
Axes = dict[str, int]
TOKENS: Axes = {"batch": 0, "channels": 1}
AXES: dict[str, Axes] = {
    **dict.fromkeys(("x", "residual", "out"), TOKENS),
    **dict.fromkeys(("initial_states", "final_states_out", "conv_state"), TOKENS),
    **{name: {"channels": 0} for name in ("weight", "bias")},
    **{name: {"batch": 0} for name in ("seq_idx", "cache_seqlens", "has_initial_state")},
    **{name: {"batch": 0} for name in ("conv_state_indices", "write_indices", "rollback")},
    "cu_seqlens": {},
}
_NO_GRADIENT = (
    "an update of DTensors has no gradient. To train through a state, call causal_conv1d_fn with "
    "initial_states and return_final_states."
)


class Split:
    """The axis of a call, or None, that each dimension of a mesh splits.

    It follows the placements of `lead`, or those of `weight` where `lead` is replicated.
    """

    def __init__(self, lead: Any, weight: Any, *, batch: bool, channels: bool) -> None:
        self.mesh = lead.device_mesh
        self._expect_on_mesh("weight", weight)
        self.axes: list[str | None] = []
        for own, filters in zip(lead.placements, weight.placements, strict=True):
            if batch and own == Shard(0):
                self.axes.append("batch")
            elif channels and (own == Shard(1) or (own == Replicate() and filters == Shard(0))):
                self.axes.append("channels")
            else:
                self.axes.append(None)

    def placements(self, axes: Axes) -> tuple[Placement, ...]:
        return tuple(Shard(axes[axis]) if axis in axes else Replicate() for axis in self.axes)

    def local(self, name: str, tensor: Any) -> Any:
        """This rank's part of an optional argument, redistributed first if it lies otherwise."""
        if tensor is None:
            return None
        self._expect_on_mesh(name, tensor)
        placements = self.placements(AXES[name])
        if tuple(tensor.placements) != placements:
            tensor = tensor.redistribute(placements=placements)
        # Ranks that share a tensor but split the work each hold a term of its gradient.
        of_gradient = [
            placement if axis is None or axis in AXES[name] else Partial()
            for axis, placement in zip(self.axes, placements, strict=True)
        ]
        return tensor.to_local(grad_placements=of_gradient)

    def shards(self, a: Record) -> Record:
        """This rank's part of every tensor in a record of arguments."""
        named = zip(a._fields, a, strict=True)
        return type(a)(*[self.local(n, v) if isinstance(v, Tensor) else v for n, v in named])

    def join(self, local: Tensor, like: Tensor) -> Tensor:
        """The result whose part is `local`. Shards may be uneven, so `like` gives its shape."""
        placements = self.placements(TOKENS)
        return DTensor.from_local(
            local, self.mesh, placements, shape=like.shape, stride=like.stride()
        )

    def _expect_on_mesh(self, name: str, tensor: Any) -> None:
        if not isinstance(tensor, DTensor):
            raise refuse(name, "be a DTensor, as the input is", type(tensor).__name__)
        if tensor.device_mesh != self.mesh:
            raise refuse(name, f"be on the mesh of the input, {self.mesh}", tensor.device_mesh)


def outline(x: Tensor) -> Tensor:
    """A meta tensor with the global shape and strides of a DTensor."""
    return torch.empty_strided(x.shape, x.stride(), device="meta")


def _join_output(
    split: Split, local: Any, a: ForwardArguments | UpdateArguments, parts: Sequence[Tensor]
) -> Any:
    if parts:
        return tuple(split.join(*pair) for pair in zip(local, parts, strict=True))
    return split.join(local, empty_output(outline(a.x), a.gated))


def convolve(
    on_shards: Callable[..., Any],
    a: ForwardArguments,
    return_final_states: bool,
    final_states_out: Any,
    out: Any,
    parts: Sequence[Tensor] = (),
) -> Any:
    """`parts` are the outlines of the results, where `on_shards` cuts its channels into several."""
    sizes = check_forward(a, out, final_states_out)
    is_tracked(a, out, final_states_out)  # for its check

    # A shard of the channels of `bcx` does not hold the B, C and x that belong together.
    split = Split(a.x, a.weight, batch=a.cu_seqlens is None, channels=not a.gated and not parts)
    split.local("out", out)  # for its checks
    shards, scratch = split.shards(a), split.local("final_states_out", final_states_out)
    if scratch is not None:
        scratch = torch.empty_like(scratch)
        # Autograd does not see a write to a DTensor change a shard that it has saved.
        if shards.initial_states is not None:
            shards = shards._replace(initial_states=shards.initial_states.clone())
    wants_states = return_final_states or scratch is not None
    results = on_shards(shards, wants_states, scratch, None)

    y = _join_output(split, results[0] if wants_states else results, a, parts)
    y = y if out is None else out.copy_(y)
    if final_states_out is not None:
        states = final_states_out.copy_(split.join(results[1], outline(final_states_out)))
    elif return_final_states:
        states = split.join(results[1], empty_states(outline(a.x), *sizes, None))
    if not torch.is_grad_enabled():
        forget_history(out, final_states_out)
    return (y, states) if return_final_states else y


def update(
    on_shards: Callable[..., Any],
    a: UpdateArguments,
    out: Tensor | None,
    parts: Sequence[Tensor] = (),
) -> Any:
    check_update(a, out)
    if not isinstance(pool := a.conv_state, DTensor):
        raise refuse("conv_state", "be a DTensor, as the input is", type(pool).__name__)

    # The state is written where it lies, so it leads. Slots are no batch where they are indexed.
    is_indexed = not (a.conv_state_indices is a.write_indices is a.cu_seqlens is None)
    is_batch = not is_indexed and pool.shape[0] == a.x.shape[0]
    shards_channels = Shard(1) in pool.placements and not a.gated and not parts
    split = Split(pool, a.weight, batch=is_batch, channels=shards_channels)
    if tuple(pool.placements) != split.placements(TOKENS):
        expected = f"have placements {split.placements(TOKENS)} in this call"
        raise refuse("conv_state", expected, pool.placements)

    with torch.no_grad():
        split.local("out", out)  # for its checks
        shards = split.shards(a)
    if tracked := [value.to_local() for value in a if needs_gradient(value)]:  # type: ignore[arg-type, union-attr]
        local = without_gradient(lambda: on_shards(shards, None), tracked, _NO_GRADIENT)
    else:
        local = on_shards(shards, None)
    forget_history(pool)
    return deliver(_join_output(split, local, a, parts), out)
