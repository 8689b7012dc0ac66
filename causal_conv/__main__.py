"""`python -m causal_conv`: describes this install, checks it on its device, and times it."""

import argparse
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import causal_conv

from . import reference
from ._diagnosis import why_the_gpu_is_unusable
from ._runtime.extension import _C

WIDTH = 4
Call = Callable[[], tuple[Tensor, ...]]


def torch_prefill(x: Tensor, weight: Tensor, bias: Tensor, activation: str) -> Tensor:
    y = F.conv1d(x, weight[:, None], bias, padding=WIDTH - 1, groups=x.shape[1])
    return F.silu(y[..., : x.shape[2]])


def torch_decode(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor, activation: str) -> Tensor:
    """By a product and a sum, because F.conv1d over the window takes several times as long."""
    state.copy_(torch.cat([state[..., 1:], x[..., None]], dim=2))
    return F.silu((state * weight).sum(2) + bias)


def make_calls(
    fn: Callable[..., Any], update: Callable[..., Any], tensors: list[Tensor]
) -> dict[str, Call]:
    x, dy, weight, bias, state = (tensor.clone() for tensor in tensors)
    token = x[..., 0].contiguous()
    calls: dict[str, Call] = {}
    for layout, given in (("channels-last", x), ("channels-first", x.contiguous())):
        leaves = [tensor.detach().requires_grad_() for tensor in (given, weight, bias)]
        incoming = torch.empty_like(given).copy_(dy)

        def prefill(given: Tensor = given) -> tuple[Tensor, ...]:
            return (fn(given, weight, bias, activation="silu"),)

        def train(leaves: list[Tensor] = leaves, dy: Tensor = incoming) -> tuple[Tensor, ...]:
            return torch.autograd.grad(fn(*leaves, activation="silu"), leaves, dy)

        calls[f"prefill, {layout}"], calls[f"with backward, {layout}"] = prefill, train
    calls["decode"] = lambda: (update(token, state, weight, bias, activation="silu"), state)
    return calls


def agree(got: Tensor, expected: Tensor) -> bool:
    """Within bfloat16's rounding of each element, and fp32's of the sums behind it."""
    got, expected = got.double(), expected.double()
    return torch.allclose(got, expected, rtol=2**-6, atol=2**-16 * expected.abs().max().item())


def microseconds(call: Call, device: torch.device, seconds: float = 0.1) -> float:
    def finish() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    call()
    start, count = finish(), 0
    while count == 0 or time.perf_counter() - start < seconds:
        call()
        count += 1
    return (finish() - start) / count * 1e6


def describe_build() -> None:
    print(f"causal_conv {causal_conv.__version__} on torch {torch.__version__}")
    kernels = "CPU only" if _C.backend == "cpu" else f"CPU and {_C.backend} {_C.architectures}"
    print(f"build:  {kernels.strip()} ({_C.compiler})")
    usable = ", ".join(_C.cpu_instruction_sets())
    print(f"cpu:    {_C.cpu_instruction_set()} kernels (this processor runs {usable})")


def describe(device: torch.device) -> None:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        architecture = gpu.gcnArchName if torch.version.hip else f"{gpu.major}.{gpu.minor}"
        print(f"device: {gpu.name}, architecture {architecture}")
    else:
        print(f"device: {device}, {torch.get_num_threads()} threads")


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m causal_conv", description=__doc__)
    parser.add_argument("--device", type=torch.device, help="by default the GPU, if there is one")
    asked = parser.parse_args(arguments).device
    describe_build()
    if (asked is None or asked.type == "cuda") and (reason := why_the_gpu_is_unusable(asked)):
        print(f"\n{reason}\nTo check the CPU alone: python -m causal_conv --device cpu")
        return 1
    device = asked or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    describe(device)

    batch, dim, seqlen = (4, 4096, 2047) if device.type == "cuda" else (2, 256, 511)
    print(f"\nbfloat16, (batch, dim, seqlen) = {batch, dim, seqlen}, width {WIDTH}, bias and SiLU")
    torch.manual_seed(0)
    shapes = [(batch, seqlen, dim), (batch, seqlen, dim), (dim, WIDTH), (dim,), (batch, dim, WIDTH)]
    tensors = [torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in shapes]
    tensors[:2] = tensors[0].mT, tensors[1].mT
    ours = make_calls(causal_conv.causal_conv1d_fn, causal_conv.causal_conv1d_update, tensors)
    references = make_calls(reference.causal_conv1d_fn, reference.causal_conv1d_update, tensors)
    pytorch = make_calls(torch_prefill, torch_decode, tensors)

    print(f"{'eager call':<30}{'check':>9}{'ours, us':>11}{'PyTorch, us':>13}")
    all_right = True
    for name, call in ours.items():
        right = all(agree(*pair) for pair in zip(call(), references[name](), strict=True))
        all_right &= right
        times = microseconds(call, device), microseconds(pytorch[name], device)
        print(f"{name:<30}{'ok' if right else 'MISMATCH':>9}{times[0]:>11.1f}{times[1]:>13.1f}")
    return 0 if all_right else 1


if __name__ == "__main__":
    sys.exit(main())
