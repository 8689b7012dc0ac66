"""Puts `packing.keep_apart` in front of the `forward` of each model that runs a stack of layers."""

import functools
import inspect
import sys
from collections.abc import Sequence
from typing import Any

from torch.nn import Module

from ..retype import own_class, plain_class, retype, runs_own_methods
from . import inkling
from .models import is_model, mixers_of
from .packing import MARKS, keep_apart

_HANDLE = "_causal_conv_hook"


class _KeepsApart:
    """Mixed into the model's class. A hook would be skipped by those who call `forward`."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return new_model, (plain_class(self),), self.__getstate__()  # type: ignore[attr-defined]


def new_model(kind: Any) -> Any:
    """An empty model for pickle to fill."""
    return object.__new__(_keeping_apart(kind))


def _keeping_apart(kind: Any) -> Any:
    parameters = inspect.signature(kind.forward).parameters.values()
    names = tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)[1:]

    @functools.wraps(kind.forward)
    def forward(self: Any, *positional: Any, **keywords: Any) -> Any:
        return _run(self, functools.partial(kind.forward, self), names, *positional, **keywords)

    # transformers looks a model up by its module and its name, so both stay.
    members = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "_names": names}
    return type(kind.__name__, (_KeepsApart, kind), {"forward": forward, **members})


def _run(model: Any, forward: Any, names: Any, /, *positional: Any, **keywords: Any) -> Any:
    if len(positional) > len(names):  # someone's wrapper has hidden their names
        return forward(*positional, **keywords)
    given = named_arguments(names, positional, keywords)
    if _is_mamba_head(model):
        # Such a head drops the keywords that mark documents, so they travel inside the mask.
        marks = {name: given[name] for name in ("position_ids", *MARKS) if name in given}
        if marks and isinstance(model.backbone, _KeepsApart):
            given["attention_mask"] = given.get("attention_mask"), marks
        return forward(**given)
    if isinstance(given.get("attention_mask"), tuple):
        mask, marks = given["attention_mask"]
        return _run(model, forward, names, **{**given, **marks, "attention_mask": mask})
    arguments, finish = keep_apart(model, given)
    output = forward(*positional, **keywords) if arguments is None else forward(**arguments)
    return output if finish is None else finish(output)


def named_arguments(names: Sequence[str], positional: Any, keywords: Any) -> dict[str, Any]:
    return {**{names[i]: value for i, value in enumerate(positional)}, **keywords}


def install(model: Module) -> None:
    uninstall(model)
    for stack in _stacks(model):
        is_own = runs_own_methods(stack, ["forward"])
        retype(stack, _keeping_apart(own_class(stack)))
        if not is_own:  # someone's wrapper may hold the former method
            stack.forward = functools.partial(_run, stack, stack.forward, stack._names)
        for module in stack.modules():
            if inkling.needs_hook(module):
                hook = inkling.send_documents_with_mask
                vars(module)[_HANDLE] = module.register_forward_pre_hook(hook, with_kwargs=True)


def uninstall(model: Any) -> None:
    for module in model.modules():
        # The hooks belong to the whole model, which still needs them if only a layer is unpatched.
        for inner in module.modules() if is_model(module) else ():
            if _HANDLE in vars(inner):
                vars(inner).pop(_HANDLE).remove()
        if isinstance(module, _KeepsApart):
            wrapper = vars(module).get("forward")
            if isinstance(wrapper, functools.partial) and wrapper.func is _run:
                vars(module)["forward"] = wrapper.args[1]
            retype(module, plain_class(module))


def _is_mamba_head(model: Any) -> bool:
    return "backbone" in model._modules and "Mamba" in type(model).__name__


def _stacks(module: Any) -> list[Any]:
    """transformers' innermost models that decode tokens and convolve them, and Mamba's heads."""
    stacks = [stack for child in module.children() for stack in _stacks(child)]
    if not is_model(module):
        return stacks
    if stacks:
        is_head = _is_mamba_head(module) and stacks[0] is module.backbone
        return [*stacks, module] if is_head else stacks
    parameters = inspect.signature(plain_class(module).forward).parameters
    file = sys.modules.get(plain_class(module).__module__)
    convolves = bool(mixers_of(module)) or hasattr(file, "causal_conv1d_fn")
    decodes = {"inputs_embeds", "use_cache"} <= parameters.keys() or "args" in parameters
    return [module] if convolves and decodes else []
