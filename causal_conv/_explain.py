"""Says what a call would run, and what it must cost, without running it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ._causal.functions import (
    causal_conv1d_fn,
    causal_conv1d_update,
    gated_conv1d_fn,
    gated_conv1d_update,
)
from ._dense import functions as dense
from ._dense.arguments import Prologue
from ._general.arguments import INTEGERS
from ._general.functions import (
    autocast,
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    runs_our_kernels,
)
from ._light.functions import dynamicconv1d, lightconv1d
from ._runtime.extension import Trace, has_kernels, trace_kernels
from ._split.functions import split_conv1d_fn, split_conv1d_update
from ._tree.functions import tree_conv1d
from .engines import sglang, vllm

Arguments = Mapping[str, Any]


@dataclass(frozen=True)
class Explanation:
    """Kernel names are for people, and may change. Several launches are joined by " + "."""

    kernel: str
    backward_kernel: str | None  # None for an update, or a call that has no gradient
    flops: int  # forward: a multiply and an add for each tap of each output
    bytes: int  # forward: each input read once, and each output written once
    reason: str | None = (
        None  # why a generic kernel, the reference or torch runs, or what is faster
    )


def _size(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _pool(arguments: Arguments) -> Tensor | None:
    pool: Tensor | None = arguments.get("conv_state", arguments.get("conv_states"))
    return pool


def _causal_cost(arguments: Arguments, y: Tensor) -> tuple[int, int]:
    """FLOPs, and the bytes beyond a single pass over each argument and result."""
    flops, pool = 2 * y.numel() * arguments["weight"].shape[-1], _pool(arguments)
    if pool is None:
        return flops, 0
    boundaries = arguments.get("cu_seqlens", arguments.get("query_start_loc"))
    sequences = y.shape[0] if boundaries is None else len(boundaries) - 1
    passes = 1 if "parents" in arguments else 2  # a tree only reads its state
    return flops, passes * sequences * _size(pool[:1]) - _size(pool)  # only the slots in use move


def _split_cost(arguments: Arguments, _: Tensor) -> tuple[int, int]:
    return _causal_cost(arguments, arguments["x"])  # the parts together have its shape


def _conv_cost(arguments: Arguments, y: Tensor) -> tuple[int, int]:
    return 2 * y.numel() * arguments["weight"].shape[1:].numel(), 0


def _transposed_cost(arguments: Arguments, _: Tensor) -> tuple[int, int]:
    return _conv_cost(arguments, arguments["input"])


def _dense_cost(arguments: Arguments, y: Tensor, transposed: bool = False) -> tuple[int, int]:
    flops, _ = _conv_cost(arguments, arguments["x"] if transposed else y)
    return flops, _causal_cost(arguments, y)[1]


_DENSE = (dense.dense_conv1d_fn, dense.causal_conv3d_fn, dense.dense_conv1d_update)
_DENSE_TRANSPOSED = (dense.transposed_conv1d_fn, dense.transposed_conv1d_update)
_PLAIN = (conv1d, conv2d, conv3d)
_TRANSPOSED = (conv_transpose1d, conv_transpose2d, conv_transpose3d)
_GENERAL = (*_PLAIN, *_TRANSPOSED)
_COSTS: dict[Callable[..., Any], Callable[[Arguments, Tensor], tuple[int, int]]] = {
    causal_conv1d_fn: _causal_cost,
    causal_conv1d_update: _causal_cost,
    gated_conv1d_fn: _causal_cost,
    gated_conv1d_update: _causal_cost,
    split_conv1d_fn: _split_cost,
    split_conv1d_update: _split_cost,
    tree_conv1d: _causal_cost,
    **dict.fromkeys((vllm.causal_conv1d_fn, vllm.causal_conv1d_update), _causal_cost),
    **dict.fromkeys((sglang.causal_conv1d_fn, sglang.causal_conv1d_update), _causal_cost),
    lightconv1d: _causal_cost,
    dynamicconv1d: lambda arguments, y: (2 * y.numel() * arguments["weight"].shape[2], 0),
    **dict.fromkeys(_PLAIN, _conv_cost),
    **dict.fromkeys(_TRANSPOSED, _transposed_cost),
    **dict.fromkeys(_DENSE, _dense_cost),
    **dict.fromkeys(_DENSE_TRANSPOSED, partial(_dense_cost, transposed=True)),
}
_DESTINATIONS = ("out", "final_states_out")
# The least widths at which an FFT was measured to win. It never did against 16-bit taps on tensor
# cores.
_FFT_BEATS_REGISTERS, _FFT_BEATS_FP32_TAPS = 1024, 3072
_BEYOND_AN_FFT = ("seq_idx", "cu_seqlens", "initial_states")


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Describes `fn(*args, **kwargs)`, for one of this package's functions.

    The arguments are checked as in a real call, and scratch results are allocated, but no kernel
    of ours starts and no argument is written.
    """
    if fn not in _COSTS:
        names = ", ".join(dict.fromkeys(known.__name__ for known in _COSTS))
        raise TypeError(f"causal_conv: fn must be one of {names}, got {fn!r}")
    bound = inspect.signature(fn).bind(*args, **kwargs)
    bound.apply_defaults()
    tensors = {name: value for name, value in bound.arguments.items() if isinstance(value, Tensor)}
    first = next(iter(tensors.values()), None)
    on_reference = first is not None and (first.is_meta or not has_kernels(first))
    is_general = fn in (*_GENERAL, *_DENSE, *_DENSE_TRANSPOSED)
    on_torch = is_general and first is not None and not runs_our_kernels(first)
    if on_torch:  # meta tensors ignore autocast
        tensors = {name: autocast(tensor) for name, tensor in tensors.items()}
    on_reference |= on_torch

    def stand_for(tensor: Tensor) -> Tensor:
        return _alias(tensor.to("meta") if on_reference else tensor)

    aliases = {name: stand_for(tensor) for name, tensor in tensors.items()}
    arguments = {**bound.arguments, **aliases}
    if isinstance(prologue := arguments.get("prologue"), Prologue):
        values = [stand_for(v) if isinstance(v, Tensor) else v for v in prologue]
        arguments["prologue"] = Prologue._make(values)
    arguments |= arguments.pop("kwargs", {})  # `bind` nests what a function's `**kwargs` takes.

    with trace_kernels(dry_run=True) as kernels:
        results = _as_tuple(fn(**arguments))
    flops, extra_bytes = _COSTS[fn](arguments, results[0])
    moved = {id(tensor): _size(tensor) for tensor in (*aliases.values(), *results)}
    is_constant = _pool(arguments) is not None or results[0].dtype in INTEGERS
    backward = Trace() if is_constant else _backward_kernels(fn, arguments)

    kernel = " + ".join(kernels) or "none"
    reason = _why_generic(kernels, backward) or _why_an_fft([*kernels, *backward], arguments)
    backward_kernel = " + ".join(backward) or "none"
    if first is not None and on_reference and not first.is_meta:
        kernel = backward_kernel = "torch" if on_torch else "reference"
        reason = f"this build has no kernel for {fn.__name__} on {first.device.type}"
    traffic = sum(moved.values()) + extra_bytes
    return Explanation(kernel, None if is_constant else backward_kernel, flops, traffic, reason)


