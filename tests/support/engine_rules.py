"""What vLLM and SGLang do to their slots and buffers, in fp64 numpy, one token at a time."""

from itertools import pairwise

import numpy as np

from . import oracle, to_numpy

BUFFERS = ("conv_state", "conv_states", "intermediate_conv_window", "retrieve_parent_token")


def along_paths(history, tokens, parents, weight, bias, activation):
    """For (dim, n) tokens: the outputs, and the (n, dim, history) state after each."""
    y, states = oracle.Sum.zeros(tokens.shape), []
    for t, parent in enumerate(parents):
        before, token = history if parent < 0 else states[parent], tokens[:, t : t + 1]
        result = oracle.convolve(
            token[None], weight, bias, initial_states=before[None], activation=activation
        )["y"]
        y.add(np.s_[:, t], result.value[0, :, 0], result.size[0, :, 0])
        states.append(np.hstack([before, token])[:, 1:])
    return y, np.array(states)


def parents_from_links(first_child, next_sibling):
    parents = [-1] + [0] * (len(first_child) - 1)
    for token, child in enumerate(first_child):
        while child > 0:
            parents[child] = token
            child = next_sibling[child]
    return parents


def links_from_parents(parents):
    first_child, next_sibling = [-1] * len(parents), [-1] * len(parents)
    for token in reversed(range(1, len(parents))):
        next_sibling[token], first_child[parents[token]] = first_child[parents[token]], token
    return first_child, next_sibling


def sequences_of(array, a, is_prefill):
    """Views (dim, n) of x, or of an array like it."""
    if a.get("query_start_loc") is None:
        return list(array if array.ndim == 3 else array[..., None])
    packed = array if is_prefill else array.T
    spans = list(pairwise(a["query_start_loc"]))
    if a.get("seq_lens_cpu") is not None:
        spans = spans[: len(a["seq_lens_cpu"])]
    return [packed[:, begin:end] for begin, end in spans]


def serve(engine, arguments):
    """The result of a call by keywords, and by name the buffers that it leaves."""
    a = {name: to_numpy(value) for name, value in arguments.items() if value is not None}
    after = {name: a[name].copy() for name in BUFFERS if name in a}
    is_prefill = "conv_states" in a
    pool = after["conv_states" if is_prefill else "conv_state"]
    slots = a.get("cache_indices", a.get("conv_state_indices"))
    null = a.get("null_block_id", 0) if engine == "vllm" else a.get("pad_slot_id", -1)
    accepted = a.get("num_accepted_tokens", a.get("num_accept_tokens"))
    activation = "silu" if arguments.get("activation", is_prefill) else None
    length = a["weight"].shape[1] - 1

    y = oracle.Sum.zeros(a["x"].shape)
    views = zip(*(sequences_of(array, a, is_prefill) for array in (a["x"], *y)), strict=True)
    for i, (tokens, values, sizes) in enumerate(views):
        if slots is not None and i >= len(slots):
            break
        slot, n = i if slots is None else slots[i].flat[0], tokens.shape[1]
        if n == 0 or (slots is not None and (slot < 0 or slot == null)):
            continue
        first = 0 if accepted is None else max(accepted[i], 1) - 1
        history = pool[slot, :, first : first + length].copy()
        if is_prefill and not ("has_initial_state" in a and a["has_initial_state"][i]):
            history[:] = 0
        parents = range(-1, n - 1)
        if "retrieve_next_token" in a:
            links = a["retrieve_next_token"][i, :n], a["retrieve_next_sibling"][i, :n]
            parents = parents_from_links(*links)
            after["retrieve_parent_token"][i, :n] = np.maximum(parents, 0)
        (values[:], sizes[:]), states = along_paths(
            history, tokens, parents, a["weight"], a.get("bias"), activation
        )
        if "intermediate_conv_window" in a:
            row = a["intermediate_state_indices"][i] if "intermediate_state_indices" in a else i
            after["intermediate_conv_window"][row, :n] = states
        kept = np.hstack([history, tokens])[:, n if accepted is None else 1 :]
        pool[slot, :, : kept.shape[1]] = kept
    if size := a.get("output_split_size"):
        planes = (len(y[0]) // size, size, y[0].shape[1])
        y = oracle.Sum(*(part.reshape(planes).transpose(0, 2, 1) for part in y))
    return y, after
