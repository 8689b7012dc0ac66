"""The 1-D calls that are hardest to keep near the floor, beside plain PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import causal_conv

from . import delta, general, peers, updates, wide
from .harness import DEVICE, OURS, ROUNDED_ONCE, Floor, Row, Suite, Workload, backward
from .short import Shape
from .steps import Step, stepping

TORCH, FFT = "PyTorch", "FFT"
DIRECTIONS: dict[str, Any] = {**wide.DIRECTIONS, "training": partial(backward, with_forward=True)}


@dataclass(frozen=True)
class Prefill:
    batch: int
    dim: int
    seqlen: int
    width: int = 4
    dilation: int = 1
    channel_first: bool = False
    dtype: torch.dtype = torch.bfloat16
    activation: str | None = "silu"
    gated: bool = False  # takes the place of the activation
    packing: str | None = None  # seq_idx or cu_seqlens, of one row
    document: int = 256  # the tokens of each packed sequence
    initial_states: bool = False  # not with seq_idx
    weight_dtype: torch.dtype | None = None

    @property
    def history(self) -> int:
        return (self.width - 1) * self.dilation

    @property
    def sequences(self) -> int:
        return -(-self.seqlen // self.document) if self.packing else self.batch

    def randn(self, rows: int, channels: int, length: int) -> Tensor:
        order = (0, 1, 2) if self.channel_first else (0, 2, 1)
        like: dict[str, Any] = {"dtype": self.dtype, "device": DEVICE}
        return torch.empty_permuted((rows, channels, length), order, **like).normal_()

    def ours(self) -> Callable[..., Tensor]:
        tokens = torch.arange(self.seqlen + self.document, dtype=torch.int32, device=DEVICE)
        options: dict[str, Any] = {"dilation": self.dilation}
        if self.packing == "seq_idx":
            options["seq_idx"] = tokens[None, : self.seqlen] // self.document
        elif self.packing:
            options["cu_seqlens"] = tokens[:: self.document].clamp(max=self.seqlen)
        function: Any = causal_conv.gated_conv1d_fn
        if not self.gated:
            function = partial(causal_conv.causal_conv1d_fn, activation=self.activation)
        return lambda x, weight, bias, past: function(
            x, weight, bias, initial_states=past, **options
        )

    def by_torch(self, real: torch.dtype) -> Callable[..., Tensor]:
        """Computes in `real`. Packed sequences are laid end to end, each after its history."""
        count = partial(torch.arange, device=DEVICE)
        outputs = count(self.seqlen) + count(self.seqlen) // self.document * self.history
        starts = count(self.sequences)[:, None] * (self.document + self.history)
        tokens, columns = outputs + self.history, (starts + count(self.history)).flatten()

        def with_histories(u: Tensor, past: Tensor | None) -> Tensor:
            if not self.packing:
                return F.pad(u, (self.history, 0)) if past is None else torch.cat([past, u], 2)
            line = u.new_zeros(1, self.dim, self.seqlen + len(columns)).index_copy(2, tokens, u)
            if past is None:
                return line
            return line.index_copy(2, columns, past.transpose(0, 1).flatten(1)[None])

        def convolve(x: Tensor, weight: Tensor, bias: Tensor, past: Tensor | None) -> Tensor:
            u = x.to(real)
            if self.gated:
                in_gate, out_gate, u = u.chunk(3, dim=1)
                u = (in_gate * u).to(self.dtype).to(real)
            line = with_histories(u, None if past is None else past.to(real))
            filters = weight[:, None].to(real)
            y = F.conv1d(line, filters, bias.to(real), dilation=self.dilation, groups=self.dim)
            y = y.index_select(2, outputs) if self.packing else y
            y = y * out_gate if self.gated else F.silu(y) if self.activation else y
            return y.to(self.dtype)

        return convolve


def prefill(call: Prefill, direction: str) -> Workload:
    is_backward, timed = direction != "forward", DIRECTIONS[direction]

    def make_inputs() -> tuple[Tensor | None, ...]:
        parameter = partial(torch.randn, dtype=call.weight_dtype or call.dtype, device=DEVICE)
        return (
            call.randn(call.batch, call.dim * (3 if call.gated else 1), call.seqlen),
            parameter(call.dim, call.width) / call.width**0.5,
            parameter(call.dim),
            call.randn(call.sequences, call.dim, call.history) if call.initial_states else None,
            *([call.randn(call.batch, call.dim, call.seqlen)] if is_backward else []),
        )

    tokens = call.batch * call.seqlen
    # Fewer tokens than the dilation read only some of a state, though all of it gets a gradient.
    states = call.initial_states * call.sequences
    read = states * (call.width - 1) * min(call.dilation, call.seqlen)
    forth, back = (4, 7) if call.gated else (2, 3)
    passes, columns = {
        "forward": (forth, read),
        "backward": (back, read + states * call.history),
        "training": (forth + back, 2 * read + states * call.history),
    }[direction]
    return Workload(
        make_inputs,
        {OURS: timed(call.ours()), TORCH: timed(call.by_torch(call.dtype))},
        timed(call.by_torch(torch.float32)),
        Floor((tokens + columns // passes) * call.dim, call.dtype, passes),
        bound=wide.ROUNDED_GRADIENT
        if is_backward and (call.width > 8 or call.gated)
        else ROUNDED_ONCE,
    )


def against_fft(call: Prefill, direction: str) -> Workload:
    """For a call without options."""
    workload = prefill(call, direction)
    peer = DIRECTIONS[direction](lambda x, weight, bias, _: peers.fft_conv1d(x, weight, bias))
    return replace(workload, contenders={**workload.contenders, FFT: peer})


def _only(peer: str, build: Callable[..., Workload], *arguments: Any) -> Workload:
    """Leaves out the other peers, which would take seconds to run or to compile."""
    workload = build(*arguments)
    return replace(workload, contenders={name: workload.contenders[name] for name in (OURS, peer)})


def _on_the_host(call: Prefill, direction: str) -> Workload:
    return replace(prefill(call, direction), eager=True)


def _step_by_torch(
    x: Tensor, pool: Tensor, weight: Tensor, bias: Tensor, slots: Tensor, dilation: int
) -> Tensor:
    line = torch.cat([pool[slots], x if x.dim() == 3 else x[..., None]], 2)
    pool[slots] = line[..., -pool.shape[2] :]
    line, filters, bias = (tensor.to(x.dtype) for tensor in (line, weight[:, None], bias))
    return F.silu(F.conv1d(line, filters, bias, 1, 0, dilation, len(weight))).view(x.shape)


def update(step: Step) -> Workload:
    """PyTorch has a counterpart only of the plain ones."""
    if step.packing or step.ring or step.spare or step.flags or step.gated:
        return updates.workload(step)
    slots = step.options()["conv_state_indices"].long()
    peer = stepping(_step_by_torch, slots=slots, dilation=step.dilation)
    return updates.workload(step, {TORCH: peer})


def _in_documents(document: int, **options: Any) -> Prefill:
    return Prefill(1, 4096, 16384, document=document, **options)


_with_states = partial(_in_documents, packing="cu_seqlens", initial_states=True)
_channel_first = partial(Prefill, channel_first=True)
_step = partial(Step, 128, dim=2048)

BACKWARD = {
    "states, sequences of 16": _with_states(16),
    "states, sequences of 128": _with_states(128),
    "states, sequences of 128, CF": _with_states(128, channel_first=True),
    "states, 64 x 256": Prefill(64, 4096, 256, initial_states=True),
    "states, 64 x 256, CF": _channel_first(64, 4096, 256, initial_states=True),
}
STEPS = {
    "step, width 31": _step(width=31),
    "step, width 31, DS": _step(width=31, dim_first=True),
    "step, width 128": _step(width=128),
    "step, width 128, DS": _step(width=128, dim_first=True),
    "step, width 31, packed": _step(width=31, packing="equal"),
    "step, width 31, ring": _step(width=31, ring=True),
    "chunks of 16, width 31": Step(64, 16, dim=512, width=31),
    "chunks of 16, width 31, CF, DS": Step(
        64, 16, dim=512, width=31, channel_first=True, dim_first=True
    ),
    "chunks of 1 to 256, width 31": Step(64, 256, "ragged", dim=512, width=31),
    "chunk of 4096, dilation 64": Step(1, 4096, dim=512, width=3, dilation=64),
    "chunk of 4096, dilation 512": Step(1, 4096, dim=512, width=3, dilation=512),
}
BOTH_WAYS = {
    "width 257, CF": _channel_first(2, 512, 4096, 257, activation=None),
    "width 1024, CF": _channel_first(2, 512, 4096, 1024, activation=None),
    "width 1024": Prefill(2, 512, 4096, 1024, activation=None),
    "dilation 64, CF": _channel_first(8, 512, 16384, 3, 64),
    "dilation 256, CF": _channel_first(8, 512, 16384, 3, 256),
    "width 31, seq_idx": _in_documents(256, width=31, packing="seq_idx", activation=None),
    "width 16, gated": Prefill(4, 2048, 4096, 16, gated=True),
    "width 9, dilation 2, CF": _channel_first(8, 1024, 4096, 9, 2, activation=None),
    "dim 1023": Prefill(8, 1023, 4096),
    "dim 324, width 31": Prefill(32, 324, 1000, 31, activation=None),
    "length 7, CF": _channel_first(2048, 512, 7),
    "length 751, width 9, CF": _channel_first(32, 1024, 751, 9, activation=None),
    "width 31, fp16, fp32 taps, CF": _channel_first(
        8, 2048, 4096, 31, dtype=torch.float16, weight_dtype=torch.float32, activation=None
    ),
}
_long = partial(Prefill, 4, 1024, 4096, channel_first=True, activation=None)
LONG = {
    "width 1024, CF": _long(1024),
    "width 2048, CF": _long(2048),
    "width 4096, CF": _long(4096),
    "width 4096": _long(4096, channel_first=False),
    "width 2048, fp32 taps, CF": _long(2048, weight_dtype=torch.float32),
    "width 4096, fp32 taps, CF": _long(4096, weight_dtype=torch.float32),
    "width 2048, fp32, CF": _long(2048, dtype=torch.float32),
}
_POOLING = general.Layer((8, 256, 16384), (256, 1, 16), stride=16, padding=0, groups=256)
_SPLIT = Shape(2, sum(delta.QWEN.sizes), 4096, "channel_first")
_BUILDS: dict[str, Callable[[], Workload]] = {
    **{f"{name} backward": partial(prefill, call, "backward") for name, call in BACKWARD.items()},
    **{name: partial(update, step) for name, step in STEPS.items()},
    **{
        f"{name} {way}": partial(prefill, call, way)
        for name, call in BOTH_WAYS.items()
        for way in wide.DIRECTIONS
    },
    **{
        f"width 16, stride 16, CF {way}": partial(
            general.workload, _POOLING, False, way != "forward"
        )
        for way in wide.DIRECTIONS
    },
    **{
        f"split, CF {way}": partial(_only, TORCH, delta.training, delta.QWEN, _SPLIT, way)
        for way in wide.DIRECTIONS
    },
    "eager host time, training": partial(_on_the_host, Prefill(1, 256, 64), "training"),
}
SUITE = Suite(
    [
        *(Row(name, build, TORCH) for name, build in _BUILDS.items()),
        *(
            Row(f"{name} training", partial(_only, FFT, against_fft, call, "training"), FFT)
            for name, call in LONG.items()
        ),
    ]
)
