"""Copies of a layer that never read its weights: a tiny one, and one with other children."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .children import CONVS, unwrapped
from .retype import plain_class

_RANK = 16  # of a `_Projection`
_TORCHS_OWN = set(vars(nn.Module()))
_DATA = (int, float, str, tuple, list, type(None))


def shallow_copy(module: nn.Module, children: dict[str, Any]) -> Any:
    """It shares all else with `module`. `copy.copy` refuses a parametrised module."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), _modules=children, _compiled_call_impl=None)
    return copy


class _Projection(nn.Module):
    """Takes the place of a linear layer of any kind and size, at little cost."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.in_features, self.out_features = inputs, outputs
        self.down, self.weight = _room(_RANK, inputs), _room(outputs, _RANK)

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.down.T @ self.weight.T


def _room(*shape: int) -> nn.Parameter:
    """A parameter without values. The proof puts random ones in its place."""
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
