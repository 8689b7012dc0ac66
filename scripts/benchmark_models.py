"""Times transformers' models, with random weights and in bf16, on each convolution.

A training step is forward and backward, and a decode step is one token of one sequence in eager
mode. Contenders take turns, so that a drift of the clock hits all alike. For a delta net it first
times the conv and its surroundings in one layer.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from benchmarks import delta_front, report
from benchmarks.models import MODELS, PATCH, Model, patch
from torch import Tensor

PROMPT_TOKENS, DECODE_STEPS = 128, 16
_COMPILED = ", compiled"


def build_models(model: Model, device: str, small: bool, compiled: bool) -> dict[str, Any]:
    config, models, files = model.config(small), {}, model.files(device)
    if compiled:
        torch._dynamo.config.recompile_limit = 64  # All layers of all models share one function.
        files |= {name + _COMPILED: files[name] for name in ("no package", PATCH)}
    for name, file in files.items():
        torch.manual_seed(0)
        with torch.device(device):
            models[name] = getattr(file, f"{model.prefix}ForCausalLM")(config).bfloat16()
        if name.startswith(PATCH):
            patch(models[name], sum(kind != "full_attention" for kind in config.layer_types))
        for layer in models[name].model.layers if name.endswith(_COMPILED) else ():
            layer.compile(dynamic=False)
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
    elapsed = clock() - start
    first = next(module for module in model.modules() if isinstance(module, torch.nn.Conv1d))
    gradient: Any = first.weight.grad
    return elapsed, gradient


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


def print_fronts(names: list[str], device: str, small: bool, rounds: int) -> None:
    contenders = list(MODELS[names[0]].files(device))
    print("\nThe conv and its surroundings in one layer, forward and backward. Microseconds.\n")
    print(f"| Layer | {' | '.join(contenders)} |\n| --- |{' ---: |' * len(contenders)}")
    for name in names:
        times = delta_front.time_fronts(MODELS[name], device, small, rounds)
        print(f"| {name} | {' | '.join(f'{us:.0f}' for us in times.values())} |", flush=True)


def print_steps(name: str, device: str, small: bool, rounds: int, compiled: bool) -> None:
    models = build_models(MODELS[name], device, small, compiled)
    shape = (1, PROMPT_TOKENS) if small else MODELS[name].tokens
    ids = torch.randint(models[PATCH].config.vocab_size, shape, device=device)
    training = medians(partial(train, ids=ids), models, rounds)
    eager = {key: model for key, model in models.items() if not key.endswith(_COMPILED)}
    decoding = medians(partial(decode, ids=ids), eager, 4 * rounds)  # the host is noisy
    print(f"\n{name}, training on {shape[0]} x {shape[1]} tokens. Milliseconds.\n")
    print("| Convolution | Training step | Decode step |\n| --- | ---: | ---: |")
    for contender in models:
        step = f"{decoding[contender]:.2f}" if contender in eager else ""
        print(f"| {contender} | {training[contender]:.1f} | {step} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=tuple(MODELS))
    parser.add_argument("--rounds", type=int, default=5, help="turns that each contender gets")
    parser.add_argument("--small", action="store_true", help="toy models, to try the script")
    parser.add_argument(
        "--compiled", action="store_true", help="also train with each layer under torch.compile"
    )
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not arguments.small:
        sys.exit("The whole model needs a GPU with 80 GB. --small runs anywhere.")
    transformers.logging.set_verbosity_error()  # it would advise against each slow contender
    print(f"{report.machine()}, transformers {transformers.__version__}.", flush=True)
    if delta_nets := [name for name in arguments.models if MODELS[name].delta_net]:
        print_fronts(delta_nets, device, arguments.small, arguments.rounds)
    for name in arguments.models:
        print_steps(name, device, arguments.small, arguments.rounds, arguments.compiled)


if __name__ == "__main__":
    main()
