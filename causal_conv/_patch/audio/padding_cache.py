"""The cache in which Mimi's encoder and its relatives keep each convolution's last inputs."""

import inspect
import sys
from typing import Any

from torch import Tensor

from ..._dense import routes
from ..._dense.arguments import DenseArguments
from ..bytecode import is_from
from .stack import Stack

_STARTS = {"constant": "zeros", "replicate": "replicate"}


class CachedStack(Stack):
    """Reads and writes the cache's list itself, since the cache's `update` waits for the GPU."""

    has_states = True

    def __init__(self, dense: bool, cache: Any) -> None:
        super().__init__(dense)
        self.cache = cache

    def launch(self, a: DenseArguments, padder: Any) -> Tensor:
        if not padder.causal:
            raise ValueError("causal_conv: a padding_cache needs causal convolutions")
        index, states, g = padder.layer_idx, self.cache.padding_cache, a.geometry
        start = _STARTS[self.cache.per_layer_padding_mode[index]]
        if start != g.time_border:
            g = g._replace(time_border=start)
        kept = g.padding[0]
        a = a._replace(geometry=g, initial_states=states[index] if kept else None, kept=kept)
        y, final = routes.convolve(a, dense=self.dense)
        states[index] = final if kept else a.x.new_empty(*a.x.shape[:2], 0)
        return y


def is_known(cache: Any) -> bool:
    is_own = is_from(getattr(cache, "update", None), "transformers")
    return is_own and all(mode in _STARTS for mode in cache.per_layer_padding_mode)


def empty_cache(layer: Any) -> Any:
    """The library's own cache for a miniature, if that takes one."""
    if "padding_cache" not in inspect.signature(layer.forward).parameters:
        return None
    padders = [module for module in layer.modules() if hasattr(module, "pad_mode")]
    if not all(padder.causal for padder in padders):
        return None
    for index, padder in enumerate(padders):
        padder.layer_idx = index
    file = vars(sys.modules[layer.forward.__module__])
    (kind,) = (value for name, value in file.items() if name.endswith("PaddingCache"))
    return kind(
        num_layers=len(padders),
        per_layer_padding=[padder.padding_total for padder in padders],
        per_layer_padding_mode=[
            p.pad_mode if p.pad_mode in _STARTS else "constant" for p in padders
        ],
        per_layer_in_channels=[padder.in_channels for padder in padders],
    )