def _why_generic(*traces: Trace) -> str | None:
    """One sentence that groups the tuned families by what they do not take."""
    generic = [trace for trace in traces if any(name.startswith("generic") for name in trace)]
    declined = dict.fromkeys(pair for trace in generic for pair in trace.declined)
    clauses = []
    for cause in dict.fromkeys(cause for _, cause in declined):
        *others, last = (family for family, its_cause in declined if its_cause == cause)
        subject = f"{', '.join(others)} and {last} do" if others else f"{last} does"
        clauses.append(f"{subject} not take {cause}")
    return ("; ".join(clauses) or "no tuned kernel does all of this call") if generic else None


def _why_an_fft(kernels: Sequence[str], arguments: Arguments) -> str | None:
    """Only for a call that one FFT of each row could make."""
    if any(name.startswith("wide_register") for name in kernels):
        least = _FFT_BEATS_REGISTERS
    elif "wide_tensor_forward" in kernels and arguments["weight"].dtype == torch.float32:
        least = _FFT_BEATS_FP32_TAPS
    else:
        return None
    is_plain = _pool(arguments) is None and all(arguments.get(n) is None for n in _BEYOND_AN_FFT)
    if not is_plain or arguments["weight"].shape[-1] < least:
        return None
    return f"from {least} taps on, torch.fft can be faster: see docs/wide-filters.md"


def _alias(tensor: Tensor) -> Tensor:
    """The same memory as an ordinary tensor: no history, and a version counter of its own."""
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        offset = int(tensor.storage_offset())
        return alias.set_(tensor.untyped_storage(), offset, tensor.shape, tensor.stride())


def _as_tuple(result: Tensor | tuple[Any, ...]) -> tuple[Tensor, ...]:
    """The tensors of a result, which may be nested."""
    return sum(map(_as_tuple, result), ()) if isinstance(result, tuple) else (result,)


def _backward_kernels(fn: Callable[..., Any], arguments: Arguments) -> Trace:
    # A trace belongs to a thread, so autograd must stay on this one.
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.set_multithreading_enabled(False),
    ):
        kept = {name: value for name, value in arguments.items() if name not in _DESTINATIONS}
        weight = kept["weight"] = kept["weight"].detach().requires_grad_()
        leaves = [weight]
        # General convolution computes only the gradients that are asked for.
        if name := "input" if fn in _GENERAL else "x" if "prologue" in kept else None:
            kept[name] = kept[name].detach().requires_grad_()
            leaves.append(kept[name])
        with trace_kernels(dry_run=True):
            results = tuple(result for result in _as_tuple(fn(**kept)) if result.requires_grad)
        with trace_kernels(dry_run=True) as kernels:
            torch.autograd.grad(results, leaves, [torch.empty_like(result) for result in results])
    return kernels
