"""Puts our `_conv_forward` in the place of torch's, in its convolution modules and subclasses."""

import functools
import math
from typing import Any

import torch
from torch.nn.modules.lazy import LazyModuleMixin

from .._general.modules import TORCH_MODULES, is_replaced_in_torch
from ..nn._conv import Conv1d, Conv2d, Conv3d, ShownAsOurs
from .bytecode import ends_in
from .retype import own_class, plain_class, retype, runs_own_methods

_OURS = {torch.nn.Conv1d: Conv1d, torch.nn.Conv2d: Conv2d, torch.nn.Conv3d: Conv3d}
_TRANSPOSED = (torch.nn.ConvTranspose1d, torch.nn.ConvTranspose2d, torch.nn.ConvTranspose3d)
# It tells a patched module from one that was built as ours, and travels with a copy or a pickle.
_MARK = "_causal_conv_patched"


class _PatchedSubclass(ShownAsOurs):
    """Mixed in ahead of a subclass of torch's module, while ours goes in behind it."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Pickle cannot find a class made at run time by its name.
        return new_patched, (plain_class(self),), self.__getstate__()  # type: ignore[attr-defined]


def is_filter(module: Any) -> bool:
    return isinstance(module, tuple(_OURS))


def is_on_torch(module: Any) -> bool:
    """Whether `module` is a convolution, and not yet ours."""
    is_ours = isinstance(module, tuple(_OURS.values()))
    return (is_filter(module) or isinstance(module, _TRANSPOSED)) and not is_ours


def obstacle(module: Any, dense: bool, pointwise: bool) -> str | None:
    """Why this convolution is not one to take, or None if it is."""
    if isinstance(module, _TRANSPOSED):
        return "it is transposed"
    if isinstance(module, LazyModuleMixin):
        return "it is lazy: call it once, and patch again"
    rank = next(rank for rank, base in TORCH_MODULES.items() if isinstance(module, base))
    if is_replaced_in_torch(rank):
        return f"torch's Conv{rank}d._conv_forward or F.conv{rank}d has been replaced"
    if not runs_own_methods(module, ("forward", "_conv_forward")):
        return "its forward or _conv_forward has been replaced"
    if not ends_in(own_class(module), TORCH_MODULES[rank], "_conv_forward"):
        return "its forward is not seen to end in torch's _conv_forward"
    # Reading a parametrised weight would run its parametrisation, which may change its state.
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    if weight is not None and not weight.is_floating_point():
        return f"its weight is {weight.dtype}"
    if module.in_channels == module.groups:
        return None
    if math.prod(module.kernel_size) == 1:
        return None if pointwise else "it is a dense 1x1 filter, and pointwise=False"
    return None if dense else "it is dense or grouped, and dense=False"


def switch(module: Any) -> None:
    layer = own_class(module)
    retype(module, layer, _patched_class(layer))
    # fx asks the instance for its `__module__`, to keep torch's modules whole with their hooks.
    vars(module).update({_MARK: True, "__module__": layer.__module__})


def restore(module: Any) -> bool:
    if not vars(module).pop(_MARK, False):
        return False
    vars(module).pop("__module__", None)
    retype(module, own_class(module), plain_class(module))
    return True


def new_patched(layer: Any) -> Any:
    """An empty module for pickle to fill."""
    return object.__new__(_patched_class(layer))


@functools.cache
def _patched_class(layer: Any) -> Any:
    ours = next(ours for theirs, ours in _OURS.items() if issubclass(layer, theirs))
    if layer in _OURS:
        return ours
    return type(layer.__name__, (_PatchedSubclass, layer, ours), {"__module__": layer.__module__})
