"""Lightweight and dynamic convolution in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._arguments import MAX_WIDTH, expect, refuse
from ._causal import laid_out_like


def lightconv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, padding_l: int | None = None
) -> Tensor:
    """The twin of `causal_conv.lightconv1d`."""
    return convolve_heads(x, weight, bias, padding_l, 0, dynamic=False)


def dynamicconv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, padding_l: int | None = None
) -> Tensor:
    """The twin of `causal_conv.dynamicconv1d`."""
    return convolve_heads(x, weight, bias, padding_l, 0, dynamic=True)


def check_heads(
    x: Tensor, weight: Tensor, bias: Tensor | None, padding_l: int | None, past: int, dynamic: bool
) -> tuple[int, int, int]:
    """Returns (heads, width, padding_l)."""
    if x.dim() != 3:
        raise refuse("x", "have shape (batch, dim, seqlen)", tuple(x.shape))
    if weight.dim() != (4 if dynamic else 2):
        filters = "(batch, heads, width, seqlen)" if dynamic else "(heads, width)"
        raise refuse("weight", f"have shape {filters}", tuple(weight.shape))
    batch, dim, seqlen = x.shape
    heads, width = weight.shape[1:3] if dynamic else weight.shape
    if heads < 1 or dim % heads != 0:
        expected = f"have a number of heads that divides dim = {dim}"
        raise refuse("weight", expected, tuple(weight.shape))
    if not 1 <= width <= MAX_WIDTH:
        raise refuse("weight", f"have a width from 1 to {MAX_WIDTH}", tuple(weight.shape))
    if padding_l is None:
        padding_l = width - 1
    if not 0 <= padding_l < width:
        raise refuse("padding_l", f"be from 0 to width - 1 = {width - 1}", padding_l)
    expect("x", x, x, tuple(x.shape))
    expect("weight", weight, x, (batch, heads, width, seqlen - past) if dynamic else (heads, width))
    expect("bias", bias, x, (dim,))
    return heads, width, padding_l


def convolve_heads(
    x: Tensor, weight: Tensor, bias: Tensor | None, padding_l: int | None, past: int, dynamic: bool
) -> Tensor:
    """The first `past` tokens of x are context alone, and have no outputs."""
    heads, width, padding_l = check_heads(x, weight, bias, padding_l, past, dynamic)
    _, dim, seqlen = x.shape
    real = torch.promote_types(x.dtype, torch.float32)
    by_head = (heads, dim // heads)
    padded = F.pad(x.to(real), (padding_l, width - 1 - padding_l)).unflatten(1, by_head)
    filters = (weight if dynamic else weight[None, :, :, None]).to(real)
    y = padded.new_zeros(()) if bias is None else bias.to(real).view(*by_head, 1)
    for tap in range(width):
        y = y + filters[:, :, tap, None] * padded[..., past + tap : seqlen + tap]
    return laid_out_like(y.flatten(1, 2).to(x.dtype), x)
