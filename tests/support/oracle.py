"""The causal functions in fp64 numpy, written to be obviously right. It shares no code with them.

Each result is a `Sum`, whose `size` adds up the magnitudes of its terms: the error bound needs it.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np


class Sum(NamedTuple):
    value: np.ndarray
    size: np.ndarray

    @staticmethod
    def zeros(shape):
        return Sum(np.zeros(shape), np.zeros(shape))

    def add(self, where, value, size):
        self.value[where] += value
        self.size[where] += size


def sigmoid(z):
    return np.exp(-np.logaddexp(0, -z))


# name: (the function, its slope). A name that is missing here raises.
ACTIVATIONS = {
    None: (lambda z: z, np.ones_like),
    "silu": (lambda z: z * sigmoid(z), lambda z: sigmoid(z) * (1 + z * sigmoid(-z))),
}
ACTIVATIONS["swish"] = ACTIVATIONS["silu"]


def spans(batch, seqlen, cu_seqlens, seq_idx=None):
    """(row, tokens) of each sequence. Padding at either end of a row is no part of it."""
    if seq_idx is not None:
        real = [np.flatnonzero(ids >= 0) for ids in seq_idx]
        return [
            (row, slice(t[0], t[-1] + 1) if len(t) else slice(0, 0)) for row, t in enumerate(real)
        ]
    if cu_seqlens is None:
        return [(row, slice(0, seqlen)) for row in range(batch)]
    return [(0, slice(begin, end)) for begin, end in pairwise(cu_seqlens)]


@np.errstate(invalid="ignore", over="ignore")
def convolve(
    x,
    weight,
    bias=None,
    *,
    seq_idx=None,
    cu_seqlens=None,
    initial_states=None,
    activation=None,
    dilation=1,
    residual=None,
    round_product=None,
    final_len=0,
    dy=None,
    dfinal=None,
):
    """Returns y and final by name, and the gradient of each input by its name.

    With `round_product`, a function that rounds to x's dtype, x is LFM's (B, C, x).
    """
    activate, slope = ACTIVATIONS[activation]
    dim, width = weight.shape
    batch, _, seqlen = x.shape
    history = (width - 1) * dilation
    sequences = spans(batch, seqlen, cu_seqlens, seq_idx)
    shape = (batch, dim, seqlen)
    in_gate, out_gate, values = np.split(x, 3, 1) if round_product else (1, np.ones(shape), x)
    u = round_product(in_gate * values) if round_product else x
    past = np.zeros((len(sequences), dim, 0)) if initial_states is None else initial_states
    bias = np.zeros(dim) if bias is None else bias
    residual, dy = (np.zeros(shape) if given is None else given for given in (residual, dy))
    final = np.zeros((len(sequences), dim, final_len))
    dfinal = np.zeros_like(final) if dfinal is None else dfinal
    y, du, dgate, dresidual = (Sum.zeros(shape) for _ in range(4))
    dweight, dbias, dpast = Sum.zeros(weight.shape), Sum.zeros(dim), Sum.zeros(past.shape)
    is_live = np.zeros((batch, 1, seqlen), bool)

    for i, (row, tokens) in enumerate(sequences):
        here, length = np.s_[row, :, tokens], tokens.stop - tokens.start
        zeros = history + final_len
        stream = np.hstack([np.zeros((dim, zeros)), past[i], u[here]])
        start = stream.shape[1] - length
        own_ids = np.zeros(length) if seq_idx is None else seq_idx[row, tokens]
        ids = np.hstack([np.full(start, own_ids[0] if length else 0), own_ids])
        live = is_live[row, 0, tokens] = own_ids >= 0
        windows = [start - history + k * dilation + np.arange(length) for k in range(width)]
        counted = [live & (ids[window] == own_ids) for window in windows]
        taps = [
            np.where(c, stream[:, window], 0) for c, window in zip(counted, windows, strict=True)
        ]

        z = bias[:, None] + sum(weight[:, [k]] * taps[k] for k in range(width))
        size = abs(bias[:, None]) + sum(abs(weight[:, [k]] * taps[k]) for k in range(width))
        gate, added, incoming = (np.where(live, a[here], 0) for a in (out_gate, residual, dy))
        y.add(
            here,
            np.where(live, activate(z), 0) * gate + added,
            size * abs(gate),
        )
        last = np.arange(stream.shape[1] - final_len, stream.shape[1])
        kept = (ids[last] == ids[-1:]) & (ids[last] >= 0) if final_len else np.zeros(0, bool)
        final[i] = np.where(kept, stream[:, last], 0)

        dz = incoming * gate * slope(z)
        dz_size = abs(incoming * gate) * (1 + size if activation else 1)
        dstream = Sum.zeros(stream.shape)
        dstream.add(np.s_[:, last], np.where(kept, dfinal[i], 0), abs(dfinal[i]))
        for k in range(width):
            dstream.add(
                np.s_[:, windows[k]],
                np.where(counted[k], weight[:, [k]] * dz, 0),
                abs(weight[:, [k]]) * dz_size,
            )
            dweight.add(np.s_[:, k], (dz * taps[k]).sum(1), (dz_size * abs(taps[k])).sum(1))
        dbias.add(np.s_[:], dz.sum(1), dz_size.sum(1))
        du.add(here, dstream.value[:, start:], dstream.size[:, start:])
        dpast.add(i, dstream.value[:, zeros:start], dstream.size[:, zeros:start])
        dgate.add(here, incoming * z, abs(incoming) * size)
        dresidual.add(here, incoming, 0)

    dx = du
    if round_product:
        in_gate, values = np.where(is_live, in_gate, 0), np.where(is_live, values, 0)
        dx = Sum(
            np.concatenate([du.value * values, dgate.value, du.value * in_gate], 1),
            np.concatenate([du.size * abs(values), dgate.size, du.size * abs(in_gate)], 1),
        )
    results = {"y": y, "final": Sum(final, np.zeros_like(final)), "x": dx, "weight": dweight}
    return {**results, "bias": dbias, "initial_states": dpast, "residual": dresidual}


def update(
    x,
    pool,
    weight,
    bias=None,
    *,
    cache_seqlens=None,
    conv_state_indices=None,
    cu_seqlens=None,
    has_initial_state=None,
    write_indices=None,
    rollback=None,
    residual=None,
    **options,
):
    """Returns y, and the pool after the call."""
    _, dim, state_len = pool.shape
    y, after = Sum.zeros((x.shape[0], dim, x.shape[2])), pool.copy()
    for i, (row, tokens) in enumerate(spans(x.shape[0], x.shape[2], cu_seqlens)):
        slot = i if conv_state_indices is None else conv_state_indices[i]
        if slot < 0:
            continue
        fresh = has_initial_state is not None and not has_initial_state[i]
        state = np.zeros((dim, state_len)) if fresh else pool[slot]
        count = 0 if cache_seqlens is None else cache_seqlens[i]
        state = np.roll(state, -count, axis=1)
        if rollback is not None:
            state = np.hstack([np.zeros((dim, rollback[i])), state])[:, :state_len]
        here = np.s_[row : row + 1, :, tokens]
        added = None if residual is None else residual[here]
        result = convolve(
            x[here],
            weight,
            bias,
            initial_states=state[None],
            residual=added,
            final_len=state_len,
            **options,
        )
        y.add(here, *result["y"])
        target = slot if write_indices is None else write_indices[i]
        if target >= 0:
            turn = 0 if cache_seqlens is None else count + tokens.stop - tokens.start
            after[target] = np.roll(result["final"].value[0], turn, axis=1)
    return y, after
