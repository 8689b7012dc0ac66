"""Short filters, forward and backward, in the shapes of real models."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import causal_conv
from causal_conv._backward import causal_conv1d_backward

from . import charts, peers
from .harness import OURS, Call, Floor, Row, Suite, Workload, backward, forward
from .results import Result

PEERS = (peers.ORIGINAL, "fla", "cuDNN", "compiled", "F.conv1d")


@dataclass(frozen=True)
class Shape:
    batch: int
    dim: int
    seqlen: int
    layout: str = "channel_first"  # or channel_last, mamba, megatron
    pitch: int | None = None  # channels of the projection that x is a slice of
    skipped: int = 0  # tokens before x, in the rows that it is a slice of
    width: int = 4
    activation: str | None = "silu"
    dtype: torch.dtype = torch.bfloat16
    weight_dtype: torch.dtype | None = None
    packing: str | None = None  # seq_idx or cu_seqlens, of 40 sequences
    dilation: int = 1
    residual: bool = False
    strided_dx: bool = False

    def tokens(self, sliced: bool = False) -> Tensor:
        orders = {
            "channel_first": (0, 1, 2),
            "channel_last": (0, 2, 1),
            "mamba": (1, 0, 2),
            "megatron": (2, 0, 1),
        }
        skipped, channels = (self.skipped, self.pitch or self.dim) if sliced else (0, self.dim)
        sizes = (self.batch, channels, skipped + self.seqlen)
        memory = torch.empty_permuted(sizes, orders[self.layout], dtype=self.dtype, device="cuda")
        return memory.normal_()[:, : self.dim, skipped:]

    def parameters(self) -> tuple[Tensor, Tensor]:
        randn = partial(torch.randn, dtype=self.weight_dtype or self.dtype, device="cuda")
        return randn(self.dim, self.width), randn(self.dim)

    def packing_arguments(self) -> dict[str, Tensor]:
        if self.packing is None:
            return {}
        cuts = torch.randperm(self.seqlen - 1, generator=torch.Generator().manual_seed(0))[:39] + 1
        boundaries = torch.tensor([0, *sorted(cuts.tolist()), self.seqlen])
        ids = torch.repeat_interleave(boundaries.diff())[None]
        return {"cu_seqlens": boundaries.int().cuda(), "seq_idx": ids.int().cuda()}


def peer_functions(shape: Shape, packing: dict[str, Tensor]) -> dict[str, Callable[..., Tensor]]:
    """Functions of (x, weight, bias), from the peers that can express the row."""
    functions: dict[str, Callable[..., Tensor]] = {}
    refused = shape.width > 4 or (packing and shape.layout != "channel_last")
    if (original := peers.causal_conv1d()) and not refused:
        functions[peers.ORIGINAL] = partial(
            original.causal_conv1d_fn, seq_idx=packing.get("seq_idx"), activation=shape.activation
        )
    if peers.has_fla() and shape.layout == "channel_last" and shape.width <= 4:
        options = {"activation": shape.activation, "cu_seqlens": packing.get("cu_seqlens")}
        functions["fla"] = lambda x, weight, bias: (
            peers.fla().causal_conv1d(x.mT, weight, bias, **options)[0].mT
        )
    if not packing and shape.weight_dtype is None:
        functions["F.conv1d"] = partial(peers.torch_conv1d, activation=shape.activation)
        functions["compiled"] = partial(
            peers.compiled(peers.shifted_sum), activation=shape.activation
        )
    return functions


def workload(shape: Shape, is_backward: bool) -> Workload:
    packing = shape.packing_arguments()
    options: dict[str, Any] = {"activation": shape.activation, "dilation": shape.dilation}
    if shape.packing:
        options[shape.packing] = packing[shape.packing]

    def make_inputs() -> tuple[Tensor, ...]:
        last = [shape.tokens() for wanted in (shape.residual, is_backward) if wanted]
        return shape.tokens(sliced=True), *shape.parameters(), *last

    def call_with(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda x, weight, bias, residual=None: function(
            x, weight, bias, residual=residual, **options
        )

    direction = backward if is_backward else forward
    contenders = {OURS: direction(call_with(causal_conv.causal_conv1d_fn))}
    if shape.strided_dx:
        contenders[OURS] = partial(into_strided_dx, shape)
    elif shape.dilation == 1 and not shape.residual:
        contenders |= {name: direction(f) for name, f in peer_functions(shape, packing).items()}
        if peers.cudnn() and not packing:
            contenders["cuDNN"] = peers.cudnn_contender(shape.activation)
    expected = direction(call_with(causal_conv.reference.causal_conv1d_fn))
    passes = 2 + is_backward + shape.residual
    return Workload(
        make_inputs,
        contenders,
        expected,
        Floor(shape.batch * shape.dim * shape.seqlen, shape.dtype, passes),
    )


def into_strided_dx(shape: Shape, x: Tensor, weight: Tensor, bias: Tensor, dy: Tensor) -> Call:
    """As mamba_ssm calls it: dx is a slice of the projection's gradient."""
    dx = shape.tokens(sliced=True)
    given = (dy, None, x, weight, bias, None, None, shape.activation, dx)
    return lambda: causal_conv1d_backward(*given)[:3]  # type: ignore[return-value]


