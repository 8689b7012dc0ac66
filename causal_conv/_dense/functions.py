"""Dense causal convolution: the layers of video VAEs and audio codecs, with their states."""

from torch import Tensor
from torch.fx.node import has_side_effect

from .._general.arguments import Sizes
from .._runtime.tools import is_symbolic, record_call
from ..reference._dense import Result, result_of
from . import routes
from .arguments import (
    DenseArguments,
    Pool,
    Prologue,
    causal_geometry,
    check_call,
    transposed_geometry,
)


def _call(a: DenseArguments, return_final_states: bool) -> Result:
    return result_of(*routes.convolve(check_call(a, return_final_states)), a.x, return_final_states)


def dense_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: int = 1,
    dilation: int = 1,
    groups: int = 1,
    start: str = "zeros",
    prologue: Prologue | None = None,
    residual: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
) -> Result:
    """A causal convolution over all channels: `conv(states, prologue(x)) + bias + residual`.

    With `history = dilation * (taps - 1) + 1 - stride`, `n` tokens give `n // stride`. The result
    is channels-last on a GPU, and there chunks give the bits of one long call.

    Args:
        x: (batch, channels, time), with any strides.
        weight: (out_channels, channels / groups, taps).
        bias: (out_channels,).
        start: what comes before the first token where there is no state: "zeros", or "replicate"
            for that token again.
        prologue: a norm and an activation for each token of `x`.
        residual: added to the result, whose shape it has.
        initial_states: (batch, channels, history): the last inputs after the prologue, newest last.
        return_final_states: return `(y, final_states)`. The stride must then divide the tokens.
    """
    if is_symbolic(x, weight):
        return record_call(dense_conv1d_fn, **locals())  # type: ignore[no-any-return]
    x, weight, bias = routes.under_autocast(x, weight, bias)
    g = causal_geometry(1, x, weight, bias, stride, dilation, groups, start)
    a = DenseArguments(x, weight, bias, g, prologue, residual, initial_states)
    return _call(a, return_final_states)


def causal_conv3d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Sizes = 1,
    padding: Sizes = 0,
    padding_mode: str = "zeros",
    dilation: Sizes = 1,
    groups: int = 1,
    start: str = "zeros",
    prologue: Prologue | None = None,
    residual: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
) -> Result:
    """`dense_conv1d_fn` over (time, height, width). It is causal in time alone.

    Args:
        x: (batch, channels, time, height, width).
        weight: (out_channels, channels / groups, frames, height, width).
        stride: a number or a triple, as is `dilation`.
        padding: on each side in space: a number or a pair.
        padding_mode: "zeros", "replicate" or "reflect".
        initial_states: (batch, channels, history, height, width).
    """
    if is_symbolic(x, weight):
        return record_call(causal_conv3d_fn, **locals())  # type: ignore[no-any-return]
    x, weight, bias = routes.under_autocast(x, weight, bias)
    g = causal_geometry(3, x, weight, bias, stride, dilation, groups, start, padding, padding_mode)
    a = DenseArguments(x, weight, bias, g, prologue, residual, initial_states)
    return _call(a, return_final_states)


def transposed_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: int,
    groups: int = 1,
    prologue: Prologue | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
) -> Result:
    """The first `n * stride` outputs of a transposed convolution of `n` tokens, which are causal.

    The other arguments are those of `dense_conv1d_fn`, with `history = ceil(taps / stride) - 1`.

    Args:
        weight: (channels, out_channels / groups, taps), as in torch.
    """
    if is_symbolic(x, weight):
        return record_call(transposed_conv1d_fn, **locals())  # type: ignore[no-any-return]
    x, weight, bias = routes.under_autocast(x, weight, bias)
    g = transposed_geometry(x, weight, bias, stride, groups)
    a = DenseArguments(x, weight, bias, g, prologue, None, initial_states)
    return _call(a, return_final_states)


@has_side_effect
def dense_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    conv_state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    stride: int = 1,
    dilation: int = 1,
    groups: int = 1,
    start: str = "zeros",
    prologue: Prologue | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`dense_conv1d_fn` on states that lie in a pool, and are advanced in place.

    It does not wait for the GPU, and can be captured in a CUDA graph.

    Args:
        conv_state: (slots, channels, history). Channels-last is fastest.
        conv_state_indices: (batch,): each row's slot, by default its own number. A negative one
            is padding, whose output is 0. One beyond the pool gives NaN, or on the CPU an error.
        has_initial_state: (batch,): where it is false, the row starts afresh.
    """
    if is_symbolic(x, weight):
        return record_call(dense_conv1d_update, **locals())  # type: ignore[no-any-return]
    x, weight, bias = routes.under_autocast(x, weight, bias)
    g = causal_geometry(1, x, weight, bias, stride, dilation, groups, start)
    pool = Pool(conv_state, conv_state_indices, has_initial_state)
    a = DenseArguments(x, weight, bias, g, prologue, residual)
    return routes.advance(check_call(a, True, pool), pool)


@has_side_effect
def transposed_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    conv_state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    stride: int,
    groups: int = 1,
    prologue: Prologue | None = None,
) -> Tensor:
    """`transposed_conv1d_fn` on a pool, with the slots of `dense_conv1d_update`."""
    if is_symbolic(x, weight):
        return record_call(transposed_conv1d_update, **locals())  # type: ignore[no-any-return]
    x, weight, bias = routes.under_autocast(x, weight, bias)
    g = transposed_geometry(x, weight, bias, stride, groups)
    pool = Pool(conv_state, conv_state_indices, has_initial_state)
    a = DenseArguments(x, weight, bias, g, prologue)
    return routes.advance(check_call(a, True, pool), pool)
