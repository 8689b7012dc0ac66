"""Switches the modules of a built model to our kernels, and back.

Nothing here imports transformers: its layers are known by their source.
"""

import logging
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from . import conv, delta_net, inkling, lfm2, mixer, packing, qwen4, source  # noqa: F401

__all__ = ["patch", "unpatch"]


def patch(
    model: Module,
    *,
    dense: bool = False,
    pointwise: bool = True,
    include: Callable[[str, Module], bool] | None = None,
) -> list[str]:
    """Switches `model` to our kernels in place, and returns the names of the modules changed.

    It takes transformers' gated, delta-net and other short convolution layers, and torch's own
    Conv1d, Conv2d and Conv3d where they have one input channel a group or a 1x1 filter.

    Parameters, hooks and the state dict stay as they are. A layer that is not recognised is left
    alone, and one log line says so. Neither it nor a module that is patched already is listed.

    Args:
        dense: take the other convolutions too: the same numbers in every process, at times slower
            than cuDNN.
        pointwise: whether to take dense 1x1 filters.
        include: take only the modules for which `include(name, module)` is true.
    """
    modules = _named_modules(model)
    never_called = {child for _, module in modules for child in _bypassed_filters(module)}
    wanted = [(name, module) for name, module in modules if not include or include(name, module)]
    changed = [
        name
        for name, module in wanted
        if module not in never_called
        and (mixer.switch(module) or conv.switch(module, dense, pointwise))
    ]
    unfused = {module for _, module in modules if _is_unfused(module)}
    packing.install(model, unfused)
    _report([(name, module) for name, module in wanted if module in unfused])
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


def _report(unrecognised: list[tuple[str, Module]]) -> None:
    if unrecognised:
        kinds = ", ".join(dict.fromkeys(type(module).__name__ for _, module in unrecognised))
        logging.getLogger("causal_conv").warning(
            "causal_conv: patch left alone %d layer(s) that it does not recognise (%s), first %r",
            len(unrecognised),
            kinds,
            unrecognised[0][0],
        )
