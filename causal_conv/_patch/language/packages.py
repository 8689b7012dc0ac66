"""Whose code a function of a model's file runs: transformers', a package's, or the hub's."""

import functools
import inspect
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ..._runtime.torch_private import constant_when_compiled
from ..bytecode import enclosed, is_from
from ..retype import plain_class

_IN_PYTORCH: set[int] = set()  # threads


@contextmanager
def in_pytorch() -> Iterator[None]:
    """Keeps this thread from packages such as fla, which take no tensors on the CPU.

    transformers' wrappers leave the packages out when they are being exported, so this thread is
    told that it is. Other threads may be running models, and get the true answer.
    """
    from transformers.integrations import hub_kernels

    with ExitStack() as undo:
        for name in {"is_torchdynamo_exporting", "is_torchdynamo_compiling"} & {*vars(hub_kernels)}:
            ask = getattr(hub_kernels, name)
            undo.callback(setattr, hub_kernels, name, ask)
            setattr(hub_kernels, name, lambda ask=ask: _is_in_pytorch() or ask())
        _IN_PYTORCH.add(threading.get_ident())
        undo.callback(_IN_PYTORCH.clear)
        yield


def _is_in_pytorch() -> bool:
    return threading.get_ident() in _IN_PYTORCH


def _choices(function: Any) -> dict[str, Any]:
    """The variables of the wrapper by which transformers picks a package's code, if this is one."""
    if isinstance(function, torch.nn.Module):  # the `kernels` package puts the function in one
        function = enclosed(type(function).forward).get("func")
    variables = enclosed(function)
    is_wrapper = "torch_function" in variables and is_from(function, "transformers")
    return variables if is_wrapper else {}


class Function:
    """The function `name` of a layer's file, as it runs on one device."""

    def __init__(self, layer: Any, name: str, device: torch.device) -> None:
        file = plain_class(layer).__module__
        self.function = getattr(sys.modules[file], name)
        # `kernelize` gives each layer wrappers of its own, and replaces their `forward`.
        hub_name = getattr(self.function, "kernel_layer_name", None)
        wrapper = getattr(layer, "_kernel_funcs", {}).get(hub_name)
        from_hub = None
        if wrapper is not None and wrapper.forward.__func__ is not type(wrapper).forward:
            self.function, from_hub = wrapper, wrapper.forward.__func__
        self.takes, self.is_recent_fla, self.package = _look_up(file, name, from_hub, device.type)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if self.package is None or not torch.compiler.is_compiling():
            return self.function(*arguments, **keywords)
        # Torch 2.11 tells the wrapper that it is exporting, which would then leave the package out.
        keywords = {name: value for name, value in keywords.items() if name in self.takes}
        return _PACKAGES[self.package](*arguments, **keywords)


# Dynamo takes an index as a constant result, but not a function.
_PACKAGES: list[Any] = []


@constant_when_compiled
def _look_up(file: str, name: str, from_hub: Any, device_type: str) -> Any:
    function = from_hub or getattr(sys.modules[file], name)
    has_no_packages = torch.compiler.is_exporting() or _is_in_pytorch()
    return _inspect(function, None if has_no_packages else device_type)


@functools.cache
def _inspect(function: Any, device_type: str | None) -> tuple[tuple[str, ...], bool, int | None]:
    """Its parameters, whether it is fla 0.6.2 or later, and its index in `_PACKAGES`, if any."""
    package = None
    if choice := _choices(function):
        function, devices = choice["torch_function"], choice.get("supported_devices")
        is_there = choice["implementation"] is not function
        if is_there and device_type is not None and device_type in (devices or (device_type,)):
            function, package = choice["implementation"], len(_PACKAGES)
            _PACKAGES.append(function)
    is_fla = getattr(function, "__module__", "").partition(".")[0] == "fla"
    release = re.findall(r"\d+", getattr(sys.modules["fla"], "__version__", "")) if is_fla else []
    is_recent_fla = [*map(int, release[:3])] >= [0, 6, 2]
    return tuple(inspect.signature(function).parameters), is_recent_fla, package
