"""Lightweight and dynamic convolution, and the Python half of csrc/ops/light_ops.cpp."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ._autograd import Gradients, differentiable, needs_reference, not_differentiable
from .reference._light import check_heads, convolve_heads


def lightconv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, padding_l: int | None = None
) -> Tensor:
    """Depthwise convolution in which the channels of a head share one filter.

    Output `t` sums tap `k` times input `t + k - padding_l`, with zeros beyond the ends.

    Args:
        x: (batch, dim, seqlen), with any strides.
        weight: (heads, width), used as it is: no softmax. Channel c has head c // (dim // heads).
        bias: (dim,).
        padding_l: from 0 to width - 1. None is width - 1, which is causal.

    Returns:
        y, shaped and laid out like x.
    """
    return light(x, weight, bias, padding_l, 0)


def dynamicconv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, padding_l: int | None = None
) -> Tensor:
    """`lightconv1d` with a filter for every output token.

    `weight` is (batch, heads, width, seqlen), with any strides: pass a permuted view of the
    projection that made it. Its gradient is laid out like it.
    """
    return dynamic(x, weight, bias, padding_l, 0)


def _register(kind: str) -> Callable[[Tensor, Tensor, Tensor | None, int | None, int], Tensor]:
    """Returns a function of (x, weight, bias, padding_l, past): see `convolve_heads`."""
    is_dynamic = kind == "dynamic"
    forward = getattr(torch.ops.causal_conv, f"{kind}_forward").default
    backward = getattr(torch.ops.causal_conv, f"{kind}_backward").default
    reference = partial(convolve_heads, dynamic=is_dynamic)
    run_backward = not_differentiable(backward)

    def fake_forward(
        x: Tensor, weight: Tensor, bias: Tensor | None, padding: int | None, past: int
    ) -> Tensor:
        check_heads(x, weight, bias, padding, past, is_dynamic)
        return torch.empty_like(x[..., past:] if past else x)

    def fake_backward(
        dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *_: Any
    ) -> Gradients:
        dbias = x.new_empty(0) if bias is None else bias.new_empty(bias.shape)
        return torch.empty_like(x), torch.empty_like(weight), dbias

    def gradients(arguments: Sequence[Any], incoming: Gradients, _: Sequence[bool]) -> Gradients:
        return [None] * 3 if incoming[0] is None else run_backward(incoming[0], *arguments)

    torch.library.register_fake(forward, fake_forward)
    torch.library.register_fake(backward, fake_backward)
    op = differentiable(forward, inputs=3, backward=gradients, reference=reference)

    def call(
        x: Tensor, weight: Tensor, bias: Tensor | None, padding_l: int | None, past: int
    ) -> Tensor:
        y: Tensor = (reference if needs_reference(x) else op)(x, weight, bias, padding_l, past)
        return y

    return call


light, dynamic = _register("light"), _register("dynamic")
