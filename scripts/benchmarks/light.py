"""Lightweight and dynamic convolution."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import causal_conv

from . import peers
from .harness import DEVICE, OURS, Floor, Suite, Workload
from .wide import DIRECTIONS, both_ways, in_fp32, randn

FAIRSEQ = "fairseq compiled"


def heads(
    length: int,
    batch: int,
    width: int,
    direction: str,
    dynamic: bool = False,
    layout: str = "TBC",
    count: int = 16,
    sequences: str | None = None,
    dtype: torch.dtype = torch.float16,
) -> Workload:
    """fairseq's big model: fp16 and 1024 channels. The floor counts per-token filters.

    `sequences` is a keyword to pass: documents of 512 tokens on average, or "initial_states".
    """
    dim, is_backward = 1024, direction == "backward"
    draw = partial(randn, dtype=dtype)

    def tensor(*inner: int) -> Tensor:
        if layout == "CF":
            return draw(batch, *inner, length)
        return draw(length, batch, *inner).movedim(0, -1)

    def make_inputs() -> tuple[Tensor, ...]:
        weight = (tensor(count, width) if dynamic else draw(count, width)) / width
        return tensor(dim), weight, *([tensor(dim)] if is_backward else [])

    def torch_conv1d(x: Tensor, weight: Tensor) -> Tensor:
        return peers.torch_conv1d(
            x, weight.repeat_interleave(dim // count, 0, output_size=dim), None, None
        )

    keywords: dict[str, Any] = {}
    if sequences == "initial_states":
        keywords[sequences] = draw(batch, width - 1, dim).mT
    elif sequences is not None:
        starts = torch.rand(batch, length, device=DEVICE) < 1 / 512
        boundaries = F.pad(F.pad(starts[0].nonzero()[:, 0], (1, 0)), (0, 1), value=length)
        keywords[sequences] = (starts.cumsum(1) if sequences == "seq_idx" else boundaries).int()

    timed, name = DIRECTIONS[direction], "dynamicconv1d" if dynamic else "lightconv1d"
    entries = {OURS: timed(partial(getattr(causal_conv, name), **keywords))}
    if dynamic or keywords:
        expected = timed(partial(getattr(causal_conv.reference, name), **keywords))
    else:
        entries["F.conv1d"], expected = timed(torch_conv1d), timed(in_fp32(torch_conv1d))
    passes = 2 + is_backward + dynamic * (1 + is_backward) * count * width / dim
    return Workload(make_inputs, entries, expected, Floor(length * batch * dim, dtype, passes))


def beside_fairseq(length: int, batch: int, width: int, direction: str, **options: Any) -> Workload:
    workload = heads(length, batch, width, direction, **options)
    peer = DIRECTIONS[direction](peers.compiled(peers.fairseq_conv1d))
    return replace(workload, contenders={**workload.contenders, FAIRSEQ: peer})


def _suite(builds: dict[str, Callable[..., Workload]]) -> Suite:
    baseline = ("F.conv1d", FAIRSEQ)
    return Suite(
        [row for name, build in builds.items() for row in both_ways(name, build, baseline)]
    )


def _with_sequences(dynamic: bool) -> dict[str, Callable[..., Workload]]:
    sizes = {"cu_seqlens": (65536, 1), "seq_idx": (4096, 16), "initial_states": (4096, 16)}
    return {
        f"{'dynamic' if dynamic else 'light'} {length}x{batch} width {width}, {keyword}": partial(
            heads, length, batch, width, dynamic=dynamic, sequences=keyword
        )
        for keyword, (length, batch) in sizes.items()
        for width in (7, 31)
    }


LIGHT = _suite(
    {
        "48x256 width 7": partial(beside_fairseq, 48, 256, 7),
        "48x256 width 31": partial(beside_fairseq, 48, 256, 31),
        "4096x16 width 31": partial(beside_fairseq, 4096, 16, 31),
        "4096x16 width 127": partial(heads, 4096, 16, 127),  # fairseq would unfold it to 17 GB
    }
)
_dynamic = partial(beside_fairseq, dynamic=True)
DYNAMIC = _suite(
    {
        "48x256 width 7": partial(_dynamic, 48, 256, 7),
        "48x256 width 31": partial(_dynamic, 48, 256, 31),
        "4096x16 width 7": partial(_dynamic, 4096, 16, 7),
        "4096x16 width 31": partial(_dynamic, 4096, 16, 31),
        "CF 4096x16 width 7": partial(_dynamic, 4096, 16, 7, layout="CF"),
        "CF 4096x16 width 31": partial(_dynamic, 4096, 16, 31, layout="CF"),
        "CF 4095x4 width 7": partial(_dynamic, 4095, 4, 7, layout="CF"),
        "heads of 32, width 31": partial(_dynamic, 4096, 16, 31, count=32),
        "heads of 128, width 31": partial(_dynamic, 4096, 16, 31, count=8),
        "fp32 48x256 width 31": partial(_dynamic, 48, 256, 31, dtype=torch.float32),
        "fp32 4096x16 width 7": partial(_dynamic, 4096, 16, 7, dtype=torch.float32),
        "a head a channel": partial(_dynamic, 4096, 4, 4, count=1024),
    }
)
SEQUENCES = _suite(_with_sequences(dynamic=False) | _with_sequences(dynamic=True))
