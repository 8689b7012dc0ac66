"""Times seeded random calls against their floors and PyTorch, and lists them worst first."""

import argparse
import math
import random
import sys
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from benchmarks import cliffs, general
from benchmarks.cliffs import Prefill
from benchmarks.general import Layer
from benchmarks.harness import Row
from benchmarks.steps import Step
from benchmarks.survey import LAYERS, RANDOM, exit_status

# A value that is listed twice is drawn twice as often.
DIMS = (256, 324, 512, 768, 1000, 1023, 1024, 1536, 2048, 2048, 4096, 4096, 5376, 8192)
LENGTHS = (7, 48, 197, 256, 512, 751, 1000, 2048, 2048, 4096, 4099, 16384)
WIDTHS = (2, 3, 3, 4, 4, 4, 4, 5, 7, 7, 9, 15, 31, 31, 63, 128, 512)
DILATIONS = (1,) * 15 + (2, 3, 8, 64, 256)
DTYPES = (torch.bfloat16,) * 4 + (torch.float16, torch.float32)
ELEMENTS = (1 << 22, 1 << 23, 1 << 24, 1 << 25)  # of a prefill's result, roughly
LONG_WIDTHS = (512, 1024, 2048, 4096)
RARITY = 10  # the usual calls for each one of a rare kind


