"""The arguments of the light and dynamic ops, and their checks for the reference and tracing."""

from typing import NamedTuple

from torch import Tensor

from .._causal.arguments import StateShape
from .._runtime.checks import INTEGERS, MAX_WIDTH, expect, refuse
from .._runtime.extension import not_a_tensor


class HeadArguments(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    padding_l: int | None
    dynamic: bool = False
    initial_states: Tensor | None = None
    seq_idx: Tensor | None = None
    cu_seqlens: Tensor | None = None

    @property
    def is_packed(self) -> bool:
        return self.seq_idx is not None or self.cu_seqlens is not None


def check_heads(
    a: HeadArguments, wants_states: bool = False, final_states_out: Tensor | None = None
) -> StateShape:
    x, weight, dynamic = a.x, a.weight, a.dynamic
    for name, tensor in (("x", x), ("weight", weight)):
        if not isinstance(tensor, Tensor):
            raise not_a_tensor(name, tensor)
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
    expect("weight", weight, x, (batch, heads, width, seqlen) if dynamic else (heads, width))
    expect("bias", a.bias, x, (dim,))
    sizes = _count_sequences(a), dim, width - 1
    expect("seq_idx", a.seq_idx, x, (batch, seqlen), INTEGERS)
    has_states = wants_states or a.initial_states is not None or final_states_out is not None
    if has_states and padding_l != width - 1:
        raise refuse("padding_l", f"be width - 1 = {width - 1} in a call with states", padding_l)
    expect("initial_states", a.initial_states, x, sizes, or_longer=True)
    expect("final_states_out", final_states_out, x, sizes, or_longer=True)
    return sizes


def _count_sequences(a: HeadArguments) -> int:
    if a.cu_seqlens is None:
        return a.x.shape[0]
    if a.seq_idx is not None:
        raise RuntimeError("causal_conv: give seq_idx or cu_seqlens, got both")
    if a.x.shape[0] != 1:
        raise refuse("with cu_seqlens, x", "have shape (1, dim, tokens)", tuple(a.x.shape))
    expect("cu_seqlens", a.cu_seqlens, a.x, (1,), INTEGERS, or_longer=True)
    return a.cu_seqlens.shape[0] - 1
