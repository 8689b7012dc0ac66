"""Runs a delta net's own recurrence, on queries and keys that are normalised already."""

from typing import Any

import torch
from torch import Tensor

from .call import Call
from .packages import Function

# The logarithm of a decay that leaves 1e-13 of a state. A chunked recurrence subtracts running sums
# of these logarithms, so a much lower one would cost the other tokens their precision.
_FORGET = -30.0


def recur(
    layer: Any, call: Call, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> Tensor:
    """Returns the output, and advances the cache. All tensors are (batch, seqlen, heads, ...)."""
    state, kept, cu_seqlens = call.recurrent_state(), call.recurrent_states_to_keep(), None
    if (documents := call.documents) is not None:
        takes_boundaries = "cu_seqlens" in Function(layer, layer.chunked_recurrence, q.device).takes
        # Boundaries bring a state for each document, and a cache has one for each row.
        fits_cache = call.cache is None or (state is None and not kept and len(q) == 1)
        if takes_boundaries and fits_cache and documents.has_cu_seqlens():
            cu_seqlens = documents.cu_seqlens()
        else:
            g = _fill(g, documents.starts, _FORGET)
    if call.skipped is not None:  # such a token leaves the state as it is
        g, beta = _fill(g, call.skipped, 0), _fill(beta, call.skipped, 0)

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


def _fill(x: Tensor, tokens: Tensor, value: float) -> Tensor:
    return x.masked_fill(tokens.to(x.device).view(*tokens.shape, *[1] * (x.ndim - 2)), value)


def _run(
    layer: Any, call: Call, tensors: Any, state: Tensor | None, **packing: Tensor
) -> tuple[Tensor, Any]:
    q, k, v, g, beta = tensors
    is_step = state is not None and q.shape[1] == 1
    name = layer.stepped_recurrence if is_step else layer.chunked_recurrence
    recurrence = Function(layer, name, q.device)
    group = int(v.shape[2] // k.shape[2])  # under `jit.trace` a size is a tensor on the CPU
    if group > 1 and not recurrence.is_recent_fla:  # that alone takes fewer key heads
        q, k = q.repeat_interleave(group, dim=2), k.repeat_interleave(group, dim=2)
    output, state = recurrence(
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
