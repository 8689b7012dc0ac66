"""Keeps the documents of a packed batch apart, or raises.

Where all its layers take boundaries, they get them among their keywords. Activation checkpointing
keeps those, so a recomputation sees the documents of its own pass, and no module holds any state.
In any other model, each document gets a row of its own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import models, rows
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

_MAX_LENGTHS = ("max_length_q", "max_length_k")
MARKS = (*BOUNDARIES, "cu_seq_lens_k", *_MAX_LENGTHS)  # the keywords that describe documents
_HAS_CACHE = "a cache has one state a row. Pass no cache, or give each document a row"
_IS_TRACED = (
    "a compiled or captured model cannot change its course by position_ids. Pass use_cache=False "
    "and no attention_mask, or else seq_idx, as the collator does with return_seq_idx=True"
)


def keep_apart(model: Any, given: dict[str, Any]) -> tuple[Any, Callable[[Any], Any] | None]:
    """New arguments for `model`, and a function to apply to its output. Either may be None.

    A batch *stays in place* if the layers are told its boundaries, and it is not cut into rows.
    """
    tokens = first_given(given.get("input_ids"), given.get("inputs_embeds"))
    if tokens is None or tokens.ndim < 2 or tokens.shape[1] <= 1 or KEYWORD in given:
        return None, None
    batch = _Batch(model, given, tokens)
    if (documents := batch.documents) is None:
        return None, None
    # These calls go the same way with one document as with several, so the host need not look.
    keeps_mask = batch.has_own_mask and (batch.cache is not None or not is_readable(tokens))
    if (keeps_mask or batch.is_plain()) and batch.can_stay_in_place():
        return batch.with_boundaries(documents), None

    arguments = {name: value for name, value in given.items() if name not in MARKS}
    # Looking at the documents breaks Dynamo's graph. That is worth it only if packing is likely.
    may_break = torch.compiler.is_dynamo_compiling() and (batch.is_stated or batch.is_flash)
    if batch.is_warm or not (is_readable(tokens) or may_break):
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
    """What the arguments of one call say about its documents.

    Attributes:
        is_warm: the cache holds earlier tokens.
        has_own_mask: the caller has made a 4-D mask, which transformers hands on as it is.
        square: that mask, if it is a tensor over this call's tokens alone.
        real: (batch, seqlen), false at padding.
        is_stated: the documents come from keywords such as `seq_idx`, and are not inferred.
    """

    def __init__(self, model: Any, given: dict[str, Any], tokens: Tensor) -> None:
        self.model, self.given, self.tokens = model, given, tokens
        self.is_flash = "flash" in (model.config._attn_implementation or "")
        self.cache = first_given(*[given.get(name) for name in CACHE_NAMES])
        slots = [s for s in getattr(self.cache, "layers", ()) if hasattr(s, "conv_states")]
        self.is_warm = any(any(slot.has_previous_state.values()) for slot in slots)
        batch, seqlen = tokens.shape[:2]

        # A model also takes a dict of masks, by the type of layer.
        self.mask = given.get("attention_mask")
        masks = self.mask.values() if isinstance(self.mask, dict) else [self.mask]
        self.masks = [mask for mask in masks if mask is not None]
        self.has_own_mask = any(len(mask.shape) == 4 for mask in self.masks)
        by_rank = {mask.ndim: mask for mask in self.masks if isinstance(mask, Tensor)}
        self.square = None if self.is_warm else by_rank.get(4)
        self.real = starts = None
        if self.square is not None:
            starts, self.real = read_square_mask(self.square.to(tokens.device), batch, seqlen)
        elif 2 in by_rank:
            self.real = by_rank[2][:, -seqlen:].to(tokens.device, torch.bool)

        positions = given.get("position_ids")
        if positions is not None and positions.ndim == 3:  # text first, then an image's three axes
            positions = positions[0] if len(positions) == 4 else None
        if positions is not None:
            positions = positions.to(tokens.device).expand(batch, -1)
        self.positions = positions

        self.documents = given_documents(given, tokens, self.real)
        self.is_stated = self.documents is not None
        # With a cache, a 4-D mask that we cannot read may be a tree's, whose positions go back.
        is_unknown = self.has_own_mask and self.square is None and self.cache is not None
        if self.is_stated or is_unknown:
            return
        if positions is not None and self.is_plain() and model.config.model_type in models.FUSED:
            starts = _jumps(positions)  # transformers separates attention at each of these
        elif positions is not None:
            back = restarts(positions, self.real, is_tree=self.has_own_mask)
            starts = back if starts is None else starts | back
        self.documents = None if starts is None else starting_at(starts, self.real)

    def is_plain(self) -> bool:
        """Whether there is no mask, no cache and no flash attention."""
        model, use_cache = self.model, self.given.get("use_cache")
        if use_cache is None:
            use_cache = getattr(model.config, "use_cache", False)
        # transformers makes no cache under activation checkpointing.
        recomputes = model.training and getattr(model, "gradient_checkpointing", False)
        makes_cache = use_cache and not (recomputes and torch.is_grad_enabled())
        return self.mask is None and self.cache is None and not makes_cache and not self.is_flash

    def can_stay_in_place(self) -> bool:
        kind = self.model.config.model_type
        if isinstance(self.mask, dict) and not self.has_own_mask:
            return False
        if kind in models.FUSED:
            return models.is_all_fused(self.model)
        if kind not in models.MAMBA2 or self.cache is not None or torch.compiler.is_compiling():
            return False
        if kind == "granitemoehybrid" and not (self.is_flash or self.has_own_mask):
            return False
        return models.packages_take_boundaries(self.model, self.tokens.device)

    def mask_only_marks(self, documents: Documents) -> bool:
        """Whether there is a 4-D mask that is plainly causal within each document."""
        if self.square is None or self.real is None or not isinstance(self.mask, Tensor):
            return False
        ids, seqlen = documents.ids, documents.ids.shape[1]
        square = self.square[..., :seqlen].to(ids.device)
        pairs = (ids[:, :, None] == ids[:, None]) & self.real[:, :, None] & self.real[:, None]
        is_unbiased = square == 0 if square.is_floating_point() else square != 0
        is_right = torch.where(pairs.tril()[:, None], is_unbiased, ~visible(square))
        return bool((is_right | ~pairs[:, None]).all())

    def obstacle_to_rows(self) -> str | None:
        if len(self.masks) > 1 or not all(isinstance(mask, Tensor) for mask in self.masks):
            return "this attention_mask cannot be cut into documents. Pass one tensor, or none"
        if first_given(self.given.get("output_attentions"), self.model.config.output_attentions):
            return "output_attentions needs them in one row. Give each document a row"
        is_parallel = torch.distributed.is_available() and torch.distributed.is_initialized()
        has_ranks = is_parallel and torch.distributed.get_world_size() > 1
        if has_ranks and not all(map(models.is_transformers, models.mixers_of(self.model))):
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
        if self.is_stated:  # Attention finds the documents by their positions alone.
            places = torch.arange(ids.shape[1], device=ids.device)
            within = places - (places * starts).cummax(1).values
            if self.positions is not None:
                agrees = (_jumps(self.positions) == starts).all()
                within = torch.where(agrees, self.positions, within)
            axes: Any = self.given.get("position_ids")
            has_axes = axes is not None and axes.ndim == 3
            arguments["position_ids"] = torch.cat([within[None], axes[-3:]]) if has_axes else within
        if self.is_flash and any(self.given.get(name) is None for name in _MAX_LENGTHS):
            bounds: Any = documents.cu_seqlens()
            longest = int(bounds.diff().max())
            arguments.update(cu_seq_lens_q=bounds, cu_seq_lens_k=bounds)
            arguments.update(max_length_q=longest, max_length_k=longest)
        return arguments

    def keeps_cache(self) -> bool:
        """Whether the caller has asked for a cache, or a graph may have been built with one."""
        return bool(self.given.get("use_cache")) or not is_readable(self.tokens)


def _jumps(positions: Tensor) -> Tensor:
    """Where a position is not the one before it plus 1."""
    return positions.diff(prepend=positions[:, :1] - 1) != 1
