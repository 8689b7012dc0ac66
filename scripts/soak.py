"""Streams a codec's decoder for many steps, with sequences that come and go.

It fails if a sequence differs from one long call in fp64, or if memory grows.
"""

import argparse
import copy
import gc
import random
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from benchmarks import audio, report
from torch import Tensor, nn

import causal_conv

CODECS = {"mimi": audio.MIMI, "qwen": audio.QWEN}
_REPORTS = 10
_LONGEST = 40  # a sequence's chunks
_TOLERANCE = {torch.float32: 0.01, torch.bfloat16: 0.1}  # as a share of the largest sample


class Memory(NamedTuple):
    """What is held between two steps."""

    host_bytes: int
    gpu_bytes: int
    python_objects: int

    @staticmethod
    def now() -> "Memory":
        gc.collect()
        resident = Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]
        return Memory(int(resident) << 10, torch.cuda.memory_allocated(), len(gc.get_objects()))


# The host's allocator keeps some pages. Over 80,000 steps, a leak of 210 bytes a step passes that.
_SLACK = Memory(host_bytes=16 << 20, gpu_bytes=0, python_objects=100)


class Server:
    """Each step serves some slots in any order, with padding among them."""

    def __init__(self, stream: causal_conv.Stream, seed: int) -> None:
        self.stream, self.draw = stream, random.Random(seed)
        self.left = [self.draw.randint(1, _LONGEST) for _ in range(stream.slots)]
        self.ended = 0

    def step(self, including: int | None = None) -> tuple[list[int], Tensor, Tensor]:
        stream, draw = self.stream, self.draw
        chosen = {*draw.sample(range(stream.slots), draw.randint(1, stream.slots)), including}
        slots = [slot for slot in chosen if slot is not None] + [-1] * draw.randint(0, 2)
        draw.shuffle(slots)
        shape = len(slots), stream.channels, draw.choice((1, 1, 2)) * stream.hop
        x = stream.states.new_empty(shape).normal_()
        y = stream(x, slots)
        for slot in slots:
            self.left[slot] -= slot >= 0
        if ended := [slot for slot, chunks in enumerate(self.left) if chunks == 0]:
            stream.reset(ended)
            self.ended += len(ended)
            for slot in ended:
                self.left[slot] = draw.randint(1, _LONGEST)
        return slots, x, y

    def error_of_a_sequence(self, exact: nn.Module) -> float:
        """Follows the next sequence that gets some slot, from its first chunk to its last."""
        slot, inputs, outputs = self.draw.randrange(self.stream.slots), [], []
        for _ in range(self.left[slot]):
            self.step(slot)
        self.left[slot] = _LONGEST
        for _ in range(_LONGEST):
            slots, x, y = self.step(slot)
            inputs.append(x[slots.index(slot)])
            outputs.append(y[slots.index(slot)])
        with torch.no_grad():
            expected = exact(torch.cat(inputs, 1)[None].double())[0]
        got = torch.cat(outputs, 1)[:, self.stream.lead_in :]
        return float((got - expected).abs().max() / expected.abs().max())


def toy() -> nn.Module:
    """It has each kind of state."""
    return nn.Sequential(
        causal_conv.nn.DenseConv1d(4, 8, 3, start="replicate"),
        causal_conv.nn.CausalConv1d(8, 4),
        nn.ELU(),
        causal_conv.nn.TransposedConv1d(8, 1, 4, 2),
    )


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--codec", choices=CODECS, default="mimi")
    add("--steps", type=int, default=100_000)
    add("--slots", type=int, default=16)
    add("--seed", type=int, default=0)
    add("--device", choices=("cuda", "cpu"), default="cuda")
    add("--tiny", action="store_true", help="three small layers in place of the codec")
    return parser.parse_args()


def main() -> int:
    arguments = parse()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        sys.exit("There is no GPU. --device cpu --tiny runs anywhere.")
    dtype = torch.bfloat16 if arguments.device == "cuda" else torch.float32
    torch.manual_seed(arguments.seed)
    with torch.device(arguments.device):
        codec = CODECS[arguments.codec]
        decoder = toy() if arguments.tiny else audio.decoder(codec, (1, 0), dtype, False).model
    decoder.to(dtype)
    exact = copy.deepcopy(decoder).double()
    server = Server(causal_conv.Stream(decoder, arguments.slots), arguments.seed)

    print(f"{report.machine()}\n\n| Steps | Sequences | Error | Host, MB | GPU, MB | Objects |")
    print("|---:" * 6 + "|")
    held, errors, stretch = [], [], arguments.steps // _REPORTS
    for i in range(1, _REPORTS + 1):
        for _ in range(stretch):
            server.step()
        errors.append(server.error_of_a_sequence(exact))
        held.append(now := Memory.now())
        memory = f"{now.host_bytes / 1e6:.1f} | {now.gpu_bytes / 1e6:.1f} | {now.python_objects}"
        print(f"| {i * stretch} | {server.ended} | {errors[-1]:.1e} | {memory} |", flush=True)

    # The first stretches fill torch's caches.
    growth = zip(Memory._fields, held[1], held[-1], _SLACK, strict=True)
    faults = [
        f"{name} grew by {new - old}" for name, old, new, slack in growth if new - old > slack
    ]
    if not all(error <= _TOLERANCE[dtype] for error in errors):
        faults.append("a sequence differs from its long call")
    print(f"\n{'; '.join(faults) or 'The sequences are right, and memory is flat'}.")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
