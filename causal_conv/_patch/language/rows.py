"""Gives each document a padded row of its own, which keeps them apart in any model."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .documents import Documents


def hide(mask: Tensor, hidden: Tensor) -> Tensor:
    """A 4-D mask of attention, without the pairs that are `hidden`."""
    lowest = torch.finfo(mask.dtype).min if mask.is_floating_point() else 0
    return torch.where(hidden[:, None].to(mask.device), mask.new_full((), lowest), mask)


def spread(
    arguments: dict[str, Any], documents: Documents, real: Tensor | None, square: Tensor | None
) -> tuple[dict[str, Any], Callable[[Any], Any]]:
    """The model's arguments for those rows, and a function that packs its output again."""
    shape, device = documents.ids.shape, documents.ids.device
    real = torch.ones_like(documents.starts) if real is None else real
    # Of each token in the flattened batch: its new row, and its place there.
    row = F.pad(documents.starts[:, 1:], (1, 0), value=True).flatten().cumsum(0) - 1
    lengths = torch.bincount(row[real.flatten()], minlength=int(row[-1]) + 1)
    firsts = lengths.cumsum(0) - lengths
    place = (real.flatten().cumsum(0) - 1 - firsts[row]).clamp(min=0)
    # Of each new place: whether a token fills it, and which.
    places = torch.arange(int(lengths.max()), device=device)
    is_filled, tokens = places < lengths[:, None], real.flatten().nonzero()[:, 0]
    source = tokens[(firsts[:, None] + places).clamp(max=len(tokens) - 1)]

    def to_rows(x: Any) -> Any:
        if not isinstance(x, Tensor) or x.shape[:2] != shape:
            return x
        rows = x.flatten(0, 1)[source.to(x.device)]
        return rows.masked_fill(~is_filled.to(x.device).view(*source.shape, *[1] * (x.ndim - 2)), 0)

    def to_packed(y: Any) -> Any:
        if isinstance(y, dict):
            return type(y)(**{name: to_packed(value) for name, value in y.items()})
        if isinstance(y, (tuple, list)):
            return type(y)(map(to_packed, y))
        if not isinstance(y, Tensor):
            return y
        index = (row * len(places) + place).to(y.device)
        if y.ndim > 2 and y.shape[:2] == source.shape:
            return y.flatten(0, 1)[index].unflatten(0, shape)
        return y[index] if y.shape[:1] == (source.numel(),) else y  # a router's logits are flat

    spread = {name: to_rows(value) for name, value in arguments.items()}
    if (positions := arguments.get("position_ids")) is not None:
        positions = positions.expand(*positions.shape[:-2], *shape).flatten(-2)
        spread["position_ids"] = positions[..., source.to(positions.device)]
    spread["attention_mask"] = is_filled.long()
    if square is not None:
        rows, columns = source[:, :1, None] // shape[1], source % shape[1]
        pairs = square.expand(shape[0], -1, -1, -1)[rows, :, columns[:, :, None], columns[:, None]]
        spread["attention_mask"] = hide(pairs.movedim(3, 1), ~is_filled[:, None])
    return spread, to_packed
