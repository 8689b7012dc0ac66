"""The Python half of csrc/ops/light_ops.cpp: shapes for tracing, and gradients."""

from collections.abc import Callable, Collection
from functools import partial

import torch
from torch import Tensor

from .._runtime.autograd import Gradients, Incoming, needs_reference
from .._runtime.register import register
from .._runtime.tools import is_symbolic, record_call
from ..reference._light import convolve_heads
from .arguments import HeadArguments, check_heads


def _fake_backward(a: HeadArguments, dout: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    dbias = a.x.new_empty(0) if a.bias is None else a.bias.new_empty(a.bias.shape)
    return torch.empty_like(a.x), torch.empty_like(a.weight), dbias


def _register(kind: str) -> Callable[[HeadArguments], Tensor]:
    def fake(a: HeadArguments) -> Tensor:
        check_heads(a, kind == "dynamic")
        return torch.empty_like(a.x[..., a.past :] if a.past else a.x)

    def gradients(a: HeadArguments, incoming: Incoming, _: Collection[str]) -> Gradients:
        if incoming[0] is None:
            return {}
        return dict(zip(("x", "weight", "bias"), backward(a, incoming[0]), strict=True))

    twin = partial(convolve_heads, dynamic=kind == "dynamic")
    backward = register(f"{kind}_backward", HeadArguments, fake=_fake_backward)
    op = register(f"{kind}_forward", HeadArguments, fake=fake, gradient=gradients, reference=twin)
    return lambda a: twin(a) if needs_reference(a.x, a.weight, a.bias) else op(a)


_OPS = {kind: _register(kind) for kind in ("light", "dynamic")}


def convolve(kind: str, a: HeadArguments) -> Tensor:
    if is_symbolic(a.x, a.weight):
        return record_call(convolve, kind, a)  # type: ignore[no-any-return]
    return _OPS[kind](a)


light, dynamic = partial(convolve, "light"), partial(convolve, "dynamic")
