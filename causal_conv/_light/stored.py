"""The ops that programs exported with releases up to 0.2.0 hold, in terms of today's."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .._runtime.register import library
from .arguments import HeadArguments
from .ops import backward, convolve


def _forward(
    kind: str, x: Tensor, weight: Tensor, bias: Tensor | None, padding_l: int | None, past: int
) -> Any:
    """The first `past` tokens of `x` are context alone, and have no outputs."""
    weight = F.pad(weight, (past, 0)) if past and kind == "dynamic" else weight
    y = convolve(kind, HeadArguments(x, weight, bias, padding_l))
    return y[..., past:].clone() if past else y


def _backward(
    kind: str,
    dout: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding_l: int | None,
    past: int,
) -> tuple[Tensor, Tensor, Tensor]:
    skipped = past if kind == "dynamic" else 0
    a = HeadArguments(x, F.pad(weight, (skipped, 0)), bias, padding_l, kind == "dynamic")
    dx, dweight, dbias, _ = backward(a, F.pad(dout, (past, 0)), None)
    return dx, dweight[..., skipped:].clone(), dbias


_INPUTS = "Tensor x, Tensor weight, Tensor? bias, int? padding_l, int past"
for _kind in ("light", "dynamic"):
    library.define(f"{_kind}_forward({_INPUTS}) -> Tensor")
    library.define(f"{_kind}_backward(Tensor dout, {_INPUTS}) -> (Tensor, Tensor, Tensor)")
    library.impl(f"{_kind}_forward", partial(_forward, _kind), "CompositeImplicitAutograd")
    library.impl(f"{_kind}_backward", partial(_backward, _kind), "CompositeImplicitAutograd")
