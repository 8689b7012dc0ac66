"""Changes the class of a live module, beneath what torch and accelerate have put around it."""

from collections.abc import Iterable
from types import MethodType
from typing import Any

# accelerate moves a module's forward to `_old_forward`. Once its hook is removed, the former one
# stays bound as `forward`, and code that swaps `_conv_forward` for a while leaves it bound too.
_BOUND_METHODS = {"forward": "forward", "_old_forward": "forward", "_conv_forward": "_conv_forward"}


def own_class(module: Any) -> Any:
    """The class of `module`, under any that `fully_shard` or a parametrisation derived from it."""
    kind = type(module)
    while _is_derived_by_torch(kind):
        kind = kind.__bases__[-1]
    return kind


def plain_class(module: Any) -> Any:
    """Like `own_class`, but also under the class that `patch` derived."""
    kind = own_class(module)
    # Someone may have given the module another class since. That one is not ours to change.
    is_ours = kind.__bases__[0].__module__.startswith("causal_conv.") and len(kind.__bases__) > 1
    return kind.__bases__[1] if is_ours else kind


def _is_derived_by_torch(kind: type) -> bool:
    is_sharded = any(base.__name__ == "FSDPModule" for base in kind.__bases__[:-1])
    return is_sharded or kind.__module__ == "torch.nn.utils.parametrize"


def runs_own_methods(module: Any, names: Iterable[str]) -> bool:
    """Whether nobody has replaced any of these methods on the instance."""

    def is_own(name: str) -> bool:
        is_moved = name == "forward" and hasattr(module, "_hf_hook")
        method = getattr(module, "_old_forward" if is_moved else name, None)
        return getattr(method, "__func__", method) is getattr(own_class(module), name)

    return all(map(is_own, names))


def retype(module: Any, new: Any, old: Any = None) -> None:
    """Puts `new` in the place of the module's own class, or of `old` among its bases."""
    old = old or own_class(module)
    module.__class__ = _with_base(type(module), old, new)
    for name, method in _BOUND_METHODS.items():
        function = getattr(vars(module).get(name), "__func__", None)
        if function is not None and function is getattr(old, method, None):
            vars(module)[name] = MethodType(getattr(new, method), module)


def _with_base(kind: Any, old: type, new: type) -> Any:
    if kind is old:
        return new
    if not issubclass(kind, old):
        return kind
    bases = tuple(_with_base(base, old, new) for base in kind.__bases__)
    # `unpatch` gets back the very class that `patch` found, unless a parametrisation has changed.
    former = vars(kind).get("_made_from")
    if former and former.__bases__ == bases and _properties(former) == _properties(kind):
        return former
    name = kind.__name__.replace(old.__name__, new.__name__)
    return type(name, bases, {**vars(kind), "_made_from": kind})


def _properties(kind: type) -> set[str]:
    return {name for name, value in vars(kind).items() if isinstance(value, property)}
