"""Puts our functions in the place of an engine's, where it is certain that they fit."""

import importlib
import inspect
import logging
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import torch

from .._runtime.extension import HAS_GPU_KERNELS

Functions = Mapping[str, Callable[..., Any]]  # ours, by the engine's names


class UnknownRelease(Exception):
    """The engine is not as we know it. The message says how."""


def install_parts(engine: str, *parts: Callable[[], list[str]]) -> list[str]:
    """Runs the parts in order until one stands down, and logs the outcome in one line.

    A part returns the names that it replaced, or raises UnknownRelease before it changes anything.
    """
    importlib.import_module(engine)  # An absent engine is the caller's error, so it raises.
    log = logging.getLogger(f"{engine}.causal_conv")  # The engine shows its own loggers' lines.
    if (device := _unserved_device()) is not None:
        log.warning("causal_conv stands down: this build has no kernels for %s", device)
        return []
    replaced: list[str] = []
    try:
        for part in parts:
            replaced += part()
    except UnknownRelease as reason:
        done = ", ".join(replaced) or "nothing"
        log.warning("causal_conv stands down: %s. It replaced %s", reason, done)
    else:
        if replaced:
            log.info("causal_conv replaced %s", ", ".join(replaced))
    return replaced


def _unserved_device() -> str | None:
    """The kind of accelerator that the engine will use, if we have no kernels for it."""
    # Neither call starts a driver, which would break a process that has yet to fork.
    device = torch.accelerator.current_accelerator()
    if device is None or (
        device.type == "cuda" and (HAS_GPU_KERNELS or torch.cuda.device_count() == 0)
    ):
        return None
    return device.type


def import_known(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The module is there, and one of its own dependencies is not.
        raise UnknownRelease(f"{name} is missing") from None


def replace_functions(module_name: str, ours: Functions) -> list[str]:
    """Replaces all of them or none, under every name that a loaded module has for them."""
    module = import_known(module_name)
    theirs = {name: getattr(module, name, None) for name in ours}
    for name, function in theirs.items():
        if not callable(function) or _parameters(function) != _parameters(ours[name]):
            raise UnknownRelease(f"{module_name}.{name} has a signature that we do not know")
    replacements = {id(theirs[name]): ours[name] for name in ours if theirs[name] is not ours[name]}
    replaced = []
    for holder_name, holder in list(sys.modules.items()):
        if issubclass(type(holder), ModuleType):
            # A lazy module would load itself at any ordinary look at its attributes.
            names = ModuleType.__getattribute__(holder, "__dict__")
            for name in [name for name, value in list(names.items()) if id(value) in replacements]:
                names[name] = replacements[id(names[name])]
                replaced.append(f"{holder_name}.{name}")
    return sorted(replaced)


def _parameters(function: Callable[..., Any]) -> list[tuple[Any, ...]]:
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
