"""The public functions, whose routes and checks are the ops' own."""

from typing import Any

from torch import Tensor

from . import ops
from .arguments import HeadArguments


def lightconv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    padding_l: int | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
) -> Any:
    """Depthwise convolution in which the channels of a head share one filter.

    Output `t` sums tap `k` times input `t + k - padding_l`, with zeros beyond the ends of its
    sequence.

    Args:
        x: (batch, dim, seqlen), with any strides.
        weight: (heads, width), used as it is: no softmax. Channel c has head c // (dim // heads).
        bias: (dim,).
        padding_l: from 0 to width - 1. None is width - 1, which is causal, as states require.

    The other arguments are those of `causal_conv1d_fn`.

    Returns:
        y, shaped and laid out like x; or (y, final_states).
    """
    a = HeadArguments(x, weight, bias, padding_l, False, initial_states, seq_idx, cu_seqlens)
    return ops.convolve("light", a, return_final_states, final_states_out)


def dynamicconv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    padding_l: int | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
) -> Any:
    """`lightconv1d` with a filter for every output token.

    `weight` is (batch, heads, width, seqlen), with any strides: pass a permuted view of the
    projection that made it. Its gradient is laid out like it.
    """
    a = HeadArguments(x, weight, bias, padding_l, True, initial_states, seq_idx, cu_seqlens)
    return ops.convolve("dynamic", a, return_final_states, final_states_out)
