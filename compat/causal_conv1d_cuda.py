"""The compiled module of causal-conv1d, which older clients call directly.

Its functions take only positional arguments, and no two releases took the same count of them.
"""

from collections.abc import Callable
from typing import Any

import torch
from causal_conv1d.cpp_functions import (
    _activation,
    _causal_conv1d_fwd_cpp,
    _expect_buffer,
    _or_zeros,
    causal_conv1d_bwd_function,
    causal_conv1d_fwd_function,
    causal_conv1d_update_function,
)
from torch import Tensor

import causal_conv

__all__ = ["causal_conv1d_bwd", "causal_conv1d_fwd", "causal_conv1d_update"]

Releases = dict[int, Callable[..., Any]]  # by the count of arguments


def _backward_into(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dout: Tensor,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    dfinal_states: Tensor | None,
    dx: Tensor,
    dweight: Tensor,
    dbias: Tensor | None,
    dinitial_states: Tensor | None,
    silu: bool,
) -> None:
    _expect_buffer("dx", dx, x)
    _expect_buffer("dweight", dweight, weight)
    _expect_buffer("dbias", dbias, bias)
    wants_dinitial = dinitial_states is not None
    if wants_dinitial:
        initial_states = _or_zeros(initial_states, x, weight)
        _expect_buffer("dinitial_states", dinitial_states, initial_states)
    # A gradient has the dtype of its tensor, and callers sum those of a 16-bit filter in fp32.
    weight = weight.to(torch.promote_types(weight.dtype, dweight.dtype))
    if bias is not None and dbias is not None:
        bias = bias.to(torch.promote_types(bias.dtype, dbias.dtype))
    found: Any = causal_conv1d_bwd_function(
        x, weight, bias, dout, seq_idx, initial_states, dfinal_states, dx, wants_dinitial, silu
    )
    dweight.add_(found[1])
    if dbias is not None:
        dbias.add_(found[2])
    if dinitial_states is not None:
        dinitial_states.copy_(found[3])


def _update_into(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    silu: bool,
    cache_seqlens: Tensor | None,
    conv_state_indices: Tensor | None,
) -> None:
    _expect_buffer("out", out, x)
    causal_conv.causal_conv1d_update(
        x, conv_state, weight, bias, _activation(silu), cache_seqlens, conv_state_indices, out=out
    )


_FORWARD: Releases = {
    4: lambda x, w, b, silu: causal_conv1d_fwd_function(x, w, b, None, None, None, silu),
    5: lambda x, w, b, ids, silu: causal_conv1d_fwd_function(x, w, b, ids, None, None, silu),
    7: causal_conv1d_fwd_function,
    8: _causal_conv1d_fwd_cpp,
}
_BACKWARD: Releases = {
    6: lambda x, w, b, dout, dx, silu: _BACKWARD[7](x, w, b, dout, None, dx, silu),
    7: lambda x, w, b, dout, ids, dx, silu: causal_conv1d_bwd_function(
        x, w, b, dout, ids, None, None, dx, False, silu
    )[:3],
    10: causal_conv1d_bwd_function,
    12: torch.no_grad()(_backward_into),
}
_UPDATE: Releases = {
    5: lambda x, state, w, b, silu: causal_conv1d_update_function(x, state, w, b, silu, None, None),
    6: lambda x, state, w, b, silu, counts: causal_conv1d_update_function(
        x, state, w, b, silu, counts, None
    ),
    7: causal_conv1d_update_function,
    8: _update_into,
}


def _call(name: str, releases: Releases, arguments: tuple[Any, ...]) -> Any:
    if len(arguments) not in releases:
        expected = f"one of {list(releases)} arguments, by the release of causal-conv1d"
        raise TypeError(f"causal_conv: {name} takes {expected}, got {len(arguments)}")
    return releases[len(arguments)](*arguments)


def causal_conv1d_fwd(*arguments: Any) -> Any:
    return _call("causal_conv1d_fwd", _FORWARD, arguments)


def causal_conv1d_bwd(*arguments: Any) -> Any:
    return _call("causal_conv1d_bwd", _BACKWARD, arguments)


def causal_conv1d_update(*arguments: Any) -> Any:
    return _call("causal_conv1d_update", _UPDATE, arguments)
