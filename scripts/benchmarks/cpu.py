"""The CPU kernels beside PyTorch's own, on as many threads as torch is set to use."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import causal_conv
from causal_conv.__main__ import torch_decode

from . import peers
from .gated import gating
from .harness import OURS, Contender, Floor, Row, Suite, Workload, backward, forward

DIM, SEQLEN, WIDTH = 1792, 2048, 4
PYTORCH = "PyTorch"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
DIRECTIONS: dict[str, Callable[..., Contender]] = {
    "forward": forward,
    "forward and backward": partial(backward, with_forward=True),
}


def tokens(shape: tuple[int, int, int], layout: str, dtype: torch.dtype) -> Tensor:
    order = {"CF": (0, 1, 2), "CL": (0, 2, 1), "TBC": (2, 0, 1)}[layout]
    return torch.empty_permuted(shape, order, dtype=dtype).normal_()


def workload(
    make_arguments: Callable[[], tuple[Tensor, ...]],
    make_dy: Callable[[], Tensor],
    name: str,
    pytorch: Callable[..., Tensor],
    direction: str,
    passes: tuple[int, int] = (2, 5),
    **options: Any,
) -> Workload:
    """Our function `name` against `pytorch`. The passes are those of each direction."""
    trains, dy = direction != "forward", make_dy()
    prepare = DIRECTIONS[direction]
    ours, twin = (getattr(module, name) for module in (causal_conv, causal_conv.reference))
    return Workload(
        lambda: (*make_arguments(), *[dy] * trains),
        {OURS: prepare(partial(ours, **options)), PYTORCH: prepare(partial(pytorch, **options))},
        prepare(partial(twin, **options)),
        Floor(dy.numel(), dy.dtype, passes[trains]),
    )


def prefill(layout: str, dtype: torch.dtype, direction: str) -> Workload:
    make_x = partial(tokens, (1, DIM, SEQLEN), layout, dtype)
    randn = partial(torch.randn, dtype=dtype)
    return workload(
        lambda: (make_x(), randn(DIM, WIDTH), randn(DIM)),
        make_x,
        "causal_conv1d_fn",
        peers.torch_conv1d,
        direction,
        activation="silu",
    )


def gated(direction: str) -> Workload:
    dtype = torch.bfloat16
    return workload(
        lambda: (tokens((1, 3 * 2048, 512), "CL", dtype), torch.randn(2048, 3, dtype=dtype)),
        partial(tokens, (1, 2048, 512), "CL", dtype),
        "gated_conv1d_fn",
        gating(peers.torch_conv1d),
        direction,
        passes=(4, 11),
    )


def torch_lightconv(x: Tensor, weight: Tensor) -> Tensor:
    filters = weight.repeat_interleave(x.shape[1] // len(weight), dim=0)
    return peers.torch_conv1d(x, filters, None, None)


def torch_dynamicconv(x: Tensor, weight: Tensor) -> Tensor:
    _, heads, width, _ = weight.shape
    windows = F.pad(x, (width - 1, 0)).unfold(2, width, 1).unflatten(1, (heads, -1))
    return torch.einsum("bhctk,bhkt->bhct", windows, weight).flatten(1, 2)


def headed(width: int, dynamic: bool, direction: str) -> Workload:
    batch, heads, seqlen = 16, 16, 48
    make_x = partial(tokens, (batch, 1024, seqlen), "TBC", torch.float32)

    def make_weight() -> Tensor:
        if dynamic:
            return torch.randn(seqlen, batch, heads, width).permute(1, 2, 3, 0)
        return torch.randn(heads, width)

    name = "dynamicconv1d" if dynamic else "lightconv1d"
    pytorch = torch_dynamicconv if dynamic else torch_lightconv
    return workload(lambda: (make_x(), make_weight()), make_x, name, pytorch, direction)


def decode(batch: int, dtype: torch.dtype) -> Workload:
    def stepping(update: Callable[..., Tensor]) -> Contender:
        return lambda x, state, *filters: lambda: (update(x, state, *filters, "silu"), state)

    shapes = (batch, DIM), (batch, DIM, WIDTH), (DIM, WIDTH), (DIM,)
    return Workload(
        lambda: tuple(torch.randn(shape, dtype=dtype) for shape in shapes),
        {OURS: stepping(causal_conv.causal_conv1d_update), PYTORCH: stepping(torch_decode)},
        stepping(causal_conv.reference.causal_conv1d_update),
        Floor(batch * DIM * WIDTH, dtype, 2),
    )


def suite(rows: list[Row]) -> Suite:
    return Suite([replace(row, baseline=PYTORCH) for row in rows], device="cpu")


PREFILL = suite(
    [
        Row(f"{layout} {name} {direction}", partial(prefill, layout, dtype, direction))
        for direction in DIRECTIONS
        for name, dtype in DTYPES.items()
        for layout in ("CF", "CL")
    ]
)
DECODE = suite(
    [
        Row(f"batch {batch} {name}", partial(decode, batch, dtype))
        for batch in (1, 16)
        for name, dtype in DTYPES.items()
    ]
)
RELATIVES: dict[str, Callable[[str], Workload]] = {
    "gated": gated,
    "lightconv 31": partial(headed, 31, False),
    "dynamic 7": partial(headed, 7, True),
}
FAMILY = suite(
    [
        Row(f"{name} {direction}", partial(build, direction))
        for name, build in RELATIVES.items()
        for direction in DIRECTIONS
    ]
)
