"""Gives one of our functions the signature that a release of an engine has for it."""

import functools
import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any

Function = Callable[..., Any]

# The defaults of these two do something, so an engine's function that lacks one follows other
# rules. Any other optional parameter of ours is just one that the engine never passes.
_ACTIVE_BY_DEFAULT = ("activation", "null_block_id")


class UnknownRelease(Exception):
    """The engine is not as we know it. The message says how."""


def named_parameters(function: Function) -> dict[str, Parameter]:
    parameters = inspect.signature(function).parameters
    variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    return {name: p for name, p in parameters.items() if p.kind not in variadic}


def adapt(ours: Function, theirs: Function, otherwise: Callable[[str], Function]) -> Function:
    """A function that is called like `theirs`, and runs `ours`.

    A parameter that ours does not know is harmless at its default, which is None for one that
    `theirs` takes in `**kwargs`. With any other value, the call goes to `otherwise(its name)`.
    """
    known, offered = named_parameters(ours), named_parameters(theirs)
    for name, p in known.items():
        if name not in offered and (p.default is p.empty or name in _ACTIVE_BY_DEFAULT):
            raise UnknownRelease(f"{theirs.__name__} has no parameter {name}")
    our_form, their_form = (
        [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()]
        for f in (ours, theirs)
    )
    if len(their_form) == len(offered) and their_form == our_form[: len(offered)]:
        return ours  # Decoding is bound by host time, so a known release pays for no wrapper.

    positional = [name for name, p in offered.items() if p.kind is not p.KEYWORD_ONLY]
    defaults = {name: p.default for name, p in offered.items() if p.default is not p.empty}
    known_defaults = {name: default for name, default in defaults.items() if name in known}

    @functools.wraps(theirs)
    def adapted(*arguments: Any, **keywords: Any) -> Any:
        if len(arguments) > len(positional):
            return otherwise(f"argument {len(arguments)}")(*arguments, **keywords)
        given = dict(zip(positional, arguments, strict=False)) | keywords
        for name in [name for name in given if name not in known]:
            if not _is_default(given.pop(name), defaults.get(name)):
                return otherwise(name)(*arguments, **keywords)
        return ours(**known_defaults | given)

    adapted.runs = ours  # type: ignore[attr-defined]
    return adapted


def _is_default(value: Any, default: Any) -> bool:
    """A tensor is never compared, which would wait for the GPU."""
    return value is default or (isinstance(value, int | float | str) and value == default)
