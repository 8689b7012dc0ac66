"""Finds the adapter that computes what a layer does, and joins the two in one class."""

import functools
import inspect
import warnings
from types import FunctionType, MethodType
from typing import Any

from torch.nn.utils.weight_norm import WeightNorm

from . import proof
from .adapter import ADAPTERS, Adapter
from .bytecode import is_from, methods_used, names_used
from .copies import description
from .retype import plain_class, retype, runs_own_methods

# The fused class, or why there is none. A helper may change at any time, so `patch` empties it.
_PROOFS: dict[tuple[Any, ...], Any] = {}
forget_proofs = _PROOFS.clear


def fused_class(layer: Any, dense: bool) -> tuple[Any, str | None]:
    """The class that fuses `layer`, or why none does. Both are None for a kind we do not know."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(layer).__mro__}
    reason = None
    for adapter in ADAPTERS:
        if adapter.library in libraries and adapter.matches(layer):
            result = _obstacle(adapter, layer) or proof.in_isolation(_proved, adapter, layer, dense)
            if isinstance(result, str):
                reason = reason or result
            elif result.is_intact(layer):
                return result, None
            else:
                return None, "a child that we would not call is hooked, wrapped or replaced"
    return None, reason


def restore(layer: Any) -> bool:
    if not isinstance(layer, Adapter):
        return False
    retype(layer, layer.unfused, next(k for k in type(layer).__mro__ if "unfused" in vars(k)))
    return True


def _obstacle(adapter: Any, layer: Any) -> str | None:
    kind = plain_class(layer)
    is_own = kind.__module__.startswith(f"{adapter.library}.") and hasattr(kind, adapter.replaces)
    code = _own_code(kind, adapter.replaces, adapter.library) if is_own else None
    if code is None or not runs_own_methods(layer, code[0]):
        return f"its class or one of its methods or helpers is not {adapter.library}' own"
    return adapter.obstacle(layer)  # type: ignore[no-any-return]


def _own_code(kind: type, entry: str, library: str) -> Any:
    """The methods and the variables that `entry` uses, or None if any is someone else's code.

    A tiny layer cannot show all that such code does, such as talk to other ranks.
    """
    methods = methods_used(kind, entry)
    if not all(is_from(method, library) for method in methods.values()):
        return None
    variables = [(file, name, file[name]) for file, name in names_used(methods.values(), library)]
    helpers = [
        v for *_, v in variables if isinstance(v, (FunctionType, MethodType, functools.partial))
    ]
    return (methods, variables) if all(is_from(helper, library) for helper in helpers) else None


def _proved(adapter: Any, layer: Any, dense: bool) -> Any:
    key: Any = None
    try:
        small = adapter.miniature(layer)
        key = (adapter, dense, description(small))
        if key not in _PROOFS:
            _PROOFS[key] = _prove(adapter, small, adapter.miniature(layer), dense)
    except Exception as error:  # the library's code may raise anything
        _PROOFS[key] = f"a tiny copy does not compute what ours does ({error!r})"
    return _PROOFS[key]


def _prove(adapter: Any, theirs: Any, ours: Any, dense: bool) -> Any:
    layer = type(theirs)
    members = {
        **dict.fromkeys((adapter.replaces, "_entry"), _entry(adapter, layer)),
        "unfused": layer,
        "patched_dense": dense,
        "is_intact": lambda _: True,
        "__reduce_ex__": lambda self, _: (new_fused, (layer, dense), self.__getstate__()),
        "__module__": __name__,
    }
    fused: Any = type(f"Fused{layer.__name__}", (adapter, layer), members)
    ours.__class__ = fused
    their_calls, our_calls = proof.compare(theirs, ours, adapter.trial)
    kinds = {name: type(module) for name, module in theirs.named_modules() if name}
    absorbed = {name: kind for name, kind in kinds.items() if our_calls[name] < their_calls[name]}
    fused.uncalled = tuple(
        name
        for name in kinds
        if not any(f"{called}.".startswith(f"{name}.") for called in our_calls)
    )
    fused.is_intact = _watch(adapter, layer, absorbed)
    return fused


def _entry(adapter: Any, layer: Any) -> Any:
    """The method that runs `fused` where it may, and otherwise whatever the class has by then."""
    name, fused = adapter.replaces, adapter.decorate(adapter.fused)
    _, *parameters = inspect.signature(getattr(layer, name)).parameters.values()
    parameters = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    names, known = [p.name for p in parameters], inspect.signature(adapter.fused).parameters
    unknown = [(p.name, p.default) for p in parameters[1:] if p.name not in known]

    @functools.wraps(getattr(layer, name))
    def entry(self: Any, *arguments: Any, **keywords: Any) -> Any:
        given = {**dict(zip(names, arguments, strict=False)), **keywords}
        is_known = len(given) == len(arguments) + len(keywords) and names[0] in given
        for parameter, default in unknown:
            is_known = is_known and given.pop(parameter, default) is default
        if is_known and self.is_intact():
            result = fused(self, given.pop(names[0]), **given)
            if result is not NotImplemented:
                return result
        return self.run_unfused(*arguments, **keywords)

    return entry


def _watch(adapter: Any, layer: Any, absorbed: dict[str, Any]) -> Any:
    """A method that says whether all the code that `fused` stands for is still what was proved."""
    methods, variables, modules = dict[Any, Any](), dict[Any, Any](), []
    for path, kind in {"": layer, **absorbed}.items():
        code = _own_code(kind, "forward" if path else adapter.replaces, adapter.library)
        if code is None:
            raise TypeError(f"the code of {path!r} is not {adapter.library}' own")
        methods |= {(kind, name): (kind, name, method) for name, method in code[0].items()}
        variables |= {(id(file), name): (file, name, value) for file, name, value in code[1]}
        # A replacement of the layer's own entry is called in any case, and may call ours.
        names = tuple(name for name in code[0] if path or name != adapter.replaces)
        modules.append((tuple(path.split(".")) if path else (), kind, names))
    attributes, helpers = tuple(methods.values()), tuple(variables.values())
    applied = (WeightNorm,) if adapter.applies_weight_norm else ()

    def is_intact(self: Any) -> bool:
        for kind, name, method in attributes:
            if getattr(kind, name) is not method:
                return False
        for namespace, name, value in helpers:
            if namespace[name] is not value:
                return False
        for path, kind, names in modules:
            module = self
            for step in path:
                module = None if module is None else module._modules.get(step)
            if path and not _is_bare(module, kind, applied):
                return False
            for name in names:
                if name in module.__dict__ and not runs_own_methods(module, (name,)):
                    return False
        return True

    return is_intact


def _is_bare(child: Any, kind: type, applied: tuple[type, ...]) -> bool:
    """The adapter runs a hook itself if its type is one of `applied`."""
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


def new_fused(layer: Any, dense: bool = False) -> Any:
    """An empty layer for pickle to fill, which cannot find a class made at run time by its name.

    It is proved once it is filled, since the library may be another release by now.
    """

    def fill(self: Any, state: Any) -> None:
        self.__class__ = layer
        self.__setstate__(state)
        fused, why = fused_class(self, dense)
        if fused:
            retype(self, fused)
        elif why:
            warnings.warn(f"causal_conv: a {layer.__name__} loads unpatched: {why}", stacklevel=2)

    # Commit 2fbeafc gave these names to `forward`, and accelerate's hooks stored it by its name.
    forward = property(lambda self: layer.forward.__get__(self))
    members = {"__setstate__": fill, "_forward_5_17": forward, "_forward_5_27": forward}
    return object.__new__(type(layer.__name__, (layer,), members))
