"""Times transformers' convolutional models before and after `patch`, with random weights in bf16.

A training step is forward and backward. Inference is one sample in eager mode, which the host
bounds. The models take turns, so that a drift of the clock hits all alike.
"""

import argparse
import copy
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from benchmark_models import clock
from benchmarks import report
from benchmarks.conv_models import IMAGE, MODELS
from torch import Tensor

import causal_conv

# These return a `last_hidden_state`, whose sum serves as the loss.
TRAINED = ["ResNet-50", "MobileNetV2", "ConvNeXt", "wav2vec2", "Parakeet"]
COLUMNS = ["Training: torch", "`patch`", "Compiled", "Batch 1: torch", "`patch`"]
INFERENCE_TURNS = 4  # for each turn of training, since the host is noisy


def train(network: Any, x: Tensor) -> None:
    torch.manual_seed(0)  # all drop the same layers
    network.zero_grad()
    network(x).last_hidden_state.sum().backward()


@torch.inference_mode()
def infer(network: Any, x: Tensor) -> None:
    network(x[:1])


def medians(step: Callable[[Any], None], networks: list[Any], turns: int) -> list[float]:
    """The milliseconds of each network, after a first turn that warms it up."""

    def time(network: Any) -> float:
        start = clock()
        step(network)
        return clock() - start

    times = [[time(network) for network in networks] for _ in range(turns + 1)]
    return [statistics.median(column) for column in zip(*times[1:], strict=True)]


def print_row(name: str, device: str, small: bool, rounds: int, compiled: bool) -> None:
    model = MODELS[name]
    with torch.device(device):
        plain = model.build().to(device, torch.bfloat16)  # wav2vec2 makes one parameter on the CPU
        x = torch.randn(2 if small else model.batch, *model.sample).bfloat16()
    if model.sample == IMAGE:
        plain, x = (value.to(memory_format=torch.channels_last) for value in (plain, x))
    patched = copy.deepcopy(plain)
    if not causal_conv.patch(patched):
        sys.exit(f"patch takes no layer of {name}.")
    trained = [plain.train(), patched.train()]
    if compiled:
        trained.append(torch.compile(plain, dynamic=False))
    training = medians(partial(train, x=x), trained, rounds)
    inference = medians(
        partial(infer, x=x), [plain.eval(), patched.eval()], INFERENCE_TURNS * rounds
    )
    print(f"| {name} | {' | '.join(f'{ms:.2f}' for ms in training + inference)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=TRAINED, default=TRAINED)
    parser.add_argument("--rounds", type=int, default=21, help="turns that each model gets")
    parser.add_argument("--small", action="store_true", help="a batch of 2, to try the script")
    parser.add_argument("--compiled", action="store_true", help="also train under torch.compile")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not arguments.small:
        sys.exit("The whole batch needs a GPU. --small runs anywhere.")
    print(f"{report.machine()}, transformers {transformers.__version__}. Milliseconds.\n")
    columns = [column for column in COLUMNS if arguments.compiled or column != "Compiled"]
    print(f"| Model | {' | '.join(columns)} |\n| --- |{' ---: |' * len(columns)}")
    for name in arguments.models:
        print_row(name, device, arguments.small, arguments.rounds, arguments.compiled)


if __name__ == "__main__":
    main()