def random_prefill(draw: random.Random) -> Prefill:
    dim, seqlen, width = draw.choice(DIMS), draw.choice(LENGTHS), draw.choice(WIDTHS)
    batch = max(draw.choice(ELEMENTS) // (dim * seqlen), 1)
    packing = draw.choice((None, None, None, "cu_seqlens", "seq_idx"))
    document = draw.choice((16, 128, 1000, 4096))
    # Models give a filter sequences that are at least as long as its reach.
    length = document if packing else seqlen
    width = min(width, length)
    dilation = draw.choice([d for d in DILATIONS if (width - 1) * d < length])
    gated = draw.random() < 0.1
    return Prefill(
        *((1, dim, batch * seqlen) if packing else (batch, dim, seqlen)),
        width,
        dilation,
        channel_first=draw.random() < 0.4,
        dtype=draw.choice(DTYPES),
        activation="silu" if gated else draw.choice(("silu", None)),
        gated=gated,
        packing=packing,
        document=document if packing else Prefill.document,
        initial_states=packing != "seq_idx" and draw.random() < 0.25,
    )


def random_step(draw: random.Random) -> Step:
    seqlen, is_ring = draw.choice((1, 1, 1, 4, 16, 64)), draw.random() < 0.15
    return Step(
        draw.choice((8, 32, 64, 128)),
        seqlen,
        packing=draw.choice((None, None, "ragged")),
        dim=draw.choice(DIMS[:-3]),
        width=draw.choice(WIDTHS[:-1]),
        dilation=draw.choice((1, 1, 1, 1, 2)),
        channel_first=seqlen > 1 and draw.random() < 0.25,
        dim_first=draw.random() < 0.5,
        dtype=draw.choice(DTYPES),
        ring=is_ring,
    )


def describe(call: Prefill | Step | Layer) -> str:
    """The call's fields, but for those that have their defaults."""
    values = {
        f.name: getattr(call, f.name) for f in fields(call) if getattr(call, f.name) != f.default
    }
    words = [name if value is True else f"{name} {value}" for name, value in values.items()]
    return ", ".join(words).replace("_dtype torch.", " ").replace("dtype torch.", "")


def row_of(call: Prefill | Step, direction: str, group: str | None = None) -> Row:
    if isinstance(call, Step):
        build = partial(cliffs.update, call)
    else:
        build = partial(cliffs.prefill, call, direction)
    prefix = f"{group}: {direction}," if group else f"{direction}:"
    return Row(f"{prefix} {describe(call)}", build, cliffs.TORCH)


def random_call(draw: random.Random) -> tuple[Prefill | Step, str]:
    direction = draw.choice(("forward", "forward", "backward", "backward", "update"))
    return random_step(draw) if direction == "update" else random_prefill(draw), direction


def dilated_with_states(draw: random.Random) -> Row:
    """A streaming WaveNet, whose chunks may be far shorter than its history."""
    dim, width = draw.choice(DIMS[:7]), draw.choice((2, 2, 3, 3, 4, 7))
    seqlen, dilation = draw.choice((1, 16, 160, 1000, 4096)), 2 ** draw.randint(1, 9)
    columns = seqlen + (width - 1) * dilation
    batch = min(max(draw.choice(ELEMENTS[:2]) // (dim * columns), 1), 256)
    options: dict[str, Any] = {"width": width, "dilation": dilation, "dtype": draw.choice(DTYPES)}
    options["channel_first"] = seqlen > 1 and draw.random() < 0.5
    direction = draw.choice(("forward", "backward", "update", "update"))
    call: Prefill | Step = Prefill(batch, dim, seqlen, initial_states=True, **options)
    if direction == "update":
        call = Step(batch, seqlen, dim=dim, dim_first=draw.random() < 0.5, **options)
    return row_of(call, direction, "dilated states")


def long_filter(draw: random.Random) -> Row:
    dim, width = draw.choice(DIMS[:7]), draw.choice(LONG_WIDTHS)
    seqlen, direction = width * draw.choice((1, 2, 4)), draw.choice(("forward", "training"))
    call = Prefill(
        max(draw.choice(ELEMENTS[:3]) // (dim * seqlen), 1),
        dim,
        seqlen,
        width,
        channel_first=draw.random() < 0.7,
        dtype=draw.choice(DTYPES),
        activation=None,
        weight_dtype=draw.choice((None, torch.float32)),
    )
    name = row_of(call, direction, "long filters").name
    return Row(name, partial(cliffs.against_fft, call, direction), (cliffs.TORCH, cliffs.FFT))


def large_stride(draw: random.Random) -> Row:
    """A depthwise layer that reads each input once, as a learned pooling does."""
    dim, taps, rank = draw.choice(DIMS[:7]), draw.choice((2, 3, 4, 8, 16)), draw.choice((1, 1, 2))
    sizes = [taps * draw.choice((64, 251, 1024) if rank == 1 else (4, 7, 14))] * rank
    batch = max(draw.choice(ELEMENTS) // (dim * math.prod(sizes)), 1)
    shapes = (batch, dim, *sizes), (dim, 1, *[taps] * rank)
    layer = Layer(*shapes, stride=taps, padding=0, groups=dim, dtype=draw.choice(DTYPES))
    layout, direction = draw.choice(("CF", "CL")), draw.choice(("forward", "backward"))
    build = partial(general.workload, layer, layout == "CL", direction == "backward")
    return Row(f"large strides: {direction}, {layout}, {describe(layer)}", build, cliffs.TORCH)


def under_autocast(draw: random.Random) -> Row:
    """Tokens in 16 bits meet parameters in fp32, and at times a pool in fp32."""
    call, direction = random_call(draw)
    dtype = draw.choice((torch.bfloat16, torch.float16))
    call = replace(call, dtype=dtype, weight_dtype=torch.float32)
    if isinstance(call, Step):
        call = replace(call, state_dtype=draw.choice((None, torch.float32)))
    return row_of(call, direction, "autocast")


def on_the_host(draw: random.Random) -> Row:
    """An eager call so small that only the host's time counts."""
    direction = draw.choice(("forward", "training", "update"))
    batch, dim, width = draw.choice((1, 2, 4)), draw.choice(DIMS[:4]), draw.choice(WIDTHS[:-3])
    call: Prefill | Step = Step(batch, dim=dim, width=width)
    if direction != "update":
        options: dict[str, Any] = {
            name: draw.random() < 0.25 for name in ("channel_first", "gated", "initial_states")
        }
        call = Prefill(batch, dim, draw.choice((32, 64)), width, **options)
    row = row_of(call, direction, "host")
    return replace(row, build=lambda: replace(row.build(), eager=True))


RARE_KINDS = (dilated_with_states, long_filter, large_stride, under_autocast, on_the_host)


def random_rows(seed: int, calls: int) -> list[Row]:
    """The rare kinds come last, so that a new one changes none of a seed's other calls."""
    draw = random.Random(seed)
    usual = [row_of(*random_call(draw)) for _ in range(calls)]
    return usual + [kind(draw) for kind in RARE_KINDS for _ in range(math.ceil(calls / RARITY))]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--calls",
        type=int,
        default=200,
        help=f"how many usual ones to draw. Each rare kind adds one for every {RARITY}",
    )
    parser.add_argument("--out", type=Path, default=Path("benchmark-results/random.json"))
    arguments = parser.parse_args()
    if arguments.calls < 1:
        parser.error("--calls must be at least 1")
    if not torch.cuda.is_available():
        sys.exit("The sweep needs a GPU.")

    results = RANDOM.run(random_rows(arguments.seed, arguments.calls), arguments.out)
    print(f"\n{LAYERS.table(results)}")
    speedups = [result.speedup for result in results if result.speedup]
    print(
        f"\nSeed {arguments.seed}. PyTorch can make {len(speedups)} of these {len(results)} calls, "
        f"and is faster on {sum(speedup < 1 for speedup in speedups)}."
    )
    return exit_status(results)


if __name__ == "__main__":
    sys.exit(main())
