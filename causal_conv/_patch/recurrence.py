"""Runs a delta net's own recurrence, on queries and keys that are normalised already."""

import functools
import inspect
import re
import sys
from typing import Any

import torch
from torch import Tensor

from .._runtime.torch_private import constant_when_compiled
from .call import Call
from .source import mentions

# The logarithm of a decay that leaves 1e-13 of a state. A chunked recurrence subtracts running sums
# of these logarithms, so a much lower one would cost the other tokens their precision.
_FORGET = -30.0
_TAKES_NO_BOUNDARIES = (
    "this batch is packed, and the model's recurrence takes no document boundaries. Its state is "
    "made to decay at each one instead, which keeps documents apart only to within rounding, and "
    "does not stop a NaN. flash-linear-attention on a GPU takes them."
)


def recur(
    layer: Any, call: Call, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> Tensor:
    """Returns the output, and advances the cache. All tensors are (batch, seqlen, heads, ...)."""
    state, kept, cu_seqlens = call.recurrent_state(), call.recurrent_states_to_keep(), None
    if (documents := call.documents) is not None:
        takes_boundaries, _ = _abilities(layer, layer.chunked_recurrence, q)
        # Boundaries bring a state for each document, and a cache has one for each row.
        fits_cache = call.cache is None or (state is None and not kept and len(q) == 1)
        if takes_boundaries and fits_cache and documents.has_cu_seqlens():
            cu_seqlens = documents.cu_seqlens()
        else:
            starts = documents.starts().to(g.device)
            g = g.masked_fill(starts.view(*starts.shape, *[1] * (g.ndim - 2)), _FORGET)
        if not takes_boundaries:
            documents.warn_once_if_packed(_TAKES_NO_BOUNDARIES)

    if cu_seqlens is not None:
        one_row = [tensor.flatten(0, 1)[None] for tensor in (q, k, v, g, beta)]
        output, state = _run(layer, call, one_row, None, cu_seqlens=cu_seqlens.to(q.device))
        call.store_recurrent([] if state is None else [state[-1:]])
        return output.reshape(v.shape)

    pieces: Any = [(q, k, v, g, beta)]
    if kept:  # those tokens go one by one, so that there is a state after each
        lengths = [length for length in (call.seqlen - kept, *[1] * kept) if length]
        pieces = zip(*(tensor.split(lengths, dim=1) for tensor in pieces[0]), strict=True)
    outputs, states = [], []
    for piece in pieces:
        output, state = _run(layer, call, piece, state)
        outputs.append(output)
        states.append(state)
    call.store_recurrent(states)
    return torch.cat(outputs, dim=1) if kept else outputs[0]


def _run(
    layer: Any, call: Call, tensors: Any, state: Tensor | None, **packing: Tensor
) -> tuple[Tensor, Any]:
    q, k, v, g, beta = tensors
    is_step = state is not None and q.shape[1] == 1
    name = layer.stepped_recurrence if is_step else layer.chunked_recurrence
    group = int(v.shape[2] // k.shape[2])  # under `jit.trace` a size is a tensor on the CPU
    if group > 1 and not _abilities(layer, name, q)[1]:
        q, k = q.repeat_interleave(group, dim=2), k.repeat_interleave(group, dim=2)
    output, state = (_hub_kernel(layer, name) or getattr(layer.modeling, name))(
        q,
        k,
        v,
        g=g,
        beta=beta,
        initial_state=state,
        output_final_state=call.cache is not None,
        use_qk_l2norm_in_kernel=False,
        **packing,
        **call.keywords,
    )
    return output, None if state is None else state.float()


def _hub_kernel(layer: Any, name: str) -> Any:
    """The recurrence that `kernelize` has given this layer in place of its file's, if any."""
    hub_name = getattr(getattr(layer.modeling, name), "kernel_layer_name", None)
    wrapper = getattr(layer, "_kernel_funcs", {}).get(hub_name)
    is_replaced = wrapper is not None and wrapper.forward.__func__ is not type(wrapper).forward
    return wrapper if is_replaced else None


def _abilities(layer: Any, name: str, q: Tensor) -> Any:
    """Whether a recurrence takes `cu_seqlens`, and whether fewer key heads than value heads."""
    # transformers runs its PyTorch code when exporting, and torch 2.11 says so when compiling too.
    device_type = None if torch.compiler.is_exporting() else q.device.type
    hub_kernel = _hub_kernel(layer, name)
    from_hub = None if hub_kernel is None else hub_kernel.forward.__func__
    return _look_up(layer.modeling.__name__, layer.unfused.__name__, name, from_hub, device_type)


@constant_when_compiled
def _look_up(
    module: str, layer: str, name: str, from_hub: Any, device_type: str | None
) -> tuple[bool, bool]:
    modeling = sys.modules[module]
    recurrence = from_hub or getattr(modeling, name)
    return _inspect(getattr(modeling, layer).forward, recurrence, device_type)


@functools.cache
def _inspect(forward: Any, recurrence: Any, device_type: str | None) -> tuple[bool, bool]:
    if isinstance(recurrence, torch.nn.Module):  # the `kernels` package puts the function in one
        recurrence = _closure(type(recurrence).forward).get("func", recurrence.forward)
    # transformers wraps its PyTorch function in one that calls fla's, where it can.
    recurrence = inspect.unwrap(recurrence, stop=lambda f: "implementation" in _closure(f))
    if "implementation" in (choice := _closure(recurrence)):
        devices = choice.get("supported_devices") or (device_type,)
        runs_package = device_type is not None and device_type in devices
        recurrence = choice["implementation" if runs_package else "torch_function"]

    takes_boundaries = "cu_seqlens" in inspect.signature(recurrence).parameters
    # From 5.23 on the layers leave the repeat to every recurrence.
    takes_groups = not mentions(forward, "repeat_interleave")
    return takes_boundaries, takes_groups or _is_recent_fla(recurrence)


def _closure(function: Any) -> Any:
    return inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}


def _is_recent_fla(recurrence: Any) -> bool:
    if getattr(recurrence, "__module__", "").partition(".")[0] != "fla":
        return False
    release = re.findall(r"\d+", getattr(sys.modules["fla"], "__version__", ""))
    return [*map(int, release[:3])] >= [0, 6, 2]
