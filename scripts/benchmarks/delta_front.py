"""Times a delta-net layer's own forward, from its projections to its recurrence, and back.

The projections, the recurrence and the output norm are replaced by stand-ins that cost nothing.
What remains is the conv, and the copies, repeats and L2 norms around it.
"""

import statistics
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from . import models
from .harness import traced

TOKENS = (2, 4096)
_STEPS = 8
_HEAD_START = 60_000_000  # cycles of the GPU, in which the host queues all the steps
# These give the decay and beta. They get no tokens, so that nothing runs on their results.
_SCALAR_GATES = ("in_proj_a", "in_proj_b", "in_proj_ba", "a_proj", "b_proj", "forget_gate")


def time_fronts(model: models.Model, device: str, small: bool, rounds: int) -> dict[str, float]:
    """Microseconds for forward and backward, by contender."""
    times, first_keys = {}, []
    for name, file in model.files(device).items():
        torch.manual_seed(0)
        with torch.device(device):
            layer = getattr(file, f"{model.prefix}{model.delta_net}")(model.config(small), 0)
        if name == models.PATCH:
            models.patch(layer, 1)
            layer.is_intact = lambda: True  # or the stand-ins would send it back to its own code
        ends: list[Tensor] = []
        recurrence = next(name for name in models.RECURRENCES if hasattr(file, name))
        with mock.patch.object(file, recurrence, _as_fla(file, ends)):
            step = _without_surroundings(layer.bfloat16(), (1, 64) if small else TOKENS, ends)
            kernels = traced(step)[1]
            if name == models.PATCH and not any("split" in kernel for kernel in kernels):
                sys.exit(f"The patched layer is not fused: it ran {list(kernels)}.")
            first_keys.append(ends[1][:, :, 0].detach().float())
            if not (first_keys[-1] - first_keys[0]).abs().max() <= 0.03:
                sys.exit(f"The keys with {name} are wrong.")
            times[name] = statistics.median(_microseconds(step, device) for _ in range(rounds))
    return times


def _as_fla(file: Any, ends: list[Tensor]) -> Callable[..., Any]:
    """Asks of q, k and v what fla 0.6.2 does, and puts them in `ends`. `patch` takes it for fla."""

    def recurrence(*qkv: Tensor, use_qk_l2norm_in_kernel: bool, **_: Any) -> tuple[Tensor, None]:
        q, k, v = (x.contiguous() for x in qkv)
        ends[:] = (file.l2norm(q), file.l2norm(k), v) if use_qk_l2norm_in_kernel else (q, k, v)
        return v, None

    recurrence.__module__ = "fla"
    sys.modules["fla"] = SimpleNamespace(__version__="0.6.2")  # type: ignore[assignment]
    return recurrence


def _without_surroundings(
    layer: Any, tokens: tuple[int, int], ends: list[Tensor]
) -> Callable[[], None]:
    """Takes the work out of the layer's other modules, and returns a step of what is left."""
    weight = layer.conv1d.weight
    leaves, hidden = [weight], weight.new_empty(*tokens, 0)

    def output_norm(output: Tensor, gate: Tensor) -> Tensor:
        ends.append(gate)
        return output

    for name, child in layer.named_children():
        if name.endswith("norm"):
            child.forward = output_norm
        elif name in ("o_proj", "out_proj", "g_a_proj"):
            child.forward = lambda x: x
        elif name != "conv1d":
            length = 0 if name in _SCALAR_GATES else tokens[1]
            output = weight.new_empty(tokens[0], length, getattr(child, "out_features", 1))
            child.forward = lambda _, output=output: output
            leaves += [output.normal_().requires_grad_()] if length else []

    layer(hidden)
    gradients = [torch.randn_like(end.detach().contiguous()) for end in ends]

    def step() -> None:
        layer(hidden)
        torch.autograd.grad(ends, leaves, gradients)

    return step


def _microseconds(step: Callable[[], None], device: str) -> float:
    if device == "cpu":
        began = time.perf_counter()
        step()
        return (time.perf_counter() - began) * 1e6
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_HEAD_START)
    start.record()
    for _ in range(_STEPS):
        step()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3 / _STEPS