def forward_row(name: str, shape: Shape) -> Row:
    return Row(f"{name} forward", partial(workload, shape, False), PEERS)


def backward_row(name: str, shape: Shape) -> Row:
    return Row(f"{name} backward", partial(workload, shape, True), PEERS)


MAMBA1 = Shape(8, 4096, 2048)
MAMBA2 = Shape(4, 5376, 4096, "channel_last", pitch=10576)
QWEN3NEXT = Shape(2, 8192, 4096, "channel_last")
PACKED = Shape(1, 8192, 16384, "channel_last")
MODELS = {
    "mamba1": MAMBA1,
    "mamba2": MAMBA2,
    "qwen3next": QWEN3NEXT,
    "packed seq_idx": replace(PACKED, packing="seq_idx"),
    "packed cu_seqlens": replace(PACKED, packing="cu_seqlens"),
    "prefill512": Shape(1, 8192, 512, "channel_last"),
    "lfm5k": Shape(1, 2048, 5003, width=3, activation=None),
    "vision197": Shape(128, 768, 197),
    "long128k": Shape(1, 768, 131072),
}
CHARTED = {
    "mamba1": "Mamba-1",
    "mamba2": "Mamba-2",
    "qwen3next": "Qwen3-Next",
    "packed seq_idx": "40 packed\nsequences",
    "lfm5k": "LFM\n(width 3)",
    "vision197": "Vision Mamba",
}


def bars_by_model(results: list[Result]) -> Any:
    from matplotlib.figure import Figure

    by_name, legend = {result.name: result for result in results}, {}
    colours = dict(zip((OURS, *PEERS), (charts.OUR_COLOUR, *charts.PEER_COLOURS), strict=True))
    figure = Figure(figsize=(9, 6), layout="constrained")
    for axes, direction in zip(figure.subplots(2), ("forward", "backward"), strict=True):
        for place, model in enumerate(CHARTED):
            if not (row := by_name.get(f"{model} {direction}")):
                continue
            timed = [name for name in colours if name in row.microseconds]
            for index, name in enumerate(timed):
                middle = place + 0.145 * (index - (len(timed) - 1) / 2)
                legend[name] = axes.bar(middle, 100 * row.share(name), 0.135, color=colours[name])
                axes.bar_label(legend[name], fmt="%.0f", fontsize=8)
        axes.set_xticks(range(len(CHARTED)), CHARTED.values())
        axes.set(ylabel=f"{direction}, % of the roofline", ylim=(0, 105))
        axes.spines[["top", "right"]].set_visible(False)
    names = [name for name in colours if name in legend]
    handles, labels = [legend[name] for name in names], [*map(charts.label_of, names)]
    figure.legend(handles, labels, loc="outside lower center", ncols=6, frameon=False)
    return figure


SUITE = Suite(
    [forward_row(name, shape) for name, shape in MODELS.items()]
    + [backward_row(name, shape) for name, shape in MODELS.items()],
    chart=bars_by_model,
    title="Short causal convolution in bf16\n100% is the speed of a copy of the same bytes",
)
