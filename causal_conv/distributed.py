"""A causal convolution of sequences that are split over the ranks of a process group."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ._causal.arguments import ForwardArguments, check_forward
from ._causal.functions import causal_conv1d_fn
from ._runtime.checks import activation_code

__all__ = ["context_parallel_conv1d"]


def context_parallel_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: "dist.ProcessGroup | None" = None,
    seq_idx: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
) -> Tensor:
    """This rank's stretch of `causal_conv1d_fn` over the whole sequence.

    Every rank of `group` must make the call, and its backward pass, with arguments that differ
    only in their stretch of the sequence. Each gets its own term of the gradients of `weight` and
    `bias`: sum them over the group.

    Args:
        x: (batch, dim, seqlen), in rank order. Lengths may differ, and may be as short as 0.
        group: the ranks that share the sequences; None is the default group.
        seq_idx: (batch, seqlen) ids of the same stretch, numbered alike on all ranks.
    """
    activation_code(activation)
    a = ForwardArguments(x, weight, bias, seq_idx=seq_idx, dilation=dilation)
    _, _, history = check_forward(a)
    if dist.get_rank(group) < 0:
        raise RuntimeError("causal_conv: group must include this rank, got one that does not")

    def convolve(x: Tensor, **keywords: Any) -> Tensor:
        y: Tensor = causal_conv1d_fn(
            x, weight, bias, activation=activation, dilation=dilation, **keywords
        )
        return y

    if history == 0 or dist.get_world_size(group) == 1:
        return convolve(x, seq_idx=seq_idx)
    edge = min(history, x.shape[2])
    x, head, tail = _WithEdges.apply(x, edge)
    tail_ids = None if seq_idx is None else seq_idx[:, x.shape[2] - edge :]
    halo, halo_ids = _exchange(tail, tail_ids, history, group)
    if seq_idx is None:
        return convolve(x, initial_states=halo)

    # A state has one id and a halo may have several, so the outputs that see it are done apart.
    y = convolve(x, seq_idx=seq_idx)
    ids = torch.cat([halo_ids, seq_idx[:, :edge]], dim=1)
    y[:, :, :edge] = convolve(torch.cat([halo, head], dim=2), seq_idx=ids)[:, :, history:]
    return y


def _exchange(tail: Tensor, ids: Tensor | None, history: int, group: Any) -> tuple[Tensor, Tensor]:
    """The `history` inputs before this rank's, and their ids. Before the first rank's lie zeros.

    They may come from several ranks, whose lengths the host does not know and never waits for.
    """
    missing = (history - tail.shape[2], 0)
    is_input = tail.new_ones((1, tail.shape[2]), dtype=torch.int64)
    marks = is_input if ids is None else torch.cat([is_input, ids])
    tails, marks = _gather(F.pad(tail, missing), group), _gather(F.pad(marks, missing), group)

    column = torch.arange(marks.shape[1], device=tail.device)
    comes_before = marks[0] * (column < dist.get_rank(group) * history)
    newest = comes_before.argsort(stable=True)[-history:]
    # The first rank selects nothing, but the exchange is in its graph: it joins the backward one.
    found = comes_before[newest].bool()
    return torch.where(found, tails[:, :, newest], 0), torch.where(found, marks[1:, newest], -1)


def _gather(columns: Tensor, group: Any) -> Tensor:
    """Every rank's tensor, joined along the last axis."""
    copies = columns.expand(dist.get_world_size(group), *columns.shape)
    gathered: Tensor = _AllToAll.apply(copies, group)
    return gathered.movedim(0, -2).flatten(-2)


class _AllToAll(torch.autograd.Function):
    """Sends row `r` to rank `r`. That is its own transpose, so gradients of any order follow, and
    they are summed here in a fixed order rather than in the network."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: Any) -> Tensor:
        ctx.group = group
        rows = rows.contiguous()
        received = torch.empty_like(rows)
        dist.all_to_all_single(received, rows, group=group)
        return received.clone()  # compiled, torch 2.11 drops the gradient of a written buffer

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, ctx.group), None


class _WithEdges(torch.autograd.Function):
    """`x`, and its first and last columns. Plain slices would each get a gradient of x's size."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, columns: int) -> tuple[Tensor, Tensor, Tensor]:
        return x.view_as(x), x[:, :, :columns].clone(), x[:, :, x.shape[2] - columns :].clone()

    @staticmethod
    def backward(ctx: Any, dx: Tensor, dhead: Tensor, dtail: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():  # otherwise the convolution has just made it, for us alone
            dx = dx.clone()
        dx[:, :, : dhead.shape[2]] += dhead
        dx[:, :, dx.shape[2] - dtail.shape[2] :] += dtail
        return dx, None
