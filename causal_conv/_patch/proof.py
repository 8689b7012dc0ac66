"""Runs a layer's own method and an adapter's on tiny copies, and compares what they give."""

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_TOLERANCE = 2e-4  # as a share of a tensor's largest element
_ONE_AT_A_TIME = threading.Lock()  # a proof borrows the random state


def in_isolation(function: Callable[..., Any], *arguments: Any) -> Any:
    """A new thread has none of the caller's autocast, default device, or torch's other modes."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


@contextmanager
def exact_and_seeded() -> Iterator[None]:
    """Borrows the CPU's random state and the precision of its products, and puts them back."""
    products: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    with _ONE_AT_A_TIME, torch.random.fork_rng(devices=[]), ExitStack() as undo:
        if products.fp32_precision in ("bf16", "tf32"):
            undo.callback(setattr, products, "fp32_precision", products.fp32_precision)
            products.fp32_precision = "ieee"
        torch.default_generator.manual_seed(0)
        yield


class _OwnNumbers(TorchFunctionMode):
    """Draws in fp32 from a generator of its own, since other threads may draw from torch's."""

    def __init__(self) -> None:
        self.generator = torch.Generator().manual_seed(0)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.randn, torch.rand):
            kwargs = {"dtype": torch.float32, **kwargs, "generator": self.generator}
        return function(*args, **kwargs)


def compare(theirs: nn.Module, ours: nn.Module, trial: Any) -> tuple[Counter[str], Counter[str]]:
    """Raises unless two miniatures agree, and returns how often each called each descendant."""
    with exact_and_seeded(), _OwnNumbers():
        expected, their_calls = _observe(theirs, trial)
    with exact_and_seeded(), _OwnNumbers():
        got, our_calls = _observe(ours, trial)
    for mine, original in zip(got, expected, strict=True):
        if not is_close(mine, original):
            raise ArithmeticError(f"results of shape {tuple(original.shape)} differ")
    return their_calls, our_calls


def is_close(got: Tensor, expected: Tensor) -> bool:
    allowed = _TOLERANCE * expected.abs().max().item() if expected.numel() else 0
    return got.shape == expected.shape and torch.allclose(got, expected, 0, allowed)


def _observe(layer: nn.Module, trial: Any) -> tuple[list[Tensor], Counter[str]]:
    for module in layer.modules():
        for name, room in list(module.named_parameters(recurse=False)):
            shape, fan_in = room.shape, room.shape[1:].numel()
            values = torch.randn(shape) / fan_in**0.5 if fan_in > 1 else 1 - 0.8 * torch.rand(shape)
            module._parameters[name] = nn.Parameter(values)  # accelerate may intercept `setattr`
    weights, calls = list(layer.parameters()), Counter[str]()
    first = next(_tensors(next(trial(layer.train()))))
    loss = (first * torch.randn(first.shape)).sum()
    gradients = torch.autograd.grad(loss, weights, materialize_grads=True) if weights else ()
    for name, module in itertools.islice(layer.named_modules(), 1, None):
        module.register_forward_pre_hook(lambda *_, name=name: calls.update([name]))
    with torch.no_grad():
        results = itertools.chain([first, gradients], trial(layer.eval()))
        return [
            t.to(torch.float32, copy=True) for result in results for t in _tensors(result)
        ], calls


def _tensors(nest: Any) -> Iterator[Tensor]:
    """Any other leaf, such as None or a counter, becomes the characters of its `repr`."""
    if isinstance(nest, (list, tuple, dict)):
        for item in nest.values() if isinstance(nest, dict) else nest:
            yield from _tensors(item)
    else:
        yield nest if isinstance(nest, Tensor) else torch.tensor([*map(ord, repr(nest))])
