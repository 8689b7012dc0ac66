"""Times a whole LFM2-1.2B-shaped transformers model, with random weights, on each convolution.

A training step is forward and backward on 4 x 4096 tokens in bf16, and a decode step is one token
of one sequence in eager mode. Contenders take turns, so that a drift of the clock hits all alike.
"""

import argparse
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from benchmarks import peers, report
from torch import Tensor

import causal_conv

MODEL_FILE = "transformers.models.lfm2.modeling_lfm2"
LAYERS = ["full_attention" if i in (2, 5, 8, 10, 12, 14) else "conv" for i in range(16)]
FULL_SIZE = {"hidden_size": 2048, "intermediate_size": 12288, "vocab_size": 65536}
SMALL = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 256}
PROMPT_TOKENS, DECODE_STEPS = 128, 16


def bound_to(package: Any) -> Any:
    """A fresh import of the model's file, which finds `package` as causal_conv1d, or nothing."""
    found: Any = importlib.util.find_spec(MODEL_FILE)
    spec: Any = importlib.util.spec_from_file_location(f"{MODEL_FILE}_{id(package)}", found.origin)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.modules["causal_conv1d"] = package
    spec.loader.exec_module(module)
    return module


def build_models(sizes: dict[str, Any], device: str) -> dict[str, Any]:
    original = peers.causal_conv1d() if device == "cuda" else None
    files = {"no package": bound_to(None)}
    if original:
        files["causal-conv1d"] = bound_to(original)
    files |= {"compat": bound_to(causal_conv), "patch": importlib.import_module(MODEL_FILE)}
    config = transformers.Lfm2Config(
        **sizes, num_hidden_layers=len(LAYERS), layer_types=LAYERS, num_key_value_heads=8
    )
    models = {}
    for name, file in files.items():
        torch.manual_seed(0)
        with torch.device(device):
            models[name] = file.Lfm2ForCausalLM(config).bfloat16()
    if len(causal_conv.patch(models["patch"])) != LAYERS.count("conv"):
        sys.exit(f"patch does not recognise the layers of transformers {transformers.__version__}")
    return models


def clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() * 1e3


def train(model: Any, ids: Tensor) -> tuple[float, Tensor]:
    """Milliseconds a step, and the gradient of the first filter."""
    model.train().zero_grad()
    start = clock()
    model(ids, labels=ids, use_cache=False).loss.backward()
    return clock() - start, model.model.layers[0].conv.conv.weight.grad


@torch.inference_mode()
def decode(model: Any, ids: Tensor) -> tuple[float, Tensor]:
    """Milliseconds a token, and the last logits."""
    cache = transformers.DynamicCache(config=model.config)
    model.eval()(ids[:1, :PROMPT_TOKENS], past_key_values=cache)
    start = clock()
    for token in ids[:1, :DECODE_STEPS].split(1, dim=1):
        logits = model(token, past_key_values=cache).logits
    return (clock() - start) / DECODE_STEPS, logits


def medians(
    step: Callable[[Any], tuple[float, Tensor]], models: dict[str, Any], rounds: int
) -> dict[str, float]:
    results = {name: step(model)[1].float() for name, model in models.items()}
    expected = results["no package"]
    for name, result in results.items():
        if not (result - expected).abs().max() <= 0.1 * expected.abs().max():
            sys.exit(f"The results with {name} are wrong.")
    times = [[step(model)[0] for model in models.values()] for _ in range(rounds)]
    return dict(zip(models, map(statistics.median, zip(*times, strict=True)), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="turns that each contender gets")
    parser.add_argument("--small", action="store_true", help="a toy model, to try the script")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not arguments.small:
        sys.exit("The whole model needs a GPU with 80 GB. --small runs anywhere.")
    sizes, shape = (SMALL, (1, PROMPT_TOKENS)) if arguments.small else (FULL_SIZE, (4, 4096))
    models = build_models(sizes, device)
    ids = torch.randint(sizes["vocab_size"], shape, device=device)
    training = medians(partial(train, ids=ids), models, arguments.rounds)
    decoding = medians(partial(decode, ids=ids), models, 4 * arguments.rounds)  # the host is noisy

    print(f"{report.machine()}, transformers {transformers.__version__}. Milliseconds.\n")
    print("| Convolution | Training step | Decode step |\n| --- | ---: | ---: |")
    for name in models:
        print(f"| {name} | {training[name]:.1f} | {decoding[name]:.2f} |")


if __name__ == "__main__":
    main()
