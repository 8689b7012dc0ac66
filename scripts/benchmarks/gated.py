"""LFM's gated block, from its (batch, seqlen, 3 * dim) projection."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import causal_conv

from . import peers
from .harness import OURS, Floor, Row, Suite, Workload, backward, forward

BATCH, SEQLEN, DIM, DTYPE = 4, 4096, 2048, torch.bfloat16
randn = partial(torch.randn, dtype=DTYPE, device="cuda")


def gating(convolve: Callable[..., Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    def block(bcx: Tensor, weight: Tensor) -> Tensor:
        in_gate, out_gate, x = bcx.chunk(3, dim=1)
        return (out_gate * convolve(in_gate * x, weight, None, activation=None)).mT.contiguous().mT

    return block


def workload(width: int, with_backward: bool) -> Workload:
    def make_inputs() -> tuple[Tensor, ...]:
        incoming = [randn(BATCH, SEQLEN, DIM).mT] if with_backward else []
        return randn(BATCH, SEQLEN, 3 * DIM).mT, randn(DIM, width), *incoming

    functions: dict[str, Callable[..., Tensor]] = {OURS: causal_conv.gated_conv1d_fn}
    if (original := peers.causal_conv1d()) and width <= 4:
        functions[peers.ORIGINAL] = gating(original.causal_conv1d_fn)
    functions["F.conv1d"] = gating(peers.torch_conv1d)
    functions["compiled"] = peers.compiled(gating(peers.shifted_sum))
    direction = partial(backward, with_forward=True) if with_backward else forward
    return Workload(
        make_inputs,
        {name: direction(function) for name, function in functions.items()},
        direction(causal_conv.reference.gated_conv1d_fn),
        Floor(BATCH * SEQLEN * DIM, DTYPE, 11 if with_backward else 4),
    )


SUITE = Suite(
    [
        Row("forward", partial(workload, 3, False)),
        Row("forward and backward", partial(workload, 3, True)),
        Row("width 8 forward", partial(workload, 8, False)),
        Row("width 8 forward and backward", partial(workload, 8, True)),
    ]
)
