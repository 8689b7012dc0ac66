"""Hypothesis strategies for whole calls."""

import torch
from hypothesis import assume, given, seed, settings
from hypothesis import strategies as st

from causal_conv._runtime.checks import ACTIVATIONS
from support import DTYPES, LAYOUTS
from support.calls import Prefill, Update
from support.conv_calls import LAYOUTS as CONV_LAYOUTS
from support.conv_calls import Conv
from support.engine_steps import EngineStep
from support.head_calls import FILTER_ORDERS, HeadCall
from support.split_calls import InParts, Split, SplitUpdate
from support.tree_calls import Tree

layouts = st.sampled_from(["channel_last", "channel_first", *LAYOUTS])
dtypes = st.sampled_from(DTYPES)
index_dtypes = st.sampled_from([torch.int32, torch.int64])
activations = st.sampled_from(ACTIVATIONS[::-1])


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
        "width": draw(st.sampled_from([4, 3, 2, 4, 1, 5, 7, 8, 9, 20, 45, 260])),
        "dilation": draw(st.sampled_from([1, 1, 1, 2, 3, 8, 16])),
        "layout": draw(layouts),
        "dtype": draw(dtypes),
        "weight_dtype": draw(maybe(dtypes)),
        "state_dtype": draw(maybe(dtypes)),
        "state_layout": draw(layouts),
        "index_dtype": draw(index_dtypes),
        "bias": draw(st.booleans()),
        "activation": draw(activations),
        "residual": draw(st.booleans()),
        "gated": draw(st.sampled_from([False, False, True])),
        "out_layout": draw(st.sampled_from([None, None, None, "channel_last", "time_slice"])),
    }
    if fields["width"] <= 9 and draw(st.integers(0, 7)) == 7:  # More would slow the oracle.
        fields["dilation"] = draw(st.sampled_from([33, 64, 130, 301]))
    if draw(st.sampled_from([False, False, True])):
        boundaries = draw(st.lists(st.integers(0, fields["seqlen"]), min_size=1, max_size=6))
        fields.update(batch=1, cu_seqlens=sorted(boundaries))
    return fields


@st.composite
def rows_of_ids(draw, seqlen):
    """Documents and padding in any order, often with more padding at either end."""
    lengths = st.integers(1, draw(st.sampled_from([9, 200])))
    runs = draw(st.lists(st.tuples(st.integers(-1, 2), lengths), min_size=1, max_size=8))
    pattern = [value for value, length in runs for _ in range(length)]
    before, after = (draw(st.just(0) | st.integers(0, seqlen)) for _ in range(2))
    return [
        pattern[t % len(pattern)] if before <= t < seqlen - after else -1 for t in range(seqlen)
    ]


@st.composite
def prefills(draw):
    call = Prefill(
        **draw(shared_fields(st.integers(0, 70) | st.integers(250, 300))),
        initial_spare=draw(maybe(st.integers(0, 2))),
        final_spare=draw(maybe(st.integers(0, 2))),
        dy_layout=draw(maybe(layouts)),
    )
    if call.cu_seqlens is None and draw(st.booleans()):
        call.seq_idx = [i for _ in range(call.batch) for i in draw(rows_of_ids(call.seqlen))]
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


@st.composite
def splits(draw, calls=None):
    call = draw(prefills() | updates() if calls is None else calls)
    heads = draw(st.lists(st.sampled_from([4, 1, 3, 8, 17, 64]), min_size=1, max_size=4))
    fields = vars(call) | {"gated": False, "residual": False, "out_layout": None}
    fields["sizes"] = tuple(head * draw(st.sampled_from([1, 1, 2, 3])) for head in heads)
    fields["l2norm"] = tuple(draw(st.sampled_from([head, head, None])) for head in heads)
    fields["eps"] = draw(st.sampled_from([1e-6, 0.5]))
    if isinstance(call, Update):
        return SplitUpdate(**fields)
    unused = draw(st.sets(st.sampled_from(range(len(heads))), max_size=len(heads) - 1))
    return Split(**fields, unused=tuple(unused))


