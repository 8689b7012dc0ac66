"""Hypothesis strategies for whole calls."""

import torch
from calls import Prefill, Update
from hypothesis import strategies as st
from support import DTYPES, LAYOUTS

layouts = st.sampled_from(["channel_last", "channel_first", *LAYOUTS])
dtypes = st.sampled_from(DTYPES)


def maybe(strategy):
    return st.none() | strategy


def lists_of(count, elements):
    return st.lists(elements, min_size=count, max_size=count)


@st.composite
def shared_fields(draw, seqlens):
    fields = {
        "batch": draw(st.sampled_from([2, 1, 3, 0])),
        "dim": draw(st.sampled_from([8, 16, 6, 7, 1, 24, 0])),
        "seqlen": draw(seqlens),
        "width": draw(st.sampled_from([4, 3, 2, 4, 1, 5, 7, 8, 9, 20])),
        "dilation": draw(st.sampled_from([1, 1, 1, 2, 3])),
        "layout": draw(layouts),
        "dtype": draw(dtypes),
        "weight_dtype": draw(maybe(dtypes)),
        "state_dtype": draw(maybe(dtypes)),
        "state_layout": draw(layouts),
        "index_dtype": draw(st.sampled_from([torch.int32, torch.int64])),
        "bias": draw(st.booleans()),
        "activation": draw(st.sampled_from(["silu", None])),
        "residual": draw(st.booleans()),
        "gated": draw(st.sampled_from([False, False, True])),
        "out_layout": draw(st.sampled_from([None, None, None, "channel_last", "time_slice"])),
    }
    if draw(st.sampled_from([False, False, True])):
        boundaries = draw(st.lists(st.integers(0, fields["seqlen"]), min_size=1, max_size=6))
        fields.update(batch=1, cu_seqlens=sorted(boundaries))
    return fields


@st.composite
def prefills(draw):
    call = Prefill(
        **draw(shared_fields(st.integers(0, 70) | st.integers(250, 300))),
        initial_spare=draw(maybe(st.integers(0, 2))),
        final_spare=draw(maybe(st.integers(0, 2))),
        dy_layout=draw(maybe(layouts)),
    )
    if call.cu_seqlens is None and draw(st.booleans()):
        runs = draw(st.lists(st.tuples(st.integers(-1, 2), st.integers(1, 9)), min_size=1))
        pattern = [value for value, length in runs for _ in range(length)]
        call.seq_idx = [pattern[i % len(pattern)] for i in range(call.batch * call.seqlen)]
    return call


@st.composite
def updates(draw):
    seqlens = st.just(1) | st.integers(0, 10) | st.integers(0, 70)
    call = Update(**draw(shared_fields(seqlens)), state_spare=draw(st.integers(0, 6)))
    count = call.sequences
    call.slots = 2 * count + 1
    slots = draw(st.permutations(range(call.slots)))
    if draw(st.booleans()):
        call.conv_state_indices = [
            draw(st.sampled_from([slot, slot, -1])) for slot in slots[:count]
        ]
        if draw(st.booleans()):
            choices = zip(slots[:count], slots[count:], strict=False)
            call.write_indices = [draw(st.sampled_from([other, own, -1])) for own, other in choices]
    call.has_initial_state = draw(maybe(lists_of(count, st.integers(0, 1))))
    if draw(st.booleans()):
        call.rollback = draw(maybe(lists_of(count, st.integers(0, call.state_spare))))
    else:
        call.cache_seqlens = draw(maybe(lists_of(count, st.integers(0, 2**31 - 1))))
    return call
