"""Finds the convolutions and the other modules inside a layer."""

from collections.abc import Iterable
from typing import Any

from torch import nn

CONVS = (
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)


def convs_in(layer: nn.Module) -> list[Any]:
    return [module for module in layer.modules() if isinstance(module, CONVS)]


def is_filter(module: Any) -> bool:
    """Whether it is a convolution of any library, wrapped or not."""
    return hasattr(unwrapped(module), "kernel_size")


def unwrapped(module: Any) -> Any:
    """The module itself, where PEFT has put a wrapper in its place."""
    for name in ("base_layer", "original_module"):
        if name in getattr(module, "_modules", ()):
            return unwrapped(module._modules[name])
    return module


def modules_under(layer: nn.Module, paths: Iterable[str]) -> list[nn.Module]:
    """The modules at these dotted paths, and all inside them."""
    starts = tuple(f"{path}." for path in paths)
    modules = layer.named_modules() if starts else ()
    return [module for name, module in modules if f"{name}.".startswith(starts)]
