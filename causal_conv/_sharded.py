"""The causal functions on DTensors. Sequences and channels are independent, so each rank runs the
ordinary call on its own shards, and nothing is sent."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ._arguments import check_forward, check_update, refuse
from ._autograd import needs_gradient
from ._causal_ops import empty_output, empty_states

# Where a kind of argument has the axes that can be split.
Axes = dict[str, int]
ACTIVATION: Axes = {"batch": 0, "channels": 1}
FILTER: Axes = {"channels": 0}
INDEX: Axes = {"batch": 0}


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

    def local(self, name: str, tensor: Any, axes: Axes) -> Any:
        """This rank's part of an optional argument, redistributed first if it lies otherwise."""
        if tensor is None:
            return None
        self._expect_on_mesh(name, tensor)
        placements = self.placements(axes)
        if tuple(tensor.placements) != placements:
            tensor = tensor.redistribute(placements=placements)
        # Ranks that share a tensor but split the work each hold a term of its gradient.
        of_gradient = [
            placement if axis is None or axis in axes else Partial()
            for axis, placement in zip(self.axes, placements, strict=True)
        ]
        return tensor.to_local(grad_placements=of_gradient)

    def join(self, local: Tensor, like: Tensor) -> Tensor:
        """The result whose part is `local`. Shards may be uneven, so `like` gives its shape."""
        placements = self.placements(ACTIVATION)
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


def convolve(
    on_shards: Callable[..., Any],
    tensors: tuple[Any, ...],
    options: tuple[Any, ...],
    return_final_states: bool,
    final_states_out: Any,
    out: Any,
) -> Any:
    x, weight, bias, initial_states, residual = tensors
    seq_idx, cu_seqlens, dilation, activation, gated = options
    sizes = check_forward((*tensors, *options), out, final_states_out)
    if out is not None and needs_gradient(*tensors, out, final_states_out):
        raise refuse("out", "be None where a gradient is needed", "a tensor")

    # A shard of the channels of `bcx` does not hold the B, C and x that belong together.
    split = Split(x, weight, batch=cu_seqlens is None, channels=not gated)
    split.local("out", out, ACTIVATION)  # for its checks
    past = split.local("initial_states", initial_states, ACTIVATION)
    scratch = split.local("final_states_out", final_states_out, ACTIVATION)
    if scratch is not None:
        # Autograd does not see a write to a DTensor change a shard that it has saved.
        past, scratch = None if past is None else past.clone(), torch.empty_like(scratch)
    shards = (
        split.local("x", x, ACTIVATION),
        split.local("weight", weight, FILTER),
        split.local("bias", bias, FILTER),
        past,
        split.local("residual", residual, ACTIVATION),
    )
    packing = (split.local("seq_idx", seq_idx, INDEX), split.local("cu_seqlens", cu_seqlens, {}))
    wants_states = return_final_states or scratch is not None
    results = on_shards(
        shards, (*packing, dilation, activation, gated), wants_states, scratch, None
    )

    y = split.join(results[0] if wants_states else results, empty_output(outline(x), gated))
    y = y if out is None else out.copy_(y)
    if final_states_out is not None:
        states = final_states_out.copy_(split.join(results[1], outline(final_states_out)))
    elif return_final_states:
        states = split.join(results[1], empty_states(outline(x), *sizes, None))
    return (y, states) if return_final_states else y


def update(
    on_shards: Callable[..., Tensor], leading: tuple[Any, ...], options: tuple[Any, ...], out: Any
) -> Tensor:
    x, conv_state, weight, bias, activation, counts, read, gated = leading
    cu_seqlens, has_initial, write, rollback, dilation, residual = options
    check_update((*leading, *options), out)
    if not isinstance(conv_state, DTensor):
        raise refuse("conv_state", "be a DTensor, as the input is", type(conv_state).__name__)

    # The state is written where it lies, so it leads. Slots are no batch where they are indexed.
    is_batch = read is write is cu_seqlens is None and conv_state.shape[0] == x.shape[0]
    shards_channels = Shard(1) in conv_state.placements and not gated
    split = Split(conv_state, weight, batch=is_batch, channels=shards_channels)
    if tuple(conv_state.placements) != split.placements(ACTIVATION):
        expected = f"have placements {split.placements(ACTIVATION)} in this call"
        raise refuse("conv_state", expected, conv_state.placements)

    with torch.no_grad():
        split.local("out", out, ACTIVATION)  # for its checks
        y = on_shards(
            (
                split.local("x", x, ACTIVATION),
                split.local("conv_state", conv_state, ACTIVATION),
                split.local("weight", weight, FILTER),
                split.local("bias", bias, FILTER),
                activation,
                split.local("cache_seqlens", counts, INDEX),
                split.local("conv_state_indices", read, INDEX),
                gated,
            ),
            (
                split.local("cu_seqlens", cu_seqlens, {}),
                split.local("has_initial_state", has_initial, INDEX),
                split.local("write_indices", write, INDEX),
                split.local("rollback", rollback, INDEX),
                dilation,
                split.local("residual", residual, ACTIVATION),
            ),
            None,
        )
        y = split.join(y, empty_output(outline(x), gated))
        return y if out is None else out.copy_(y)  # type: ignore[no-any-return]
