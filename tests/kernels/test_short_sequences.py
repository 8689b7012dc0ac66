"""The short filters' kernels at the ends of sequences: with states, and in packed rows.

The CPU takes the same calls, with no claim about its kernels.
"""

from itertools import accumulate

import pytest
import torch
from support import (
    TUNED_DTYPES,
    assert_same_bits,
    both_ways,
    kernels_run,
    randn,
    with_gradients,
)
from support.calls import Prefill
from support.guards import guarded_allocations
from support.short_calls import ALIGNED, ANY, CF, FLAT, check, each_fusion

from causal_conv import causal_conv1d_fn

each_pair_of_states = pytest.mark.parametrize(
    "states",
    [{"initial_spare": 0}, {"final_spare": 0}, {"initial_spare": 0, "final_spare": 0}],
    ids=["initial", "final", "both"],
)


@each_pair_of_states
@pytest.mark.parametrize("state_layout", ["channel_first", "channel_last"])
@pytest.mark.parametrize("width", [2, 4, 7])
@pytest.mark.parametrize("seqlen", [2, 7, 47])
def test_short_rows_with_states(device, seqlen, width, state_layout, states):
    sizes = {"batch": 5, "dim": 40, "seqlen": seqlen, "width": width}
    call = Prefill(**sizes, **CF, **states, state_layout=state_layout)
    check(call, device, "update", "edges_backward")


@each_pair_of_states
@pytest.mark.parametrize("dtype", TUNED_DTYPES, ids=str)
@pytest.mark.parametrize("width", [4, 5])
@pytest.mark.parametrize("layout", ["channel_first", "time_slice"])
def test_rows_with_states(device, layout, width, dtype, states):
    """Sequences start at every place in a pack."""
    options = {"dim": 8, "width": width, "layout": layout, "dtype": dtype, **states}
    boundaries = list(accumulate([2, 0, 1, 2, 3, 0, 0, 19, 1, 1, 2, 25, 55, 1, 2, 140, 7, 8, 0]))
    for sizes in [
        {"batch": 2, "seqlen": 3},
        {"batch": 2, "seqlen": 257, "state_layout": "channel_first"},
        {"batch": 1, "seqlen": 301, "cu_seqlens": boundaries},
    ]:
        check(Prefill(**options, **sizes), device, "update", "edges_backward")


@pytest.mark.parametrize("state_layout", ["channel_first", "channel_last"])
@pytest.mark.parametrize("final", [{}, {"final_spare": 0}, {"final_spare": 9}], ids=str)
@pytest.mark.parametrize(("seqlen", "dilation", "spare"), [(1, 40, 0), (9, 11, 0), (9, 2, 11)])
@pytest.mark.parametrize("layout", ["channel_first", "channel_last"])
def test_columns_that_no_tap_reads(device, layout, seqlen, dilation, spare, final, state_layout):
    sizes = {"batch": 3, "dim": 12, "seqlen": seqlen, "width": 3, "dilation": dilation}
    call = Prefill(**sizes, layout=layout, initial_spare=spare, state_layout=state_layout, **final)
    check(call, device, "unread_columns", "edges_backward")


def packed_step(x, weight, states, dy, boundaries):
    """y, dx and the initial states' gradient."""

    def convolve(x, states):
        cu_seqlens = torch.tensor(boundaries, device=x.device)
        return causal_conv1d_fn(
            x, weight, initial_states=states, cu_seqlens=cu_seqlens, activation="silu"
        )

    with guarded_allocations(), kernels_run() as kernels:
        results = with_gradients(convolve, (x, states), dy)
    assert {"update", "edges_backward"} <= set(kernels)
    return results


@pytest.mark.parametrize("width", [3, 6])
def test_a_row_with_states_keeps_its_sequences_apart(gpu_kernels, width):
    like = {"dtype": torch.bfloat16, "device": gpu_kernels}
    x, dy = (randn(1, 16, 90, layout="channel_first", **like) for _ in range(2))
    weight, states = randn(16, width, **like), randn(3, 16, width - 1, **like)
    clean = packed_step(x, weight, states, dy, [0, 29, 50, 90])
    x[..., 29:50] = dy[..., 29:50] = states[1] = torch.nan
    spoilt = packed_step(x, weight, states, dy, [0, 29, 50, 90])
    tokens = [*range(29), *range(50, 90)]
    for part, got, expected in zip([(0, ..., tokens)] * 2 + [[0, 2]], spoilt, clean, strict=True):
        assert_same_bits(got[part], expected[part])


@pytest.mark.parametrize(
    "boundaries",
    [[0, 200, 100, 300], [-5, 2**31 - 1, 7, 9], [2**32 + 1, 40, -(2**40), 2**40], [300, 9, 1, 0]],
    ids=str,
)
def test_rows_with_states_and_wild_boundaries(gpu_kernels, boundaries):
    """The results mean nothing. A stray access shows in the guards, or in a memory checker."""
    like = {"dtype": torch.bfloat16, "device": gpu_kernels}
    x, dy = (randn(1, 17, 301, layout="channel_first", **like) for _ in range(2))
    packed_step(x, randn(17, 4, **like), randn(3, 17, 3, **like), dy, boundaries)


