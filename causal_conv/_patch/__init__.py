"""Switches the modules of a built model to our kernels, and back.

Nothing here imports transformers: its layers are known by their source.
"""

import logging
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from . import conv, delta_net, inkling, lfm2, mixer, packing, qwen4, source  # noqa: F401

__all__ = ["patch", "unpatch"]

_log = logging.getLogger("causal_conv")
_NOT_INCLUDED = "include is false for it"


def patch(
    model: Module,
    *,
    dense: bool = False,
    pointwise: bool = True,
    include: Callable[[str, Module], bool] | None = None,
) -> list[str]:
    """Switches `model` to our kernels in place, and returns the names of the modules changed.

    It takes transformers' gated, delta-net and other short convolution layers, and torch's Conv1d,
    Conv2d and Conv3d where they have one input channel a group or a 1x1 filter. Those may be
    parametrised, or of a subclass that ends in torch's `_conv_forward`.

    Parameters, hooks and the state dict stay as they are. The logger "causal_conv" gives the reason
    for each convolution that is left, at level INFO, and warns of layers that are not recognised.
    Neither these nor modules that are patched already are listed.

    Args:
        dense: take the other convolutions too: the same numbers in every process, at times slower
            than cuDNN.
        pointwise: whether to take dense 1x1 filters.
        include: take only the modules for which `include(name, module)` is true.
    """
    modules = _named_modules(model)
    wanted = [(name, module) for name, module in modules if not include or include(name, module)]
    included = {module for _, module in wanted}
    fused = {module for _, module in wanted if mixer.switch(module)}
    read_only = {child for _, module in modules for child in _bypassed_filters(module)}
    changed = []
    for name, module in modules:
        if module in fused:
            changed.append(name)
        elif conv.is_on_torch(module) and module not in read_only:
            is_included = module in included
            reason = conv.obstacle(module, dense, pointwise) if is_included else _NOT_INCLUDED
            if reason is None:
                conv.switch(module)
                changed.append(name)
            else:
                _log.info("causal_conv: patch left %r to torch: %s", name, reason)
    unfused = {module for _, module in modules if _is_unfused(module)}
    packing.install(model, unfused)
    _report(modules, unfused, included)
    return changed


def unpatch(model: Module) -> list[str]:
    """Undoes `patch` in place, and returns the names of the modules changed."""
    modules = _named_modules(model)
    packing.uninstall(model)
    return [name for name, module in modules if mixer.restore(module) or conv.restore(module)]


def _named_modules(model: Module) -> list[tuple[str, Module]]:
    if not isinstance(model, Module):
        raise TypeError(f"causal_conv: model must be a torch.nn.Module, got {type(model).__name__}")
    return list(model.named_modules())


def _bypassed_filters(module: Any) -> list[Module]:
    """The convolutions whose parameters `module` reads, and which it never calls."""
    if isinstance(module, mixer.Mixer):
        return [getattr(module, module.filter_name)]
    filters = {name: child for name, child in module.named_children() if conv.is_filter(child)}
    bypassed = source.bypassed_children(module.__class__) if filters else ()
    return [child for name, child in filters.items() if name in bypassed]


def _is_unfused(module: Module) -> bool:
    return not isinstance(module, mixer.Mixer) and bool(_bypassed_filters(module))


def _report(modules: list[tuple[str, Module]], unfused: set[Module], included: set[Module]) -> None:
    """One line for the layers that only read their filters: a warning, if any was wanted."""
    if not unfused:
        return
    level = logging.WARNING if unfused & included else logging.INFO
    layers = [(name, module) for name, module in modules if module in unfused]
    unknown = [(name, module) for name, module in layers if module in included]
    message = f"causal_conv: patch left alone {len(layers)} layer(s) that include is false for"
    if unknown:
        kinds = ", ".join(dict.fromkeys(type(module).__name__ for _, module in unknown))
        message = (
            f"causal_conv: patch left alone {len(unknown)} layer(s) that it does not recognise "
            f"({kinds}), first {unknown[0][0]!r}. One that imports causal_conv1d, as Mamba's does, "
            "needs only the stand-in package"
        )
    if _log.isEnabledFor(logging.INFO):
        filters = {child for _, module in layers for child in _bypassed_filters(module)}
        names = ", ".join(repr(name) for name, module in modules if module in filters)
        message += f". It left these convolutions, which are read but never called: {names}"
    _log.log(level, message)
