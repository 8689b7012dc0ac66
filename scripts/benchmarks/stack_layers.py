"""The layers that bound VAEs and codecs: their products, and the pass before them."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from causal_conv import Prologue
from causal_conv._dense import ops
from causal_conv._dense.arguments import Geometry, pass_arguments

from .general import DTYPE, Layer, randn, workload
from .harness import OURS, Floor, Row, Suite, Workload, forward


def _video(channels: int, filters: int, height: int = 480, width: int = 832) -> Layer:
    """A chunk of four frames, behind the two of its state."""
    return Layer((1, channels, 6, height, width), (filters, channels, 3, 3, 3), 1, (0, 1, 1), 1)


PRODUCTS = {
    "3x3x3, 96 to 96": _video(96, 96),
    "3x3x3, 64 to 64": _video(64, 64),
    "3x3x3, 160 to 160": _video(160, 160, 240, 416),
    "3x3x3, 192 to 192": _video(192, 192, 240, 416),
    "3x3x3, 96 to 3": _video(96, 3),
    "3x3x3, 3 to 96": _video(3, 96),
    "width 7, 96 to 96": Layer((8, 96, 240_000), (96, 96, 7), 1, 3, 1),
}


def _norm_and_silu(x: Tensor, gamma: Tensor) -> Tensor:
    return F.silu(F.normalize(x.float(), dim=1).to(x.dtype) * gamma.view(-1, 1, 1, 1))


def _snake(x: Tensor, alpha: Tensor) -> Tensor:
    return x + torch.sin(alpha[:, None] * x).square() / (alpha[:, None] + 1e-9)


PASSES: dict[str, tuple[tuple[int, ...], Any, Any]] = {
    "pass, L2 norm and SiLU, 96": (
        (1, 96, 4, 480, 832),
        lambda gamma: Prologue("l2", gamma, activation="silu"),
        _norm_and_silu,
    ),
    "pass, Snake, 96": (
        (8, 96, 240_000),
        lambda alpha: Prologue(activation="snake", alpha=alpha),
        _snake,
    ),
}


def _pass(name: str) -> Workload:
    shape, prologue, by_torch = PASSES[name]
    no_borders = [0] * (2 * len(shape) - 4)

    def ours(x: Tensor, values: Tensor) -> Tensor:
        geometry = Geometry((), (), no_borders)
        return ops.run_pass(pass_arguments(x, None, no_borders, geometry, prologue(values)))

    return Workload(
        lambda: (randn(shape[0], *shape[2:], shape[1]).movedim(-1, 1), randn(shape[1])),
        {OURS: forward(ours), "PyTorch": forward(by_torch)},
        forward(lambda x, values: by_torch(x.float(), values.float()).to(DTYPE)),
        Floor(torch.Size(shape).numel(), DTYPE, 2),
    )


SUITE = Suite(
    [
        Row(name, partial(workload, layer, True, False), "PyTorch")
        for name, layer in PRODUCTS.items()
    ]
    + [Row(name, partial(_pass, name), "PyTorch") for name in PASSES]
)
