"""Finds the documents of a packed batch once a forward pass, and sends them to the fused layers.

A hook on the model adds them to the keywords that it hands every layer. Activation checkpointing
keeps a layer's keywords, so a recomputation sees the documents of its own pass, and no module holds
any state.
"""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..bytecode import uncalled_children
from . import inkling
from .documents import KEYWORD, Documents, given_documents
from .mixer import Mixer

_HANDLE = "_causal_conv_hook"
_CACHE_HIDES_PACKING = (
    "position_ids restart, but transformers keeps packed documents apart only without a cache. "
    "Pass use_cache=False."
)
_ATTENTION_MIXES = (
    "the convolutions keep this batch's documents apart, but attention does not. Pass position_ids "
    "that restart, use_cache=False and no attention_mask."
)


def install(model: Module) -> None:
    """Hooks the modules of `model` that its fused layers get their keywords from."""
    uninstall(model)
    for stack in _stacks(model):
        is_whole = not any(
            uncalled_children(m) for m in stack.modules() if not isinstance(m, Mixer)
        )
        hook = functools.partial(
            _add_documents,
            names=tuple(_parameters(stack)),
            reads_positions="create_causal_mask"
            in inspect.unwrap(type(stack).forward).__code__.co_names,
            is_whole=is_whole,
        )
        _register(stack, hook)
        for module in stack.modules() if is_whole else ():
            if any(isinstance(child, inkling.ResidualConv) for child in module.children()):
                _register(module, inkling.send_documents_with_mask)


def uninstall(model: Module) -> None:
    for module in model.modules():
        if _HANDLE in vars(module):
            vars(module).pop(_HANDLE).remove()


def _register(module: Module, hook: Any) -> None:
    vars(module)[_HANDLE] = module.register_forward_pre_hook(hook, with_kwargs=True)


def _parameters(module: Module) -> list[str]:
    return list(inspect.signature(type(module).forward).parameters)[1:]


def _stacks(module: Module) -> list[Module]:
    """The innermost models that hold fused layers. They make the masks, and run the layers."""
    if not any(isinstance(inner, Mixer) for inner in module.modules()):
        return []
    inner_stacks = [stack for child in module.children() for stack in _stacks(child)]
    is_model = {"inputs_embeds", "position_ids", "kwargs"} <= set(_parameters(module))
    return inner_stacks or ([module] if is_model and hasattr(module, "config") else [])


def _add_documents(
    model: Module,
    positional: tuple[Any, ...],
    keywords: dict[str, Any],
    *,
    names: tuple[str, ...],
    reads_positions: bool,
    is_whole: bool,
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    arguments = {names[i]: value for i, value in enumerate(positional)} | keywords
    tokens = arguments.get("input_ids")
    tokens = arguments.get("inputs_embeds") if tokens is None else tokens
    if tokens is None:
        return None  # the model has its own error for this
    documents = given_documents(arguments, tokens, model)
    if documents is None and reads_positions:
        documents = _from_positions(model, arguments, len(tokens))
    elif documents and reads_positions and tokens.shape[1] > 1 and _hides_packing(model, arguments):
        documents.warn_once_if_packed(_ATTENTION_MIXES)
    if documents is None:
        return None
    # Some layers are handed no keyword but `seq_idx`. An unfused one may raise on it.
    as_seq_idx = {"seq_idx": documents.ids} if is_whole else {}
    return positional, {**keywords, **as_seq_idx, KEYWORD: documents}


def _from_positions(model: Any, arguments: dict[str, Any], batch: int) -> Documents | None:
    """The documents that transformers keeps apart in attention, given only `position_ids`."""
    positions, mask = arguments.get("position_ids"), arguments.get("attention_mask")
    if positions is not None and positions.ndim == 3:  # text first, then an image's three axes
        positions = positions[0] if len(positions) == 4 else None
    has_cache = arguments.get("cache") is not None or arguments.get("past_key_values") is not None
    if positions is None or positions.shape[1] == 1 or has_cache:
        return None

    if _uses_flash(model):
        # Flash attention has a rule of its own: one row, with no padding.
        if batch > 1 or not (mask is None or isinstance(mask, Tensor)):
            return None
        starts = positions == positions.min()
        return _starting_at(starts if mask is None else starts & mask.bool().all(), model, batch)

    if mask is not None or arguments.get("use_cache"):
        return None
    documents = _starting_at(positions.diff(prepend=positions[:, :1] - 1) != 1, model, batch)
    if arguments.get("use_cache") is None and _caches_by_default(model):
        documents.warn_once_if_packed(_CACHE_HIDES_PACKING)
        return None
    return documents


def _hides_packing(model: Any, arguments: dict[str, Any]) -> bool:
    """Whether attention has no way to learn of the documents, whatever the tensors hold."""
    mask, use_cache = arguments.get("attention_mask"), arguments.get("use_cache")
    has_own_mask = mask is not None and getattr(mask, "ndim", None) != 2
    if has_own_mask or arguments.get("cache") is not None:  # a paged cache knows its sequences
        return False
    has_positions = arguments.get("position_ids") is not None
    if _uses_flash(model):
        return not has_positions and arguments.get("cu_seq_lens_q") is None
    caches = _caches_by_default(model) if use_cache is None else use_cache
    has_cache = caches or arguments.get("past_key_values") is not None
    return not has_positions or mask is not None or has_cache


def _uses_flash(model: Any) -> bool:
    return "flash" in (model.config._attn_implementation or "")


def _starting_at(starts: Tensor, model: Module, batch: int) -> Documents:
    return Documents(model, starts.cumsum(1, dtype=torch.int32).expand(batch, -1))


def _caches_by_default(model: Any) -> bool:
    is_checkpointing = model.training and getattr(model, "gradient_checkpointing", False)
    return getattr(model.config, "use_cache", False) and not is_checkpointing
