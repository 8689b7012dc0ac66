"""The update: plain decode steps, their host time, and a server's mixed call."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import causal_conv

from . import peers
from .harness import OURS, Contender, Floor, Row, Suite, Workload

DIM, WIDTH, DTYPE = 8192, 4, torch.bfloat16
BATCHES = (1, 64, 512)
randn = partial(torch.randn, dtype=DTYPE, device="cuda")


def stepping(update: Callable[..., Tensor], **options: Any) -> Contender:
    """Its results are the output and the state."""
    return lambda x, state, weight, bias: (
        lambda: (update(x, state, weight, bias, "silu", **options), state)
    )


@cache
def fla_update() -> Any:
    """fla tunes its tile once for all batches. At a small one, the launch hides which is best."""
    update, batch = peers.fla().causal_conv1d_update, max(BATCHES)
    update(randn(batch, DIM), randn(batch, DIM, WIDTH), None, randn(DIM, WIDTH), randn(DIM), "silu")
    return update


def decode(batch: int, transposed: bool, eager: bool = False) -> Workload:
    def make_inputs() -> tuple[Tensor, ...]:
        state = randn(batch, WIDTH - 1, DIM).mT if transposed else randn(batch, DIM, WIDTH)
        return randn(batch, DIM), state, randn(DIM, WIDTH), randn(DIM)

    contenders = {OURS: stepping(causal_conv.causal_conv1d_update)}
    if original := peers.causal_conv1d():
        contenders[peers.ORIGINAL] = stepping(original.causal_conv1d_update)
    if peers.has_fla() and not transposed:
        contenders["fla"] = lambda x, state, weight, bias: partial(
            fla_update(), x, state, None, weight, bias, "silu"
        )
    expected = stepping(causal_conv.reference.causal_conv1d_update)
    if eager:
        a, b = randn(batch, DIM), randn(batch, DIM)
        return Workload(make_inputs, contenders, expected, lambda: torch.add(a, b), eager=True)
    return Workload(make_inputs, contenders, expected, Floor(batch * DIM * WIDTH, DTYPE, 2))


def mixed_call() -> Workload:
    """4 prefills of 2048 tokens and 124 decodes, their slots drawn from a pool of 512."""
    boundaries = torch.tensor([0] + [2048] * 4 + [1] * 124).cumsum(0)
    tokens = int(boundaries[-1])
    options = {
        "cu_seqlens": boundaries.int().cuda(),
        "conv_state_indices": torch.randperm(512)[:128].int().cuda(),
        "has_initial_state": torch.arange(128).cuda() >= 2,
    }
    return Workload(
        lambda: (
            randn(1, tokens, DIM).mT,
            randn(512, WIDTH - 1, DIM).mT,
            randn(DIM, WIDTH),
            randn(DIM),
        ),
        {OURS: stepping(causal_conv.causal_conv1d_update, **options)},
        stepping(causal_conv.reference.causal_conv1d_update, **options),
        Floor(tokens * DIM, DTYPE, 2),
    )


SUITE = Suite(
    [
        *(
            Row(
                f"batch {batch}{', transposed state' * transposed}",
                partial(decode, batch, transposed),
            )
            for batch in BATCHES
            for transposed in (False, True)
        ),
        Row("eager host time, against torch.add", partial(decode, 1, False, eager=True)),
        Row("mixed call", mixed_call),
    ]
)