@st.composite
def with_shared_memory(draw, calls):
    """One of `calls`, with some of the sharing that docs/reference.md permits."""
    call = draw(calls)
    if not isinstance(call, InParts) and draw(st.booleans()):
        # Whole packs and single elements meet only in aligned tensors, which are otherwise rare.
        call.dim, call.dilation, call.gated = 8, 1, False
        call.layout = draw(st.sampled_from(["channel_last", "channel_first"]))
        call.width = draw(st.sampled_from([12, 4]))
    permitted = []
    if isinstance(call, Prefill):
        permitted.append(("final_states_out", "initial_states"))
    if not call.gated and not isinstance(call, InParts):
        permitted.append(("out", "residual"))
        if isinstance(call, Update) and call.seqlen == 1 and call.cu_seqlens is None:
            permitted += [("out", "x"), ("residual", "x")]
    assume(permitted)
    call.shared = tuple(dict(draw(st.lists(st.sampled_from(permitted), min_size=1))).items())
    call.residual |= ("out", "residual") in call.shared
    if ("final_states_out", "initial_states") in call.shared:
        call.initial_spare = call.final_spare = call.initial_spare or 0
    return call


def trees():
    return st.builds(
        Tree,
        batch=st.integers(0, 4),
        dim=st.sampled_from([8, 1, 5, 36]),
        seqlen=st.integers(0, 12) | st.sampled_from([33, 64, 65]),
        width=st.integers(1, 10),
        spare=st.integers(0, 2),
        dtype=dtypes,
        state_dtype=st.sampled_from([None, torch.float32]),
        layout=layouts,
        pool_layout=layouts,
        order=st.permutations(range(4)),
        indexed=st.booleans(),
    )


@st.composite
def engine_steps(draw):
    engine, is_prefill = draw(st.sampled_from(["vllm", "sglang"])), draw(st.booleans())
    is_packed = is_prefill or (engine == "vllm" and draw(st.booleans()))
    count, longest = draw(st.integers(1, 4)), 20 if is_prefill else 9
    if is_packed:
        lengths = draw(lists_of(count, st.integers(0, longest)))
    else:
        lengths = [draw(st.just(1) | st.integers(1, longest))] * count
    # Slot 0 is vLLM's padding, and a slot like any other in SGLang.
    slots = draw(st.permutations(range(count + 2)))[:count]
    call = EngineStep(
        engine=engine,
        is_prefill=is_prefill,
        is_packed=is_packed,
        lengths=lengths,
        slots=[draw(st.sampled_from([slot, slot, slot, -1])) for slot in slots],
        dim=draw(st.sampled_from([8, 24, 6, 7, 132])),
        width=draw(st.sampled_from([4, 4, 3, 2, 5, 8, 11])),
        spare=draw(st.integers(0, 3)),
        dtype=draw(dtypes),
        state_dtype=draw(st.sampled_from([None, None, torch.float32])),
        index_dtype=draw(index_dtypes),
        layout=draw(layouts),
        pool_layout=draw(layouts),
        activation=draw(st.sampled_from(["silu", None])),
    )
    if is_prefill:
        call.has_initial_state = draw(maybe(lists_of(count, st.integers(0, 1))))
        call.planes = draw(
            st.sampled_from([n for n in (0, 1, 2, 3, 6) if call.dim % (n or 1) == 0])
        )
        return call
    if draw(st.booleans()):
        call.spare += max(*lengths, 1) - 1  # A slot must have room for the drafts.
        call.accepted = draw(lists_of(count, st.integers(0, call.spare + 1)))
    if engine == "vllm" and not is_packed and lengths[0] == 1:
        call.in_place = draw(st.booleans())
    if engine == "sglang":
        parents = st.tuples(st.just(-1), *(st.integers(0, t) for t in range(lengths[0] - 1)))
        call.trees = draw(maybe(lists_of(count, parents)))
        call.window_order = draw(maybe(st.permutations(range(4))))
    return call


