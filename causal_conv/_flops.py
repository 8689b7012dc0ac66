"""Tells `FlopCounterMode` the work of our ops, as it would count torch's convolution of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import flop_counter

from ._runtime.torch_private import arguments_of

Arguments = Mapping[str, Any]
Shape = Sequence[int]


def _torch_backward(
    dy: Shape,
    x: Shape,
    weight: Shape,
    wants_dx: bool,
    wants_dweight: bool,
    transposed: bool = False,
) -> int:
    """Torch's own count, which changes between releases where there are groups."""
    shapes = [torch.Size(shape) for shape in (dy, x, weight)]
    bias = stride = padding = dilation = extra = groups = None
    count = flop_counter.flop_registry[torch.ops.aten.convolution_backward]
    options = bias, stride, padding, dilation, transposed, extra, groups
    mask = [wants_dx, wants_dweight, False]
    return count(*shapes, *options, mask, out_val=[*shapes[1:], None])  # type: ignore[no-any-return]


def _wanted(x: Tensor, weight: Tensor) -> tuple[bool, bool]:
    """These ops compute every gradient, and torch counts only those that autograd asks for."""
    is_tracked = x.requires_grad or weight.requires_grad
    return (x.requires_grad, weight.requires_grad) if is_tracked else (True, True)


def _depthwise(a: Arguments, _: Any) -> int:
    outputs: int = a["x"].numel() // (3 if a.get("gated") else 1)
    return 2 * outputs * a["weight"].size(-1)  # type: ignore[no-any-return]


def _depthwise_backward(a: Arguments, _: Any) -> int:
    (batch, channels, seqlen), width = a["x"].shape, a["weight"].shape[-1]
    shape = batch, channels // (3 if a.get("gated") else 1), seqlen
    return _torch_backward(shape, shape, (shape[1], 1, width), *_wanted(a["x"], a["weight"]))


def _heads(a: Arguments, _: Any) -> int:
    return 2 * a["x"].numel() * a["weight"].shape[2 if a["dynamic"] else 1]  # type: ignore[no-any-return]


def _heads_backward(a: Arguments, result: Any) -> int:
    if not a["dynamic"]:
        return _depthwise_backward(a, result)
    return _heads(a, result) * sum(_wanted(a["x"], a["weight"]))


def _general(a: Arguments, y: Tensor) -> int:
    weight: Tensor = a["weight"]
    centres: Tensor = a["input"] if "output_padding" in a else y  # each meets a whole filter
    return 2 * centres.numel() * (weight.numel() // weight.shape[0])


def _general_backward(a: Arguments, _: Any) -> int:
    shapes = a["dout"].shape, a["input"].shape, a["weight"].shape
    return _torch_backward(*shapes, a["wants_dx"], a["wants_dweight"], "output_padding" in a)


_FORMULAS: dict[Callable[[Arguments, Any], int], tuple[str, ...]] = {
    _depthwise: (
        *("causal_forward", "causal_forward_into", "split_forward", "split_forward_into"),
        *("causal_decode", "causal_update", "causal_update_into", "causal_update_view"),
        *("split_decode", "split_update", "split_update_view"),
        *("tree_forward", "tree_forward_view", "sglang_update", "sglang_update_view"),
        *("engine_prefill", "engine_prefill_into", "engine_prefill_view"),
        *("vllm_update", "vllm_update_into", "vllm_update_view"),
        *("vllm_early_update", "vllm_early_update_into", "vllm_early_update_view"),
    ),
    _depthwise_backward: ("causal_backward", "causal_backward_into", "split_backward"),
    _heads: ("heads_forward", "heads_forward_into"),
    _heads_backward: ("heads_backward",),
    _general: ("conv_forward", "conv_transpose_forward"),
    _general_backward: ("conv_backward", "conv_transpose_backward"),
}


def _register(name: str, formula: Callable[[Arguments, Any], int]) -> None:
    packet = getattr(torch.ops.causal_conv, name)
    names = [argument.name for argument in arguments_of(packet.default)]

    def count(*values: Any, out_val: Any = None, **keywords: Any) -> int:
        return formula(dict(zip(names, values, strict=False), **keywords), out_val)

    flop_counter.register_flop_formula(packet, get_raw=True)(count)


def register_formulas() -> None:
    for formula, names in _FORMULAS.items():
        for name in names:
            _register(name, formula)
