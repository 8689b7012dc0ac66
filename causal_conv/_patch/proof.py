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

from .retype import plain_class, unwrapped

CONVS = (
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)
_TOLERANCE = 2e-4  # as a share of a tensor's largest element
_RANK = 16
_ONE_AT_A_TIME = threading.Lock()  # a proof borrows the random state
_TORCHS_OWN = set(vars(nn.Module()))
_DATA = (int, float, str, tuple, list, type(None))


class _Projection(nn.Module):
    """Takes the place of a linear layer of any kind and size, at little cost."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.in_features, self.out_features = inputs, outputs
        self.down, self.weight = _room(_RANK, inputs), _room(outputs, _RANK)

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.down.T @ self.weight.T


def _room(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device="meta"))


def miniature(layer: Any, resize: Callable[[int], int]) -> Any:
    """An unpatched copy without hooks or wrappers, whose sizes have gone through `resize`.

    It has all of the layer's other attributes, so an option that we have never heard of is proved
    too. The layer's weights are not read, and may be sharded, offloaded or on the meta device.
    """
    layer = unwrapped(layer)
    if hasattr(layer, "in_features") and hasattr(layer, "out_features"):
        return _Projection(resize(layer.in_features), resize(layer.out_features))
    small: Any = object.__new__(plain_class(layer))
    nn.Module.__init__(small)
    for name, value in (vars(layer) | layer._parameters | layer._buffers).items():
        if isinstance(value, Tensor):
            shape = getattr(value, "ds_shape", value.shape)  # DeepSpeed empties what it shards
            is_weight = name in layer._parameters or (value.is_floating_point() and value.ndim)
            # `from_pretrained` leaves a tensor on the meta device if it is no weight or buffer.
            kept = value if is_weight or value.is_meta else value.cpu()
            setattr(small, name, _room(*map(resize, shape)) if is_weight else kept)
        elif type(value) is int:
            setattr(small, name, resize(value))
        elif isinstance(value, torch.Size) or name == "normalized_shape":
            setattr(small, name, tuple(map(resize, value)))
        elif name not in {*_TORCHS_OWN, "forward"} and (name[0] != "_" or isinstance(value, _DATA)):
            # An LSTM lists its weights, and would write ours into a list that it shared.
            setattr(small, name, value.copy() if type(value) is list else value)
    for name, child in layer._modules.items():
        if name != "parametrizations":
            small.add_module(name, None if child is None else miniature(child, resize))
    if isinstance(small, CONVS):  # its weight may be computed from other tensors
        sizes = (small.out_channels, small.in_channels)
        rows, columns = reversed(sizes) if small.transposed else sizes
        small._parameters.clear()
        small.weight = _room(rows, columns // small.groups, *small.kernel_size)
        small.bias = None if layer.bias is None else _room(small.out_channels)
    return small


def description(small: nn.Module) -> tuple[Any, ...]:
    """Equal for miniatures that one proof serves."""

    def settings(module: nn.Module) -> str:
        values = {k: v for k, v in vars(module).items() if k not in _TORCHS_OWN}
        shown = {
            k: v if isinstance(v, Tensor) else getattr(v, "__dict__", v) for k, v in values.items()
        }
        return repr((shown, [(k, p.shape) for k, p in module.named_parameters(recurse=False)]))

    return tuple((name, type(module), settings(module)) for name, module in small.named_modules())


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
        allowed = _TOLERANCE * original.abs().max().item() if original.numel() else 0
        if mine.shape != original.shape or not torch.allclose(mine, original, 0, allowed):
            raise ArithmeticError(f"results of shape {tuple(original.shape)} differ")
    return their_calls, our_calls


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
