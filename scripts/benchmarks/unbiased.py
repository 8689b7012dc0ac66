"""Channels-last filters without a bias, as in delta nets. attention-gym serves only these."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

import causal_conv

from . import peers
from .decode import BATCHES, DIM, DTYPE, WIDTH, randn
from .harness import OURS, Contender, Floor, Row, Suite, Workload, backward, forward
from .short import MODELS, Shape, peer_functions

PEERS = (peers.GYM, peers.ORIGINAL, "fla")


def sequence(shape: Shape, is_backward: bool) -> Workload:
    packing = shape.packing_arguments()
    options = {"activation": shape.activation, "cu_seqlens": packing.get("cu_seqlens")}
    direction = backward if is_backward else forward

    def make_inputs() -> tuple[Tensor, ...]:
        dy = [shape.tokens()] if is_backward else []
        return shape.tokens(sliced=True), shape.parameters()[0], *dy

    def contender(function: Callable[..., Tensor], **options: object) -> Contender:
        return direction(lambda x, weight: function(x, weight, None, **options))

    contenders = {OURS: contender(causal_conv.causal_conv1d_fn, **options)}
    if peers.has_gym():
        contenders[peers.GYM] = direction(
            lambda x, weight: peers.gym().causal_conv1d(x.mT, weight, **options).mT
        )
    contenders |= {n: contender(f) for n, f in peer_functions(shape, packing).items() if n in PEERS}
    expected = contender(causal_conv.reference.causal_conv1d_fn, **options)
    floor = Floor(shape.batch * shape.dim * shape.seqlen, shape.dtype, 2 + is_backward)
    return Workload(make_inputs, contenders, expected, floor)


def decode(batch: int) -> Workload:
    def make_inputs() -> tuple[Tensor, ...]:
        return randn(batch, DIM), randn(batch, WIDTH - 1, DIM).mT, randn(DIM, WIDTH)

    def stepping(update: Callable[..., Tensor]) -> Contender:
        return lambda x, state, weight: lambda: (update(x, state, weight, activation="silu"), state)

    def gym_update(x: Tensor, state: Tensor, weight: Tensor, activation: str) -> Tensor:
        y: Tensor = peers.gym().causal_conv1d_decode(x, weight, state.mT, activation=activation)
        return y

    contenders = {OURS: stepping(causal_conv.causal_conv1d_update)}
    if peers.has_gym():
        contenders[peers.GYM] = stepping(gym_update)
    if original := peers.causal_conv1d():
        contenders[peers.ORIGINAL] = stepping(original.causal_conv1d_update)
    expected = stepping(causal_conv.reference.causal_conv1d_update)
    return Workload(make_inputs, contenders, expected, Floor(batch * DIM * WIDTH, DTYPE, 2))


SUITE = Suite(
    [
        *(
            Row(f"{name} {way}", partial(sequence, MODELS[name], way == "backward"), PEERS)
            for way in ("forward", "backward")
            for name in ("qwen3next", "packed cu_seqlens", "prefill512")
        ),
        *(Row(f"decode {batch}", partial(decode, batch), PEERS) for batch in BATCHES),
    ]
)
