"""Puts our functions in the place of an engine's, and says so."""

import importlib
import logging
import sys
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType

import torch

from .._runtime.extension import HAS_GPU_KERNELS
from ._adapt import Function, UnknownRelease, adapt, named_parameters

# By the dotted name of what it replaces. A part returns each name that it has rebound, or raises
# before it has changed anything.
Parts = dict[str, Callable[[], list[str]]]


def install_parts(engine: str, parts: Parts) -> list[str]:
    """Tries each part, whatever becomes of the others, and logs the outcome in one line."""
    importlib.import_module(engine)  # An absent engine is the caller's error, so it raises.
    if (device := _unserved_device()) is not None:
        _tell(engine, f"replaced nothing: this build has no kernels for {device}")
        return []
    replaced, left = [], ""
    for name, part in parts.items():
        try:
            replaced += part()
        except Exception as error:  # The engine can serve without us, so we never stop it.
            reason = error if isinstance(error, UnknownRelease) else repr(error)
            left += f". It left {name}: {reason}"
    if replaced or left:
        _tell(engine, f"replaced {', '.join(replaced) or 'nothing'}{left}")
    return replaced


def _tell(engine: str, text: str) -> None:
    # Both engines load their plugins before they set logging up, when only warnings are shown.
    logging.getLogger(f"{engine}.causal_conv").warning("causal_conv %s", text)


def _unserved_device() -> str | None:
    """The kind of accelerator that the engine will use, if we have no kernels for it."""
    # Neither call starts a driver, which would break a process that has yet to fork.
    device = torch.accelerator.current_accelerator()
    if device is None or (
        device.type == "cuda" and (HAS_GPU_KERNELS or torch.cuda.device_count() == 0)
    ):
        return None
    return device.type


def function_parts(module: str, **ours: Function) -> Parts:
    return {f"{module}.{name}": partial(_replace, module, name, ours[name]) for name in ours}


def _replace(module: str, name: str, ours: Function) -> list[str]:
    theirs = getattr(importlib.import_module(module), name)
    if ours in (theirs, getattr(theirs, "runs", None)):
        return []
    known = named_parameters(ours)
    for p in named_parameters(theirs).values():
        if p.name not in known and p.default is p.empty:
            raise UnknownRelease(f"it requires {p.name}, which we do not know")
        if p.name in known and p.default not in (p.empty, known[p.name].default):
            raise UnknownRelease(f"the default of {p.name} has become {p.default!r}")

    @cache  # one line for each parameter
    def hand_back(parameter: str) -> Function:
        text = f"does not know {parameter}, so calls that set it run the engine's {module}.{name}"
        _tell(module.partition(".")[0], text)
        return theirs  # type: ignore[no-any-return]

    return _rebind(theirs, adapt(ours, theirs, hand_back))


def _rebind(old: Function, new: Function) -> list[str]:
    """Replaces a function under every name that a loaded module has for it."""
    rebound = []
    for module_name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType):
            # A lazy module would load itself at any ordinary look at its attributes.
            names = ModuleType.__getattribute__(module, "__dict__")
            for name in [name for name, value in list(names.items()) if value is old]:
                names[name] = new
                rebound.append(f"{module_name}.{name}")
    return sorted(rebound)
