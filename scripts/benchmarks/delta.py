"""The front of a gated delta net: conv, SiLU, dense q, k and v, and the L2 norm of q and k."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import causal_conv

from . import peers, updates
from .harness import OURS, Call, Floor, Row, Suite, Workload, backward, forward
from .short import Shape
from .steps import Step

Norm = Callable[[Tensor], Tensor]  # over the last axis


@dataclass(frozen=True)
class Layer:
    sizes: tuple[int, int, int]  # of q, k and v
    head: int = 128

    def options(self) -> dict[str, Any]:
        return {"sizes": self.sizes, "l2norm": (self.head, self.head, None)}

    def split(self, y: Tensor, norm: Norm) -> tuple[Tensor, ...]:
        """What a model does after a plain convolution."""
        q, k, v = y.movedim(1, -1).split(self.sizes, dim=-1)
        q, k = (norm(part.unflatten(-1, (-1, self.head))).flatten(-2) for part in (q, k))
        return tuple(part.contiguous().movedim(-1, 1) for part in (q, k, v))


def torch_norm(heads: Tensor) -> Tensor:
    return heads * torch.rsqrt(heads.square().sum(-1, keepdim=True) + 1e-6)


def fla_norm(heads: Tensor) -> Any:
    return peers.fla("norm.l2norm").l2norm(heads)


PASSES = {"forward": 2, "backward": 3, "forward and backward": 5}


def training(layer: Layer, shape: Shape, direction: str) -> Workload:
    options: dict[str, Any] = {"activation": "silu"}
    if shape.packing:
        options[shape.packing] = shape.packing_arguments()[shape.packing]

    def make_inputs() -> tuple[Any, ...]:
        x, (weight, _) = shape.tokens(sliced=True), shape.parameters()
        if direction == "forward":
            return x, weight
        parts = (replace(shape, dim=size, layout="channel_last") for size in layer.sizes)
        return x, weight, [part.tokens() for part in parts]

    def unfused(norm: Norm, x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
        return layer.split(causal_conv.causal_conv1d_fn(x, weight, **options), norm)

    def expected(x: Tensor, weight: Tensor) -> Any:
        y = causal_conv.reference.causal_conv1d_fn(x.float(), weight.float(), **options)
        return [part.to(x.dtype) for part in layer.split(y, torch_norm)]

    functions: dict[str, Callable[..., Any]] = {
        OURS: partial(causal_conv.split_conv1d_fn, **layer.options(), **options)
    }
    if peers.has_fla() and layer.head == 128:  # it compiles 50 kernels to tune for each head size
        functions["fla"] = partial(unfused, fla_norm)
    functions["PyTorch"] = partial(unfused, torch_norm)
    with_forward = direction == "forward and backward"
    timed = forward if direction == "forward" else partial(backward, with_forward=with_forward)
    return Workload(
        make_inputs,
        {name: timed(function) for name, function in functions.items()},
        timed(expected),
        Floor(shape.batch * shape.dim * shape.seqlen, shape.dtype, PASSES[direction]),
    )


def split_update(layer: Layer, step: Step) -> Workload:
    options = step.options()
    keywords: dict[str, Any] = {**layer.options(), **options}

    def ours(x: Tensor, pool: Tensor, weight: Tensor, bias: None) -> Call:
        return lambda: (*causal_conv.split_conv1d_update(x, pool, weight, **keywords), pool)

    def expected(x: Tensor, pool: Tensor, weight: Tensor, bias: None) -> Call:
        pool = pool.float()
        y = causal_conv.reference.causal_conv1d_update(x.float(), pool, weight.float(), **options)
        return lambda: (*layer.split(y, torch_norm), pool)

    return Workload(step.make_inputs, {OURS: ours}, expected, step.floor())


def training_rows(name: str, layer: Layer, both: bool = False, **changes: Any) -> list[Row]:
    shape = replace(Shape(2, sum(layer.sizes), 4096, "channel_last"), **changes)
    return [
        Row(f"{name} {direction}", partial(training, layer, shape, direction), "fla")
        for direction in (PASSES if both else ("forward", "backward"))
    ]


def update_rows(name: str, step: Step) -> list[Row]:
    return [
        Row(f"{name}, split", partial(split_update, QWEN, step)),
        Row(f"{name}, plain", partial(updates.workload, step)),
    ]


QWEN = Layer((2048, 2048, 4096))
KIMI = Layer((4096, 4096, 4096))
OLMO = Layer((2880, 2880, 5760), head=96)
SUITE = Suite(
    [
        *training_rows("qwen3.5", QWEN, both=True),
        *training_rows("kimi", KIMI, both=True, batch=1),
        *training_rows("packed cu_seqlens", QWEN, batch=1, seqlen=8192, packing="cu_seqlens"),
        *training_rows("packed seq_idx", QWEN, batch=1, seqlen=8192, packing="seq_idx"),
        *training_rows("fp32 taps", QWEN, weight_dtype=torch.float32),
        *training_rows("heads of 64", replace(QWEN, head=64)),
        *training_rows("heads of 96", OLMO, batch=1),
        *training_rows("heads of 256", replace(QWEN, head=256)),
        *training_rows("sequence-first", QWEN, layout="megatron", pitch=12288),
        *update_rows("decode 64", Step(64, bias=False)),
        *update_rows("prefill 16 x 1 to 1024", Step(16, 1024, "ragged", bias=False, flags=True)),
    ]
)
