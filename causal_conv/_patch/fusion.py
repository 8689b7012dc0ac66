"""Finds the adapter that computes what a layer does, and joins the two in one class."""

import functools
import inspect
import warnings
from typing import Any

from . import proof
from .adapter import ADAPTERS, Adapter
from .copies import description
from .retype import plain_class, retype, runs_own_methods
from .watch import own_code, watch

# For each kind of miniature, the fused class or why there is none. Each call of `patch` empties it,
# since someone may have replaced the library's code after the last.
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
    code = own_code(kind, adapter.replaces, adapter.library) if is_own else None
    if code is None or not runs_own_methods(layer, code.methods):
        return f"its class or one of its methods or helpers is not {adapter.library}' own"
    return adapter.obstacle(layer)  # type: ignore[no-any-return]


def _proved(adapter: Any, layer: Any, dense: bool) -> Any:
    """The fused class, or why there is none."""
    key: Any = None
    try:
        small = adapter.miniature(layer)
        key = (adapter, dense, description(small))
        result = _PROOFS.get(key) or _prove(adapter, small, adapter.miniature(layer), dense)
    except Exception as error:  # the library's code may raise anything
        result = f"a tiny copy does not compute what ours does ({error!r})"
    if key is not None:
        _PROOFS[key] = result
    return result


def _prove(adapter: Any, theirs: Any, ours: Any, dense: bool) -> Any:
    layer = type(theirs)
    entry = _entry(adapter, layer)
    members = {
        adapter.replaces: entry,
        "_entry": entry,  # shows whether someone has since replaced the method in this class
        "unfused": layer,
        "patched_dense": dense,
        "is_intact": lambda _: True,  # until the proof has shown what to watch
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
    fused.is_intact = watch(adapter, theirs, absorbed)
    return fused


def _entry(adapter: Any, layer: Any) -> Any:
    """The new method. It runs `fused`, or else the method that the layer's class has by then."""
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

    # accelerate's hooks pickle `forward` by its name, which was one of these in earlier releases.
    forward = property(lambda self: layer.forward.__get__(self))
    members = {"__setstate__": fill, "_forward_5_17": forward, "_forward_5_27": forward}
    return object.__new__(type(layer.__name__, (layer,), members))
