"""Switches torch's convolution modules and their subclasses to our kernels.

Ours takes the place of torch's `_conv_forward`, or of the `forward` of a transposed module.
"""

import functools
from typing import Any

from torch.nn.modules.lazy import LazyModuleMixin

from .._general.modules import is_replaced_in_torch
from ..nn import _conv
from ..nn._conv import ShownAsOurs
from .bytecode import ends_in
from .children import CONVS
from .retype import own_class, plain_class, retype, runs_own_methods

_OURS = {theirs: getattr(_conv, theirs.__name__) for theirs in CONVS}
# It tells a patched module from one that was built as ours, and travels with a copy or a pickle.
_MARK = "_causal_conv_patched"


class _PatchedSubclass(ShownAsOurs):
    """Mixed in ahead of a subclass of torch's module, while ours goes in behind it."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Pickle cannot find a class made at run time by its name.
        return new_patched, (plain_class(self),), self.__getstate__()  # type: ignore[attr-defined]


def is_on_torch(module: Any) -> bool:
    """Whether `module` is a convolution, and not yet ours."""
    return isinstance(module, CONVS) and not isinstance(module, ShownAsOurs)


def obstacle(module: Any, dense: bool, pointwise: bool) -> str | None:
    """Why this convolution is not one to take, or None if it is."""
    if isinstance(module, LazyModuleMixin):
        return "it is lazy: call it once, and patch again"
    layer, base = own_class(module), next(base for base in CONVS if isinstance(module, base))
    rank, transposed = int(base.__name__[-2]), module.transposed
    method = "forward" if transposed else "_conv_forward"
    if is_replaced_in_torch(rank, transposed):
        return f"torch's {base.__name__}.{method}, or the function that it calls, has been replaced"
    if not runs_own_methods(module, ("forward", method)):
        return "its forward or _conv_forward has been replaced"
    if not ends_in(layer, base, method):
        return f"its forward is not seen to end in torch's {method}, by way of super() or self"
    # Reading a parametrised weight would run its parametrisation, which may change its state.
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    if weight is not None and not weight.is_floating_point():
        return f"its weight is {weight.dtype}"
    if transposed and not dense:
        return "it is transposed, and dense=False"
    if module.in_channels == module.groups:
        is_left = module.groups > 1 and not dense and _reads_each_input_once(module, rank)
        return "its stride is as large as its filter, and dense=False" if is_left else None
    if module.kernel_size in (1, (1,) * rank):  # a subclass may store the number it was given
        return None if pointwise else "it is a dense 1x1 filter, and pointwise=False"
    return None if dense else "it is dense or grouped, and dense=False"


def _reads_each_input_once(module: Any, rank: int) -> bool:
    """Our depthwise kernels gain by reusing inputs, and lost by 2.6 times on such a layer."""
    taps, stride = (
        (sizes,) * rank if isinstance(sizes, int) else sizes
        for sizes in (module.kernel_size, module.stride)
    )
    return max(stride) > 1 and all(step >= n for step, n in zip(stride, taps, strict=False))


def switch(module: Any) -> None:
    layer = own_class(module)
    retype(module, _patched_class(layer))
    # fx asks the instance for its `__module__`, to keep torch's modules whole with their hooks.
    vars(module).update({_MARK: True, "__module__": layer.__module__})


def restore(module: Any) -> bool:
    if not vars(module).pop(_MARK, False):
        return False
    vars(module).pop("__module__", None)
    retype(module, plain_class(module))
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
