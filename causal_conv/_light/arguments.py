"""The arguments of the light and dynamic ops, and their checks for the reference and tracing."""

from typing import NamedTuple

from torch import Tensor

from .._runtime.checks import MAX_WIDTH, expect, refuse


class HeadArguments(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    padding_l: int | None
    past: int = 0  # the first tokens of x that are context alone, and have no outputs


def check_heads(a: HeadArguments, dynamic: bool) -> tuple[int, int, int]:
    """Returns (heads, width, padding_l)."""
    x, weight, past = a.x, a.weight, a.past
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
    padding_l = width - 1 if a.padding_l is None else a.padding_l
    if not 0 <= padding_l < width:
        raise refuse("padding_l", f"be from 0 to width - 1 = {width - 1}", padding_l)
    expect("x", x, x, tuple(x.shape))
    expect("weight", weight, x, (batch, heads, width, seqlen - past) if dynamic else (heads, width))
    expect("bias", a.bias, x, (dim,))
    return heads, width, padding_l
