"""Lightweight and dynamic convolution in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._light.arguments import HeadArguments, check_heads
from ._causal import laid_out_like


def lightconv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, padding_l: int | None = None
) -> Tensor:
    """The twin of `causal_conv.lightconv1d`."""
    return convolve_heads(HeadArguments(x, weight, bias, padding_l), dynamic=False)


def dynamicconv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, padding_l: int | None = None
) -> Tensor:
    """The twin of `causal_conv.dynamicconv1d`."""
    return convolve_heads(HeadArguments(x, weight, bias, padding_l), dynamic=True)


def convolve_heads(a: HeadArguments, dynamic: bool) -> Tensor:
    heads, width, padding_l = check_heads(a, dynamic)
    x, weight, bias, past = a.x, a.weight, a.bias, a.past
    batch, dim, seqlen = x.shape
    real = torch.promote_types(x.dtype, torch.float32)
    by_head = (heads, dim // heads)
    padded = F.pad(x.to(real), (padding_l, width - 1 - padding_l))
    padded = padded.reshape(batch, *by_head, padded.shape[2])
    filters = (weight if dynamic else weight[None, :, :, None]).to(real)
    y = padded.new_zeros(()) if bias is None else bias.to(real).view(*by_head, 1)
    for tap in range(width):
        y = y + filters[:, :, tap, None] * padded[..., past + tap : seqlen + tap]
    return laid_out_like(y.reshape(batch, dim, seqlen - past).to(x.dtype), x)
