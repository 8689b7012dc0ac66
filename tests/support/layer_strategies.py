"""Hypothesis strategies for the layers of VAEs and codecs, and for streams of them."""

import torch
from hypothesis import assume
from hypothesis import strategies as st

from support import DTYPES
from support.conv_calls import LAYOUTS, TransposedConv
from support.dense_calls import PROLOGUES, Dense, DenseUpdate
from support.strategies import index_dtypes, lists_of, maybe
from support.stream_calls import Streaming


@st.composite
def transposed_convs(draw):
    rank = draw(st.sampled_from([1, 2, 2, 3]))

    def each(*choices):
        return tuple(draw(st.sampled_from(choices)) for _ in range(rank))

    sizes, taps, padding = each(1, 2, 3, 6), each(1, 2, 3, 4), each(0, 0, 1, 3)
    stride, dilation = draw(st.sampled_from([(1,) * rank, each(1, 2, 3)])), each(1, 1, 2, 5)
    extra = tuple(
        draw(st.integers(0, max(pair) - 1)) for pair in zip(stride, dilation, strict=True)
    )
    for n, k, p, s, d, e in zip(sizes, taps, padding, stride, dilation, extra, strict=True):
        assume((n - 1) * s + (k - 1) * d + e >= 2 * p)
    groups, channels = draw(st.sampled_from([1, 2, 4])), st.sampled_from([1, 1, 3, 8])
    layouts = st.sampled_from(LAYOUTS)
    return TransposedConv(
        (draw(st.sampled_from([1, 2, 0])), groups * draw(channels), *sizes),
        groups * draw(channels),
        taps,
        stride,
        padding,
        dilation,
        groups,
        bias=draw(st.booleans()),
        dtype=draw(st.sampled_from(DTYPES)),
        layout=draw(layouts),
        weight_layout=draw(layouts),
        dy_layout=draw(layouts),
        tf32=draw(st.booleans()),
        output_padding=extra,
    )


@st.composite
def dense_calls(draw, kinds=("1d", "3d", "transposed"), dtypes=DTYPES, batches=(2, 1, 2, 1, 0)):
    def pick(*choices):
        return draw(st.sampled_from(choices))

    kind, groups = pick(*kinds), pick(1, 1, 1, 2, 8)
    counts = (8, 1, 3, 16) if groups > 1 else (8, 1, 3, 16, 32, 40)
    stride = (pick(1, 1, 2, 3), pick(1, 1, 2), pick(1, 1, 2))
    space = (pick(3, 4), pick(5, 7, 18)) if kind == "3d" else ()
    steps, final = pick(1, 2, 5) if space else pick(1, 2, 5, 47), pick(False, True)
    tokens = stride[0] * steps + (0 if final else draw(st.integers(0, stride[0] - 1)))
    is_transposed, layouts = kind == "transposed", ["channels_last", *LAYOUTS]
    return Dense(
        (pick(*batches), groups * pick(*counts), tokens, *space),
        groups * pick(*counts),
        (pick(3, 1, 2, 4, 7), *(pick(3, 1, 2) for _ in space)),
        stride,
        (pick(1, 0, 2), pick(1, 0)),
        (1 if is_transposed else pick(1, 1, 3), 1, pick(1, 1, 2)),
        groups,
        padding_mode=pick("zeros", "replicate", "reflect"),
        start="zeros" if is_transposed else pick("zeros", "replicate"),
        prologue=pick(*PROLOGUES),
        residual=not is_transposed and pick(False, True),
        states=pick(False, True),
        final=final,
        transposed=is_transposed,
        dtype=pick(*dtypes),
        layout=pick(*layouts),
        tf32=pick(False, True),
        bias=pick(True, False),
        other_layout=pick(None, *layouts),
        weight_layout=pick("contiguous", *LAYOUTS),
    )


@st.composite
def some_slots(draw, rows, slots):
    """Distinct ones, with padding among them."""
    chosen = draw(st.permutations(range(slots)))[:rows]
    return [draw(st.sampled_from([slot, slot, slot, -1])) for slot in chosen]


@st.composite
def dense_updates(draw):
    call = draw(dense_calls(("1d", "transposed"), batches=(3, 1, 2)))
    rows, channels, tokens = call.input
    call.input = rows, channels, tokens - tokens % call.stride[0]
    slots = rows + draw(st.integers(0, 3))
    return DenseUpdate(
        **vars(call) | {"states": False, "repeats_prologue": False},
        slots=slots,
        conv_state_indices=draw(some_slots(rows, slots) | st.none()),
        has_initial_state=draw(maybe(lists_of(rows, st.integers(0, 1)))),
        index_dtype=draw(index_dtypes),
        state_dtype=draw(st.sampled_from([None, None, None, torch.float32])),
    )


@st.composite
def streams(draw):
    def pick(*choices):
        return draw(st.sampled_from(choices))

    layers, channels = [], pick(8, 1, 3)
    for _ in range(draw(st.integers(1, 4))):
        kind = pick("dense", "dense", "transposed", "depthwise")
        filters = channels if kind == "depthwise" else pick(8, 1, 3, 16)
        layer = Dense(
            (1, channels, 0),
            filters,
            (pick(3, 1, 2, 4, 7),),
            stride=(1 if kind == "depthwise" else pick(1, 2, 3),),
            dilation=(1 if kind == "transposed" else pick(1, 1, 3),),
            groups=channels if kind == "depthwise" else 1,
            start=pick("zeros", "replicate") if kind == "dense" else "zeros",
            prologue=pick("", "elu", "silu"),
            transposed=kind == "transposed",
        )
        layers.append(layer)
        channels = filters
    slots = draw(st.integers(1, 4))
    rows = st.integers(1, slots).flatmap(lambda n: some_slots(n, slots) | st.just(n))
    steps = st.tuples(st.sampled_from([1, 1, 2, 5, 0]), rows, some_slots(1, slots) | st.just([]))
    return Streaming(layers, slots, draw(st.lists(steps, min_size=3, max_size=8)))