@st.composite
def head_calls(draw, **fixed):
    """`fixed` are strategies that take the place of those below."""
    heads, width = draw(st.integers(1, 3)), draw(st.sampled_from([3, 7, 1, 8, 9, 16, 31, 33, 70]))
    fields = {
        "batch": st.sampled_from([2, 1, 5, 0]),
        "dim": st.sampled_from([8, 4, 1, 3, 12, 32]),
        "seqlen": st.sampled_from([16, 48, 1, 264]) | st.integers(0, 70),
        "padding_l": maybe(st.integers(0, width - 1)),
        "layout": layouts,
        "filter_order": maybe(st.sampled_from(list(FILTER_ORDERS))),
        "dtype": dtypes,
        "weight_dtype": maybe(dtypes),
        "state_dtype": maybe(dtypes),
        "state_layout": layouts,
        "bias": st.booleans(),
    }
    call = HeadCall(heads=heads, width=width, **draw(st.fixed_dictionaries(fields | fixed)))
    call.dim *= heads
    if call.padding_l is None:
        call.initial_spare, call.final_spare = (draw(maybe(st.integers(0, 2))) for _ in range(2))
    packing = draw(st.sampled_from([None, "seq_idx", "cu_seqlens"]))
    if packing == "seq_idx":
        call.seq_idx = [i for _ in range(call.batch) for i in draw(rows_of_ids(call.seqlen))]
    if packing == "cu_seqlens":
        boundaries = draw(st.lists(st.integers(0, call.seqlen), min_size=1, max_size=6))
        call.batch, call.cu_seqlens = 1, sorted(boundaries)
    return call


@st.composite
def convs(draw, in_channels, out_channels, groups):
    """The channel counts, which are those of one group, come from the strategies given."""
    rank = draw(st.sampled_from([1, 2, 2, 3]))

    def each(*choices):
        return tuple(draw(st.sampled_from(choices)) for _ in range(rank))

    taps = (*each(1, 2, 3)[1:], draw(st.sampled_from([1, 2, 3, 3, 4, 5, 7, 9])))
    stride, dilation = each(1, 1, 2, 2, 3), each(1, 1, 1, 2, 3)
    padding = draw(st.sampled_from(["half", "half", "any", "same", "valid"]))
    spans = [(k - 1) * d + 1 for k, d in zip(taps, dilation, strict=True)]
    if padding == "half":
        padding = tuple(span // 2 for span in spans)
    elif padding == "any":
        padding = each(0, 1, 2, 5)
    elif padding == "same":
        stride = 1
    fewest = {"same": [1] * rank, "valid": spans}.get(padding) or [
        max(span - 2 * pad, 1) for span, pad in zip(spans, padding, strict=True)
    ]
    last = draw(st.sampled_from([1, 4, 7, 8, 12, 16, 17] + [64, 131] * (rank == 1)))
    sizes = map(max, (*each(1, 2, 3, 6)[1:], last), fewest)
    filters = draw(out_channels)
    count = 1 if filters >= 32 else draw(groups)  # torch's fp64 is slow
    layouts = st.sampled_from(CONV_LAYOUTS[:2] * 2 + CONV_LAYOUTS)
    return Conv(
        (draw(st.sampled_from([1, 2, 2, 3, 0])), count * draw(in_channels), *sizes),
        count * filters,
        taps,
        stride,
        padding,
        dilation,
        count,
        bias=draw(st.booleans()),
        dtype=draw(st.sampled_from(DTYPES)),
        layout=draw(layouts),
        weight_layout=draw(layouts),
        dy_layout=draw(st.none() | layouts),
        tf32=draw(st.booleans()),
    )


CONVS = {
    "direct": convs(
        st.just(1), st.sampled_from([1, 1, 1, 1, 2, 4, 16, 32]), st.sampled_from([1, 3, 4, 4])
    ),
    "dense": convs(
        st.sampled_from([2, 3, 8, 8, 12, 16, 16]),
        st.sampled_from([1, 3, 8, 8, 16, 20]),
        st.sampled_from([1, 1, 2, 3]),
    ),
}


def stateful_calls():
    """Calls on a pool of states, which have no gradient."""
    return updates() | splits(updates()) | trees() | engine_steps()


def check_calls(calls, count, round_number, check):
    @seed(round_number)
    @settings(max_examples=count)
    @given(calls)
    def run(call):
        check(call)

    run()
