"""Random calls aimed at the kernels whose conditions those of strategies.py rarely meet."""

from hypothesis import strategies as st

from support import TUNED_DTYPES
from support.calls import Prefill
from support.conv_calls import Conv
from support.strategies import activations, index_dtypes, layouts, maybe

COMMON = {"dtype": st.sampled_from(TUNED_DTYPES), "bias": st.booleans()}
rows_along_time = st.sampled_from(["channel_first", "time_slice"])
eights = st.integers(2, 9).map(lambda n: 8 * n)


def rows(**fields):
    defaults = {
        "batch": st.integers(1, 5),
        "width": st.integers(2, 8),
        "layout": st.just("channel_first"),
        "state_layout": layouts,
        "index_dtype": index_dtypes,
        "activation": activations,
    }
    return st.builds(Prefill, **COMMON | defaults | fields)


@st.composite
def rows_with_states(draw):
    call = draw(
        rows(
            dim=st.integers(16, 70),
            seqlen=st.integers(2, 300),
            layout=rows_along_time,
            initial_spare=st.just(0),
            final_spare=maybe(st.just(0)),
        )
    )
    if boundaries := draw(maybe(st.lists(st.integers(0, call.seqlen), min_size=2, max_size=40))):
        call.batch, call.cu_seqlens = 1, sorted(boundaries)
    return call


@st.composite
def depthwise_images(draw, filters):
    channels, (taps, stride) = 2 * draw(st.integers(1, 20)), draw(st.sampled_from(filters))
    sizes = [draw(st.integers(side + 2, 36)) for side in taps]
    return Conv(
        (2, channels, *sizes),
        channels,
        taps,
        stride,
        tuple(draw(st.integers(0, side - 1)) for side in taps),
        groups=channels,
        layout=draw(st.sampled_from(["contiguous", "channels_last", "sliced"])),
        **draw(st.fixed_dictionaries(COMMON)),
    )


# Each key is the end of a kernel's name.
AIMED = {
    "edges_backward": rows_with_states(),
    "channel_first_flat": rows(
        batch=st.just(8),  # The whole tensor must be of whole packs.
        dim=st.integers(2, 15),
        seqlen=st.integers(8, 100).map(lambda n: 2 * n + 1),
        width=st.integers(2, 4),
    ),
    "channel_first_phases_backward": rows(
        dim=st.integers(2, 9),
        seqlen=eights.map(lambda n: 8 * n),
        width=st.integers(2, 4),
        dilation=eights,
    ),
    "strips": depthwise_images([((3, 3), 1), ((3, 3), 2), ((5, 5), 1), ((5, 5), 2), ((7, 7), 1)]),
    "_planes": st.builds(
        Conv,
        st.tuples(st.integers(1, 3), eights, st.integers(2, 16), st.just(8)),
        st.integers(17, 80),
        st.just((1, 1)),
        bias=st.booleans(),
        dtype=st.sampled_from(TUNED_DTYPES[:2]),
    ),
}
