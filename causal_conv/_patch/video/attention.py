"""Attention with one head of hundreds of channels, which is too wide for FlashAttention."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._dense import routes

_WIDEST_FLASH_HEAD = 256
_SCORES_AT_ONCE = 1 << 27  # they take 8 bytes each
_ALIGNMENT = 8  # of a matrix's rows, in elements, for cuBLAS's fastest kernels
_TILE = 128


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Takes and returns (batch, tokens, channels)."""
    is_plain = not (torch.compiler.is_compiling() or any(t.requires_grad for t in (q, k, v)))
    is_wide = q.shape[2] > _WIDEST_FLASH_HEAD and q.dtype.itemsize == 2
    if is_plain and is_wide and q.is_cuda and routes.has_fast_product(q):
        return attend_by_products(q, k, v)
    return F.scaled_dot_product_attention(q[:, None], k[:, None], v[:, None])[:, 0]


def attend_by_products(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Torch's kernel for wide heads predates Hopper's tensor cores, which plain products do use.

    The scores stay in fp32, and only those of some queries exist at a time.
    """
    batch, keys, channels = k.shape
    if extra := -keys % _ALIGNMENT:
        k, v = F.pad(k, (0, 0, 0, extra)), F.pad(v, (0, 0, 0, extra))

    def attend_some(queries: Tensor) -> Tensor:
        scores = torch.bmm(queries * channels**-0.5, k.mT, out_dtype=torch.float32)
        if extra:
            scores[..., keys:] = -torch.inf
        scores = scores.softmax(-1)
        return torch.bmm(scores.to(v.dtype), v)

    rows = max(_SCORES_AT_ONCE // (batch * keys * _TILE), 1) * _TILE
    parts = [attend_some(queries) for queries in q.split(rows, 1)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
