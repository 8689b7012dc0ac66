"""Keeps the documents of a packed batch apart, or raises.

Where all its layers take boundaries, they get them among their keywords. Activation checkpointing
keeps those, so a recomputation sees the documents of its own pass, and no module holds any state.
In any other model, each document gets a row of its own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Conv1d, Module

from ..bytecode import is_from
from ..retype import plain_class, runs_own_methods, unwrapped
from . import rows
from .call import CACHE_NAMES, first_given
from .documents import (
    BOUNDARIES,
    KEYWORD,
    PACKED,
    Documents,
    given_documents,
    is_readable,
    read_square_mask,
    restarts,
    starting_at,
    visible,
)
from .mixer import Mixer
from .packages import Function

# The models, by `model_type`, that hand their keywords to all layers that mix tokens, and part
# attention where `position_ids` restart. Granite does the latter only under flash attention.
_FUSED = {"lfm2", "lfm2_moe", "lfm3", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"}
_FUSED |= {"olmo_hybrid", "kimi_linear", "bailing_hybrid", "inkling_text", "lara_mini"}
_CONVOLVING = ("conv", "linear_attention")  # among `layer_types`
_MAMBA2 = {"mamba2", "bamba", "falcon_h1", "nemotron_h", "granitemoehybrid"}
_MAMBA2_FUNCTIONS = ("causal_conv1d_fn", "mamba2_chunk_scan", "mamba2_split_conv1d_scan_combined")
MARKS = (*BOUNDARIES, "cu_seq_lens_k", "max_length_q", "max_length_k")
_HAS_CACHE = "a cache has one state a row. Pass no cache, or give each document a row"
_IS_TRACED = (
    "a compiled or captured model cannot change its course by position_ids. Pass use_cache=False "
    "and no attention_mask, or else seq_idx, as the collator does with return_seq_idx=True"
)


def mixers_of(module: Module) -> list[Any]:
    """The layers that hold a depthwise filter, but for those of inner models such as encoders."""
    children = [c for c in module.children() if not hasattr(type(c), "base_model_prefix")]
    filters = [c for c in map(unwrapped, children) if isinstance(c, Conv1d) and c.groups > 1]
    if isinstance(module, Mixer) or filters:
        return [module]
    return [mixer for child in children for mixer in mixers_of(child)]


def keep_apart(model: Any, given: dict[str, Any]) -> tuple[Any, Callable[[Any], Any] | None]:
    """Other arguments to call `model` with, and what its output must go through, if either."""
    tokens = first_given(given.get("input_ids"), given.get("inputs_embeds"))
    if tokens is None or tokens.ndim < 2 or tokens.shape[1] <= 1 or KEYWORD in given:
        return None, None
    batch = _Batch(model, given, tokens)
    if (documents := batch.documents) is None:
        return None, None
    # In these calls nothing else depends on whether there are several documents.
    keeps_mask = batch.has_own_mask and (batch.cache is not None or not is_readable(tokens))
    if (keeps_mask or batch.is_plain()) and batch.can_stay_in_place():
        return batch.with_boundaries(documents), None

    arguments = {name: value for name, value in given.items() if name not in MARKS}
    # Dynamo can leave its graph to look, but must not for a call that is most likely not packed.
    may_leave = torch.compiler.is_dynamo_compiling() and (batch.is_stated or batch.is_flash)
    if batch.is_warm or not (is_readable(tokens) or may_leave):
        documents.expect_unpacked(_IS_TRACED if batch.cache is None else _HAS_CACHE)
        return arguments, None
    if not documents.starts.any():
        return arguments, None
    if batch.cache is not None:
        raise RuntimeError(PACKED + _HAS_CACHE)
    in_place = batch.can_stay_in_place()
    if batch.mask_only_marks(documents) and not (in_place and batch.keeps_cache()):
        # Every model takes a 2-D mask, and builds from it what each of its layers needs.
        marks = {"attention_mask": batch.real, "seq_idx": documents.ids}
        return keep_apart(model, {**arguments, **marks})
    if in_place and (batch.has_own_mask or batch.real is None or batch.real.all()):
        return batch.with_boundaries(documents), None
    if obstacle := batch.obstacle_to_rows():
        raise RuntimeError(PACKED + obstacle)
    return rows.spread({**arguments, "use_cache": False}, documents, batch.real, batch.square)


class _Batch:
    """What the arguments of one call say about its documents."""

    def __init__(self, model: Any, given: dict[str, Any], tokens: Tensor) -> None:
        self.model, self.given, self.tokens = model, given, tokens
        self.is_flash = "flash" in (model.config._attn_implementation or "")
        self.cache = first_given(*[given.get(name) for name in CACHE_NAMES])
        slots = [s for s in getattr(self.cache, "layers", ()) if hasattr(s, "conv_states")]
        self.is_warm = any(any(slot.has_previous_state.values()) for slot in slots)

        # A model also takes a dict of masks, by the type of layer.
        self.mask, (rows, seqlen) = given.get("attention_mask"), tokens.shape[:2]
        masks = self.mask.values() if isinstance(self.mask, dict) else [self.mask]
        self.masks = [mask for mask in masks if mask is not None]
        self.has_own_mask = any(len(mask.shape) == 4 for mask in self.masks)
        by_rank = {mask.ndim: mask for mask in self.masks if isinstance(mask, Tensor)}
        self.square, self.real, starts = None if self.is_warm else by_rank.get(4), None, None
        if self.square is not None:
            starts, self.real = read_square_mask(self.square.to(tokens.device), rows, seqlen)
        elif 2 in by_rank:
            self.real = by_rank[2][:, -seqlen:].to(tokens.device, torch.bool)

        positions = given.get("position_ids")
        if positions is not None and positions.ndim == 3:  # text first, then an image's three axes
            positions = positions[0] if len(positions) == 4 else None
        self.positions = None if positions is None else positions.to(tokens.device).expand(rows, -1)
        self.documents = given_documents(given, tokens, self.real)
        self.is_stated = self.documents is not None
        if self.is_stated or (self.has_own_mask and self.square is None and self.cache is not None):
            return
        if self.positions is not None and self.is_plain() and model.config.model_type in _FUSED:
            starts = _jumps(self.positions)  # transformers parts attention at each of these
        elif self.positions is not None:
            back = restarts(self.positions, self.real, is_tree=self.has_own_mask)
            starts = back if starts is None else starts | back
        self.documents = None if starts is None else starting_at(starts, self.real)

    def is_plain(self) -> bool:
        """Whether there is no mask, no cache and no flash attention."""
        model, use_cache = self.model, self.given.get("use_cache")
        caches = getattr(model.config, "use_cache", False) if use_cache is None else use_cache
        recomputes = model.training and getattr(model, "gradient_checkpointing", False)
        has_cache = self.cache is not None or (
            caches and not (recomputes and torch.is_grad_enabled())
        )
        return self.mask is None and not has_cache and not self.is_flash

    def can_stay_in_place(self) -> bool:
        kind, mixers = self.model.config.model_type, mixers_of(self.model)
        if isinstance(self.mask, dict) and not self.has_own_mask:
            return False
        if kind not in _FUSED | _MAMBA2 or not _hands_keywords_on(self.model):
            return False
        if kind in _FUSED:
            layers = zip(self.model.layers, self.model.config.layer_types, strict=False)
            if not all(mixers_of(layer) for layer, name in layers if name in _CONVOLVING):
                return False
            return all(isinstance(mixer, Mixer) and mixer.runs_fused() for mixer in mixers)
        # Mamba-2's layers hand `seq_idx` to packages. transformers' own functions cannot take it.
        if self.cache is not None or torch.compiler.is_compiling():
            return False
        if kind == "granitemoehybrid" and not (self.is_flash or self.has_own_mask):
            return False
        functions = (
            Function(m, f, self.tokens.device) for m in mixers[:1] for f in _MAMBA2_FUNCTIONS
        )
        return all(map(_is_transformers, mixers)) and all("seq_idx" in f.takes for f in functions)

    def mask_only_marks(self, documents: Documents) -> bool:
        """Whether there is a 4-D mask that is plainly causal within each document."""
        if self.square is None or self.real is None or not isinstance(self.mask, Tensor):
            return False
        ids, seqlen = documents.ids, documents.ids.shape[1]
        square = self.square[..., :seqlen].to(ids.device)
        pairs = (ids[:, :, None] == ids[:, None]) & self.real[:, :, None] & self.real[:, None]
        is_plain = square == 0 if square.is_floating_point() else square != 0  # with no bias
        is_right = torch.where(pairs.tril()[:, None], is_plain, ~visible(square))
        return bool((is_right | ~pairs[:, None]).all())

    def obstacle_to_rows(self) -> str | None:
        if len(self.masks) > 1 or not all(isinstance(mask, Tensor) for mask in self.masks):
            return "this attention_mask cannot be cut into documents. Pass one tensor, or none"
        if first_given(self.given.get("output_attentions"), self.model.config.output_attentions):
            return "output_attentions needs them in one row. Give each document a row"
        is_parallel = torch.distributed.is_available() and torch.distributed.is_initialized()
        mixers = (
            mixers_of(self.model) if is_parallel and torch.distributed.get_world_size() > 1 else []
        )
        if not all(map(_is_transformers, mixers)):
            return (
                "a layer has someone else's forward, which may share its row with other ranks. "
                "Give each document a row, or unpatch the model if that forward keeps them apart"
            )
        return None

    def with_boundaries(self, documents: Documents) -> dict[str, Any]:
        """The arguments by which attention and the other layers each learn of the documents."""
        ids, starts = documents.ids, documents.starts
        # Some layers are handed no keyword but `seq_idx`.
        arguments = {**self.given, KEYWORD: documents, "seq_idx": ids}
        if self.cache is None and not (self.has_own_mask and self.keeps_cache()):
            arguments["use_cache"] = False
        if isinstance(self.mask, Tensor) and self.square is not None and self.cache is None:
            arguments["attention_mask"] = rows.hide(self.square, ids[:, :, None] != ids[:, None])
        if self.has_own_mask:
            return arguments
        arguments["attention_mask"] = None
        if self.is_stated:  # attention reads only positions
            places = torch.arange(ids.shape[1], device=ids.device)
            within = places - (places * starts).cummax(1).values
            if self.positions is not None:
                agrees = (_jumps(self.positions) == starts).all()
                within = torch.where(agrees, self.positions, within)
            axes: Any = self.given.get("position_ids")
            has_axes = axes is not None and axes.ndim == 3
            arguments["position_ids"] = torch.cat([within[None], axes[-3:]]) if has_axes else within
        if self.is_flash and any(self.given.get(name) is None for name in MARKS[-2:]):
            bounds: Any = documents.cu_seqlens()
            longest = int(bounds.diff().max())
            arguments.update(cu_seq_lens_q=bounds, cu_seq_lens_k=bounds)
            arguments.update(max_length_q=longest, max_length_k=longest)
        return arguments

    def keeps_cache(self) -> bool:
        return bool(self.given.get("use_cache")) or not is_readable(self.tokens)


def _jumps(positions: Tensor) -> Tensor:
    return positions.diff(prepend=positions[:, :1] - 1) != 1


def _hands_keywords_on(model: Any) -> bool:
    """Someone else's `forward` may drop them. Dynamo cannot ask whose a function is."""
    if torch.compiler.is_compiling():
        return True
    layers = [getattr(layer, "_orig_mod", layer) for layer in model.layers]  # each may be compiled
    is_own = is_from(plain_class(model).forward, "transformers")
    return is_own and all(map(_is_transformers, layers))


def _is_transformers(layer: Any) -> bool:
    if isinstance(layer, Mixer):
        return layer.runs_fused()
    return runs_own_methods(layer, ["forward"]) and is_from(type(layer).forward, "transformers")
