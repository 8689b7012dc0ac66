"""Changes the class of a live module, beneath whatever FSDP and accelerate have put around it."""

from types import MethodType
from typing import Any

# accelerate moves a module's forward to `_old_forward`. Once its hook is removed, the former one
# stays bound as `forward`.
_BOUND_FORWARDS = ("forward", "_old_forward")


def own_class(module: Any) -> Any:
    """The class of `module` before `fully_shard` derived one from it."""
    *others, last = type(module).__bases__
    is_sharded = any(base.__name__ == "FSDPModule" for base in others)
    return last if is_sharded else type(module)


def runs_own_methods(module: Any, names: tuple[str, ...]) -> bool:
    """Whether nobody has replaced any of these methods on the instance."""

    def is_own(name: str) -> bool:
        is_moved = name == "forward" and hasattr(module, "_hf_hook")
        method = getattr(module, "_old_forward" if is_moved else name, None)
        return getattr(method, "__func__", None) is getattr(own_class(module), name)

    return all(map(is_own, names))


def retype(module: Any, old: Any, new: Any) -> None:
    """Puts `new` in the place of `old`, which is the class of `module` or one of its bases."""
    module.__class__ = _with_base(type(module), old, new)
    for name in _BOUND_FORWARDS:
        if getattr(vars(module).get(name), "__func__", None) is old.forward:
            vars(module)[name] = MethodType(new.forward, module)


def _with_base(kind: Any, old: type, new: type) -> Any:
    if kind is old:
        return new
    if not issubclass(kind, old):
        return kind
    if "_made_from" in vars(kind):  # the second change undoes the first
        return kind._made_from
    bases = tuple(_with_base(base, old, new) for base in kind.__bases__)
    name = kind.__name__.replace(old.__name__, new.__name__)
    return type(name, bases, {**vars(kind), "_made_from": kind})
