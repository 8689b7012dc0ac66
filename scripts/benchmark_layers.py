"""Times every distinct convolution of transformers' models beside PyTorch's, worst first.

A layer runs in bf16 and both layouts: forward and backward at a training batch, and forward alone
at batch 1.
"""

import argparse
import math
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from benchmarks import general
from benchmarks.conv_models import MODELS, distinct_layers
from benchmarks.general import Layer
from benchmarks.harness import Row
from benchmarks.survey import LAYERS, exit_status


def kind(layer: Layer) -> str:
    if layer.weight[1] == 1:
        return "depthwise" if layer.groups > 1 else "one input channel"
    return "1x1" if math.prod(layer.weight[2:]) == 1 else "dense"


def describe(layer: Layer) -> str:
    def sizes(values: int | str | tuple[int, ...]) -> str:
        return "x".join(map(str, values)) if isinstance(values, tuple) else str(values)

    options = {"stride": layer.stride, "padding": layer.padding, "dilation": layer.dilation}
    words = [f"{sizes(layer.input)} by {sizes(layer.weight)}"]
    words += [f"{name} {sizes(value)}" for name, value in options.items()]
    return ", ".join(words + ["bias"] * layer.has_bias)


def rows_of(name: str) -> Iterator[Row]:
    model = MODELS[name]
    training, inference = (distinct_layers(model, batch) for batch in (model.batch, 1))
    for use, layers in (("forward", training), ("backward", training), ("batch 1", inference)):
        for layer in layers:
            for layout in ("CF", "CL"):
                workload = partial(general.workload, layer, layout == "CL", use == "backward")
                title = f"{kind(layer)}, {use}: {name} {layout} {describe(layer)}"
                yield Row(title, workload, baseline="PyTorch")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--list", action="store_true", help="name the rows, and run nothing")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results/layers.json"))
    arguments = parser.parse_args()
    if not arguments.list and not torch.cuda.is_available():
        sys.exit("Timing the layers needs a GPU. --list runs anywhere.")
    rows = [row for name in arguments.models for row in rows_of(name)]
    if arguments.list:
        print("\n".join(row.name for row in rows))
        return 0
    return exit_status(LAYERS.run(rows, arguments.out))


if __name__ == "__main__":
    sys.exit(main())
