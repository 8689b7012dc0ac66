"""Whose code a method is, and which names it uses. This reads bytecode, so it needs no source."""

import dis
import functools
import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

from torch import nn

from .children import is_filter


def is_from(function: Any, library: str) -> bool:
    """Whether `function` and all that it wraps come from `library`, torch, `kernels` or Python."""
    package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    is_own = package in (library, "torch", "kernels") or package in sys.stdlib_module_names
    wrapped = getattr(function, "__wrapped__", None)
    return is_own and (wrapped is None or is_from(wrapped, library))


def methods_used(kind: type, entry: str) -> dict[str, Any]:
    """The method `entry` of a class, and those that it may lead to."""
    found, pending = {}, [entry, "_conv_forward"]
    for name in pending:
        method = getattr(kind, name, None)
        if (
            name not in found
            and callable(method)
            and (name == entry or not hasattr(nn.Module, name))
        ):
            found[name] = method
            pending += _names(inspect.unwrap(method))
    return {name: method for name, method in found.items() if not inspect.ismethod(method)}


def names_used(methods: Iterable[Any], library: str) -> Iterator[tuple[dict[str, Any], str]]:
    """The variables of their own files that these methods read, directly or through helpers."""
    pending = [inspect.unwrap(method) for method in methods]
    files = [f.__globals__ for f in pending if f.__globals__["__name__"].startswith(library)]
    for function in pending:
        inner = list(enclosed(function).values())
        if any(function.__globals__ is file for file in files):
            for name in _names(function):
                if not inspect.ismodule(function.__globals__.get(name, inspect)):
                    yield function.__globals__, name
                    inner.append(function.__globals__[name])
        # The `kernels` package turns a function into a module.
        inner = [type(f).forward if isinstance(f, nn.Module) else f for f in inner]
        pending += [f for f in inner if inspect.isfunction(f) and f not in pending]


def enclosed(function: Any) -> dict[str, Any]:
    """The variables of a closure."""
    if not (inspect.isfunction(function) and function.__closure__):
        return {}
    return dict(inspect.getclosurevars(function).nonlocals)


def uncalled_children(module: Any) -> list[str]:
    """The filters that a module hands to a convolution function in parts, and never calls."""
    filters = [name for name, child in module.named_children() if is_filter(child)]
    return [name for name in filters if name in _only_read(module.__class__)]


@functools.lru_cache(maxsize=1024)
def _only_read(kind: type) -> set[str]:
    """The names that a class with a convolution function uses only as in `self.name.weight`."""
    classes = [base for base in kind.__mro__ if not base.__module__.startswith("torch.")]
    members = [inspect.unwrap(m) for base in classes for m in vars(base).values() if callable(m)]
    codes = [code for member in members for code in _codes(member)]
    steps = [i for c in codes for i in dis.get_instructions(c) if i.opname != "EXTENDED_ARG"]
    is_load = [step.opname in ("LOAD_ATTR", "LOAD_METHOD") for step in steps]
    read, used, convolves = set[str](), set[str](), False
    for i, step in enumerate(steps[:-1]):
        is_on_self = is_load[i] and "self" in str(steps[i - 1].argval)
        if is_on_self:
            is_read = is_load[i + 1] and not steps[i + 1].argval.endswith("forward")
            # This function of transformers takes the whole module.
            is_read |= steps[i - 2].argval == "causal_conv1d_forward"
            (read if is_read else used).add(step.argval)
        elif step.opcode in dis.hasname and step.opname.startswith("LOAD"):
            convolves |= bool(re.search(r"conv(_transpose)?[123]d", step.argval))
    return read - used if convolves else set()


@functools.lru_cache(maxsize=1024)
def ends_in(layer: type, base: type, target: str) -> bool:
    """Whether the `forward` of a subclass of `base` leads to `base`'s method `target`."""
    classes, pending = layer.__mro__, [(0, "forward")]
    for start, name in pending:
        at = next((i for i in range(start, len(classes)) if name in vars(classes[i])), None)
        if at is None or not inspect.isfunction(method := vars(classes[at])[name]):
            continue
        if classes[at] is base and name == target:
            return True
        names = [target] if classes[at] is base else _names(inspect.unwrap(method))
        # `Base.forward(self, x)` goes on to `self`'s target; `Base.target` would not.
        goes_up = "super" in names or name == "forward" != target
        steps = [(at + 1 if used == name and goes_up else 0, used) for used in names]
        pending += [step for step in steps if step not in pending]
    return False


def _names(function: Any) -> list[str]:
    return [name for code in _codes(function) for name in code.co_names]


def _codes(function: Any) -> list[CodeType]:
    """With the code of its comprehensions and inner functions."""
    codes = [function.__code__] if inspect.isfunction(function) else []
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return codes
