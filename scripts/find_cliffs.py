"""Times seeded random 1-D calls against their floors and PyTorch, and lists them worst first."""

import argparse
import dataclasses
import random
import sys
from functools import partial
from pathlib import Path

import torch
from benchmarks import cliffs
from benchmarks.cliffs import Prefill
from benchmarks.harness import Row
from benchmarks.steps import Step
from benchmarks.survey import RANDOM, exit_status

# A value that is listed twice is drawn twice as often.
DIMS = (256, 324, 512, 768, 1000, 1023, 1024, 1536, 2048, 2048, 4096, 4096, 5376, 8192)
LENGTHS = (7, 48, 197, 256, 512, 751, 1000, 2048, 2048, 4096, 4099, 16384)
WIDTHS = (2, 3, 3, 4, 4, 4, 4, 5, 7, 7, 9, 15, 31, 31, 63, 128, 512)
DILATIONS = (1,) * 15 + (2, 3, 8, 64, 256)
DTYPES = (torch.bfloat16,) * 4 + (torch.float16, torch.float32)
ELEMENTS = (1 << 22, 1 << 23, 1 << 24, 1 << 25)  # of a prefill's result, roughly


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


def describe(call: Prefill | Step) -> str:
    """The call's fields, but for those that have their defaults."""
    values = {
        f.name: getattr(call, f.name)
        for f in dataclasses.fields(call)
        if getattr(call, f.name) != f.default
    }
    words = [name if value is True else f"{name} {value}" for name, value in values.items()]
    return ", ".join(words).replace("dtype torch.", "")


def random_row(draw: random.Random) -> Row:
    kind = draw.choice(("forward", "forward", "backward", "backward", "update"))
    if kind == "update":
        step = random_step(draw)
        return Row(f"update: {describe(step)}", partial(cliffs.update, step), cliffs.TORCH)
    call = random_prefill(draw)
    return Row(f"{kind}: {describe(call)}", partial(cliffs.prefill, call, kind), cliffs.TORCH)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--calls", type=int, default=200, help="how many to draw")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results/random.json"))
    arguments = parser.parse_args()
    if arguments.calls < 1:
        parser.error("--calls must be at least 1")
    if not torch.cuda.is_available():
        sys.exit("The sweep needs a GPU.")

    draw = random.Random(arguments.seed)
    results = RANDOM.run([random_row(draw) for _ in range(arguments.calls)], arguments.out)
    speedups = [result.speedup for result in results if result.speedup]
    print(
        f"\nSeed {arguments.seed}. PyTorch can make {len(speedups)} of these {len(results)} calls, "
        f"and is faster on {sum(speedup < 1 for speedup in speedups)}."
    )
    return exit_status(results)


if __name__ == "__main__":
    sys.exit(main())
