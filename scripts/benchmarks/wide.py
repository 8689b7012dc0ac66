"""Wide causal filters."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import causal_conv

from . import charts, peers
from .harness import (
    DEVICE,
    OURS,
    ROUNDED_ONCE,
    Bound,
    Floor,
    Row,
    Suite,
    Workload,
    backward,
    forward,
)
from .results import Baseline, Result, contenders

BATCH, DIM, SEQLEN = 8, 2048, 4096
WIDTHS = (7, 15, 31, 63, 127, 255)
DIRECTIONS = {"forward": forward, "backward": backward}
LAYOUTS = {"CF": "channels-first", "CL": "channels-last"}

# A backward on tensor cores rounds the activation's gradient to the dtype of x.
ROUNDED_GRADIENT = Bound(ulps=2, of_typical=2**-5)

randn = partial(torch.randn, device=DEVICE)


def in_fp32(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *inputs: function(*(value.float() for value in inputs)).to(inputs[0].dtype)


def causal(
    layout: str,
    width: int,
    direction: str,
    dtype: torch.dtype = torch.bfloat16,
    weight_dtype: torch.dtype | None = None,
    activation: str | None = None,
    seqlen: int = SEQLEN,
) -> Workload:
    is_backward = direction == "backward"

    def tokens() -> Tensor:
        if layout == "CF":
            return randn(BATCH, DIM, seqlen, dtype=dtype)
        return randn(BATCH, seqlen, DIM, dtype=dtype).mT

    def make_inputs() -> tuple[Tensor, ...]:
        parameter = partial(randn, dtype=weight_dtype or dtype)
        weight = parameter(DIM, width) / width**0.5
        return tokens(), weight, parameter(DIM), *([tokens()] if is_backward else [])

    def torch_conv1d(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return peers.torch_conv1d(x, weight.to(x.dtype), bias.to(x.dtype), activation)

    timed = DIRECTIONS[direction]
    entries = {OURS: timed(partial(causal_conv.causal_conv1d_fn, activation=activation))}
    if peers.cudnn():
        entries["cuDNN"] = peers.cudnn_contender(activation)
    entries["F.conv1d"] = timed(torch_conv1d)
    floor = Floor(BATCH * DIM * seqlen, dtype, 2 + is_backward)
    bound = ROUNDED_GRADIENT if activation and is_backward else ROUNDED_ONCE
    return Workload(make_inputs, entries, timed(in_fp32(torch_conv1d)), floor, bound=bound)


def packed(width: int, direction: str, keyword: str) -> Workload:
    """40 sequences of random lengths in one channel-last row."""
    tokens, is_backward = BATCH * SEQLEN, direction == "backward"
    inner = torch.randint(tokens, (39,), device=DEVICE).sort().values
    boundaries = F.pad(F.pad(inner, (1, 0)), (0, 1), value=tokens).int()
    lengths = boundaries.diff().tolist()
    packing: dict[str, Any] = {keyword: boundaries}
    if keyword == "seq_idx":
        packing[keyword] = torch.repeat_interleave(boundaries.diff())[None]

    def make_inputs() -> tuple[Tensor, ...]:
        x, dy = (randn(1, tokens, DIM, dtype=torch.bfloat16).mT for _ in range(2))
        weight, bias = randn(DIM, width, dtype=x.dtype), randn(DIM, dtype=x.dtype)
        return (x, weight, bias, dy)[: 3 + is_backward]

    def one_by_one(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        parts = [part for part in x.split(lengths, dim=2) if part.numel()]
        return torch.cat([peers.torch_conv1d(part, weight, bias, None) for part in parts], dim=2)

    timed = DIRECTIONS[direction]
    entries = {OURS: timed(partial(causal_conv.causal_conv1d_fn, **packing))}
    floor = Floor(tokens * DIM, torch.bfloat16, 2 + is_backward)
    return Workload(make_inputs, entries, timed(in_fp32(one_by_one)), floor)


def share_against_width(results: list[Result]) -> Any:
    from matplotlib.figure import Figure

    by_name = {result.name: result for result in results}
    figure = Figure(figsize=(8, 6.2), layout="constrained")
    grid = figure.subplots(2, 2, sharex=True, sharey=True)
    lines = {}
    for panels, direction in zip(grid, DIRECTIONS, strict=True):
        for axes, layout in zip(panels, LAYOUTS, strict=True):
            rows = {w: by_name.get(f"{layout} {w} {direction}") for w in WIDTHS}
            for index, name in enumerate(contenders(results)):
                shares = {
                    w: 100 * r.share(name) for w, r in rows.items() if r and name in r.microseconds
                }
                colour = (charts.OUR_COLOUR, *charts.PEER_COLOURS[::2])[index % 4]
                style = {"color": colour, "marker": "oDs"[index % 3], "markersize": 4}
                (line,) = axes.plot(list(shares), list(shares.values()), **style)
                lines[charts.label_of(name)] = line
            axes.set(title=f"{LAYOUTS[layout]}, {direction}", xscale="log", ylim=(0, 105))
            axes.set_xticks(WIDTHS, map(str, WIDTHS))
            axes.minorticks_off()
            axes.grid(alpha=0.25)
            axes.spines[["top", "right"]].set_visible(False)
    for axes in grid[-1]:
        axes.set_xlabel("filter width")
    figure.supylabel(charts.SHARE_LABEL, fontsize="medium")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=3, frameon=False)
    return figure


def both_ways(name: str, build: Callable[..., Workload], baseline: Baseline = None) -> list[Row]:
    return [Row(f"{name} {way}", partial(build, direction=way), baseline) for way in DIRECTIONS]


SUITE = Suite(
    [
        row
        for layout in LAYOUTS
        for width in WIDTHS
        for row in both_ways(f"{layout} {width}", partial(causal, layout, width))
    ],
    chart=share_against_width,
    title="Wide depthwise filters in bf16\n100% is the speed of a copy of the same bytes",
)

VARIANTS: dict[str, Callable[..., Workload]] = {
    "fp32 CF 15": partial(causal, "CF", 15, dtype=torch.float32),
    "fp32 CF 63": partial(causal, "CF", 63, dtype=torch.float32),
    "fp32 CL 31": partial(causal, "CL", 31, dtype=torch.float32),
    "fp32 weights CF 31": partial(causal, "CF", 31, weight_dtype=torch.float32),
    "fp32 weights CF 127": partial(causal, "CF", 127, weight_dtype=torch.float32),
    "fp32 weights CL 31": partial(causal, "CL", 31, weight_dtype=torch.float32),
    "SiLU CF 31": partial(causal, "CF", 31, activation="silu"),
    "length 4099 CF 31": partial(causal, "CF", 31, seqlen=4099),
    "cu_seqlens CL 31": partial(packed, 31, keyword="cu_seqlens"),
    "seq_idx CL 31": partial(packed, 31, keyword="seq_idx"),
}
OPTIONS = Suite([row for name, build in VARIANTS.items() for row in both_ways(name, build)])
