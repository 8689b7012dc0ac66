"""Looks for speed cliffs around the rows of short.py."""

from dataclasses import replace
from typing import Any

import torch

from .harness import Row, Suite
from .short import MAMBA1, MAMBA2, MODELS, QWEN3NEXT, Shape, backward_row, forward_row


def neighbours_of(model: str, both_ways: dict[str, Any], forward_only: dict[str, Any]) -> list[Row]:
    shape = MODELS[model]
    rows = []
    for name, changes in (both_ways | forward_only).items():
        rows.append(forward_row(f"{model} {name}", replace(shape, **changes)))
        if name in both_ways:
            rows.append(backward_row(f"{model} {name}", replace(shape, **changes)))
    return rows


def option_rows(model: str) -> list[Row]:
    shape = MODELS[model]
    return [
        forward_row(f"{model} dilation 3", replace(shape, dilation=3)),
        backward_row(f"{model} dilation 3", replace(shape, dilation=3)),
        forward_row(f"{model} residual", replace(shape, residual=True)),
    ]


VARIANTS = {
    "fp16": {"dtype": torch.float16},
    "fp32": {"dtype": torch.float32},
    "fp32 weights": {"weight_dtype": torch.float32},
    "width 2": {"width": 2},
    "width 3": {"width": 3},
}
WIDER = {f"width {width}": {"width": width} for width in range(5, 10)}
VARIATIONS = Suite(
    [
        *neighbours_of("mamba1", {**VARIANTS, "mamba_ssm strides": {"layout": "mamba"}}, WIDER),
        *option_rows("mamba1"),
        *neighbours_of("qwen3next", VARIANTS, WIDER),
        *option_rows("qwen3next"),
        *neighbours_of(
            "mamba2",
            {
                "Megatron strides": {"layout": "megatron"},
                "pitch 3352": {"batch": 8, "dim": 1792, "pitch": 3352},
            },
            {},
        ),
        backward_row("mamba2 strided dx", replace(MAMBA2, strided_dx=True)),
        forward_row("pitch 514", Shape(32, 384, 4096, "channel_last", pitch=514)),
    ]
)

SIZES = {
    "batch 1": (1, 4096, 8192),
    "batch 64": (64, 2048, 256),
    "length 63": (256, 2048, 63),
    "length 1001": (16, 2048, 1001),
    "length 2049": (8, 2048, 2049),
    "dim 64": (64, 64, 8192),
    "dim 1000": (8, 1000, 4096),
    "dim 24576": (2, 24576, 1024),
    "ten times the size": (20, 8192, 4096),
}
SHAPES = {
    **{
        f"{layout} {name}": replace(model, batch=batch, dim=dim, seqlen=seqlen)
        for layout, model in (("CF", MAMBA1), ("CL", QWEN3NEXT))
        for name, (batch, dim, seqlen) in SIZES.items()
    },
    "CF odd dim and length": Shape(7, 2047, 2049),
    "CF 3 tokens in": replace(MAMBA1, seqlen=2045, skipped=3),
    "CL 3 tokens in": replace(QWEN3NEXT, seqlen=4093, skipped=3),
    "CF seq_idx": Shape(1, 4096, 16384, packing="seq_idx"),
}
SWEEP = Suite(
    [row(name, shape) for row in (forward_row, backward_row) for name, shape in SHAPES.items()]
)