@pytest.mark.parametrize(("seqlen", "forward"), [(32, ALIGNED[0]), (130, FLAT[0])])
def test_large_rows_leave_their_edges_to_another_launch(device, seqlen, forward):
    sizes = {"batch": 4096 // seqlen + 1, "dim": 128, "seqlen": seqlen}
    call = Prefill(**sizes, **CF, initial_spare=0, final_spare=0)
    check(
        call, device, forward, "update[edges]", "channel_first_backward[masked]", "edges_backward"
    )


@pytest.mark.not_emulated
def test_long_rows_with_states_and_many_taps(gpu):
    call = Prefill(dim=2048, seqlen=1030, width=7, initial_spare=0, final_spare=0)
    check(call, gpu, "channel_last_forward", "update[edges]")


@each_fusion
@pytest.mark.parametrize("dilation", [1, 3])
@pytest.mark.parametrize(
    "states", [{}, {"initial_spare": 0, "final_spare": 0}], ids=["stateless", "states"]
)
@pytest.mark.parametrize(
    ("layout", "family"),
    [
        ("channel_last", "channel_last"),
        ("channel_first", "channel_first[masked]"),
        ("time_slice", "channel_first_any"),
    ],
)
@pytest.mark.parametrize(
    "packing",
    [
        {"cu_seqlens": [2, 3, 3, 5, 64, 67, 255, 258, 590]},
        {"seq_idx": [0] * 15 + [1, 0, -1, 0] + [2] * 237 + [-1] * 5 + [3] * 337 + [4, 3]},
    ],
    ids=["cu_seqlens", "seq_idx"],
)
def test_packing(device, packing, layout, family, states, dilation, fusion):
    call = Prefill(
        batch=1, seqlen=600, layout=layout, dilation=dilation, **packing, **states, **fusion
    )
    forward, backward = both_ways(
        "channel_first_any" if "masked" in family and (dilation > 1 or call.gated) else family
    )
    check(call, device, "update" if states and "cu_seqlens" in packing else forward, backward)


@each_fusion
@pytest.mark.parametrize("dtype", TUNED_DTYPES, ids=str)
@pytest.mark.parametrize("width", [1, 3, 4, 5, 8])
def test_masks_at_every_offset_in_a_pack(device, width, dtype, fusion):
    """Rows of an odd length start at all offsets. Documents have 1 to 12 tokens, or are padding."""
    seq_idx = [-1 if n % 5 == 4 else n % 3 for n in range(168) for _ in range(n % 12 + 1)][:1045]
    sizes = {"batch": 1, "dim": 8, "seqlen": 1045, "width": width}
    call = Prefill(**sizes, seq_idx=seq_idx, layout="channel_first", dtype=dtype, **fusion)
    check(
        call, device, *both_ways("channel_first[masked]") if width <= 4 and not call.gated else ANY
    )


@pytest.mark.parametrize(
    ("layout", "backward"),
    [
        ("channel_last", "channel_last"),
        ("channel_first", "channel_first[masked]"),
        ("time_slice", "channel_first_any"),
    ],
)
@pytest.mark.parametrize("seqlen", [70, 2104])
def test_initial_states(device, layout, seqlen, backward):
    call = Prefill(batch=3, seqlen=seqlen, layout=layout, initial_spare=0, final_spare=0)
    check(call, device, "update", both_ways(backward)[1], "edges_backward")


@each_fusion
@pytest.mark.parametrize("width", [1, 2, 4, 6, 8])
@pytest.mark.parametrize("dilation", [1, 3])
@pytest.mark.parametrize(("initial", "final"), [(0, None), (None, 0), (0, 0), (2, 9)])
@pytest.mark.parametrize("dim", [3, 4])
def test_sequences_that_are_all_edges(device, dim, initial, final, dilation, width, fusion):
    """Their lengths run from none to beyond a prefix and a suffix together."""
    boundaries = list(accumulate([1, 0, 1, 2, 3, 4, 6, 7, 8, 15, 22, 47]))
    sizes = {"batch": 1, "dim": dim, "seqlen": 118, "width": width, "dilation": dilation}
    call = Prefill(
        **sizes, cu_seqlens=boundaries, initial_spare=initial, final_spare=final, **fusion
    )
    has_columns = width > 1 or initial == 2
    check(call, device, *["edges_backward"] * has_columns)


@pytest.mark.not_emulated
def test_more_sequences_than_the_edges_have_parts(gpu):
    boundaries = list(range(0, 1400, 7))
    call = Prefill(
        batch=1, dim=2048, seqlen=1400, cu_seqlens=boundaries, initial_spare=0, final_spare=0
    )
    check(call, gpu, "edges_backward")
