"""Notices when the code that an adapter replaces is no longer the code that was proved."""

import functools
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch.nn import ModuleList, Sequential
from torch.nn.utils.weight_norm import WeightNorm

from .bytecode import is_from, methods_used, names_used
from .retype import plain_class, runs_own_methods

_FUNCTIONS = FunctionType, MethodType, functools.partial


class Code(NamedTuple):
    methods: dict[str, Any]
    variables: list[tuple[dict[str, Any], str, Any]]  # a file's globals, a name, and its value


def own_code(kind: type, entry: str, library: str) -> Code | None:
    """The methods and the variables that `entry` uses, or None if any is someone else's code.

    A tiny layer cannot show all that such code does, such as talk to other ranks.
    """
    methods = methods_used(kind, entry)
    if not all(is_from(method, library) for method in methods.values()):
        return None
    variables = [(file, name, file[name]) for file, name in names_used(methods.values(), library)]
    helpers = [value for *_, value in variables if isinstance(value, _FUNCTIONS)]
    return Code(methods, variables) if all(is_from(f, library) for f in helpers) else None


def watch(adapter: Any, proved: Any, absorbed: dict[str, Any]) -> Any:
    """Makes the method `is_intact` for the class of a `proved` layer. It runs at every call.

    `absorbed` has the class of each descendant whose work `fused` does itself, by its dotted path.
    """
    methods, variables, modules = dict[Any, Any](), dict[Any, Any](), []
    for path, kind in {"": type(proved), **absorbed}.items():
        code = own_code(kind, "forward" if path else adapter.replaces, adapter.library)
        if code is None:
            raise TypeError(f"the code of {path!r} is not {adapter.library}' own")
        methods |= {(kind, name): (kind, name, method) for name, method in code.methods.items()}
        variables |= {(id(file), name): (file, name, value) for file, name, value in code.variables}
        # Whoever replaces the layer's own method is called anyway, and may go on to call ours.
        names = tuple(name for name in code.methods if path or name != adapter.replaces)
        modules.append((tuple(path.split(".")) if path else (), kind, names))
    attributes, helpers = tuple(methods.values()), tuple(variables.values())
    applied = (WeightNorm,) if adapter.applies_weight_norm else ()
    # A module that is added to one of these lists would be absorbed too, with nobody watching it.
    lengths = tuple(
        (tuple(path.split(".")), len(module))
        for path, module in proved.named_modules()
        if isinstance(module, (ModuleList, Sequential))
        and any(name.startswith(f"{path}.") for name in absorbed)
    )

    def is_intact(self: Any) -> bool:
        for kind, name, method in attributes:
            if getattr(kind, name) is not method:
                return False
        for namespace, name, value in helpers:
            if namespace[name] is not value:
                return False
        for path, kind, names in modules:
            module = _descendant(self, path)
            if path and not _is_bare(module, kind, applied):
                return False
            for name in names:
                if name in module.__dict__ and not runs_own_methods(module, (name,)):
                    return False
        return all(len(_descendant(self, path)._modules) == length for path, length in lengths)

    return is_intact


def _descendant(module: Any, path: tuple[str, ...]) -> Any:
    for step in path:
        module = None if module is None else module._modules.get(step)
    return module


def _is_bare(child: Any, kind: type, applied: tuple[type, ...]) -> bool:
    """Whether `child` is still of this `kind`, with no hooks but those of the `applied` types."""
    return (type(child) is kind or plain_class(child) is kind) and not (
        (
            (hooks := child._forward_pre_hooks)
            and any(type(h) not in applied for h in hooks.values())
        )
        or child._forward_hooks
        or child._backward_pre_hooks
        or child._backward_hooks
        or "_hf_hook" in child.__dict__
    )
