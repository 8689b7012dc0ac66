"""Every update of width 8 or less is one launch, and right, whatever its options and its pool.

The CPU takes the same calls, with no claim about its kernels.
"""

from itertools import accumulate

import pytest
import torch
from support import TUNED_DTYPES, any_variant, runs_gpu_kernels
from support.calls import Prefill, Update
from support.short_calls import each_fusion

FP32 = torch.float32
# The kernel moves these as packs, through shared memory, and element by element.
each_pool = pytest.mark.parametrize("state_layout", ["channel_last", "channel_first", "odd_pitch"])


def check(call, device, *expected):
    kernels = call.check(device)
    assert kernels
    if runs_gpu_kernels(device):
        kernels = any_variant(kernels)
        assert kernels[: len(expected) if isinstance(call, Prefill) else None] == list(expected)


def packed(lengths, before=0, after=0):
    boundaries = list(accumulate(lengths, initial=before))
    return {"batch": 1, "seqlen": boundaries[-1] + after, "cu_seqlens": boundaries}


@each_fusion
@pytest.mark.parametrize("dtype", TUNED_DTYPES, ids=str)
@pytest.mark.parametrize("state_layout", ["channel_first", "channel_last", "projection_slice"])
@pytest.mark.parametrize(
    "slots", [{}, {"slots": 5, "conv_state_indices": [4, -1, 0]}], ids=["own", "pool"]
)
def test_decode_as_models_call_it(device, slots, state_layout, dtype, fusion):
    for width, spare in [(4, 1), (4, 0), (3, 1), (3, 0), (2, 1), (2, 0)]:
        shape = {"batch": 3, "dim": 520, "width": width, "state_spare": spare}
        call = Update(**shape, state_layout=state_layout, dtype=dtype, **slots, **fusion)
        check(call, device, "decode")


@each_fusion
@pytest.mark.parametrize("state_layout", ["channel_first", "channel_last"])
@pytest.mark.parametrize(
    "options",
    [
        {"weight_dtype": FP32},
        {"state_dtype": FP32},
        {"weight_dtype": FP32, "state_dtype": FP32, "dtype": torch.float16},
    ],
    ids=str,
)
def test_decode_with_flags_and_fp32(device, options, state_layout, fusion):
    slots = {"slots": 5, "conv_state_indices": [4, -1, 0], "has_initial_state": [0, 1, 1]}
    for width, spare in [(4, 1), (4, 0), (3, 0), (2, 1)]:
        shape = {"batch": 3, "width": width, "state_spare": spare, "state_layout": state_layout}
        check(Update(**shape, **slots, **options, **fusion), device, "decode")


@each_fusion
@each_pool
@pytest.mark.parametrize("dtype", TUNED_DTYPES, ids=str)
def test_widths_and_lengths_of_state(device, state_layout, dtype, fusion):
    for width, spare, seqlen in [
        (3, 1, 2),
        (2, 0, 8),
        (8, 1, 1),
        (4, 5, 3),
        (1, 4, 1),
        (7, 0, 9),
        (4, 8, 1),
        (5, 60, 17),
    ]:
        shape = {"batch": 3, "width": width, "state_spare": spare, "seqlen": seqlen}
        check(Update(**shape, state_layout=state_layout, dtype=dtype, **fusion), device, "update")


SLOTS = {"slots": 12, "conv_state_indices": [4, 0, -1, 2, 9, -1, 7, 11]}
OPTIONS = {
    "flags": {"has_initial_state": [1, 0, 1, 0, 1, 1, 0, 1]},
    "write_slots": {"write_indices": [5, 0, 3, 1, -1, 8, 7, 6]},
    "rollback": {"state_spare": 7, "rollback": [0, 7, 1, 3, 7, 0, 2, 5]},
    "ring": {"state_spare": 13, "cache_seqlens": [0, 15, 3, 16, 2**31 - 1, 7, 14, 33]},
    "long_ring": {"index_dtype": torch.int64, "cache_seqlens": [2**40 + i for i in range(8)]},
    "dilation": {"dilation": 3},
    "dilated_ring": {
        "dilation": 2,
        "width": 7,
        "cache_seqlens": [*range(8)],
        "write_indices": [5, 0, 3, 1, -1, 8, 7, 6],
    },
    "fp32_taps": {"weight_dtype": FP32},
    "fp32_states": {"state_dtype": FP32},
    "no_spare_columns": {"state_spare": 0, "write_indices": [5, 0, 3, 1, -1, 8, 7, 6]},
    "other_16_bit_states": {"state_dtype": torch.float16},
    "gated": {"gated": True, "width": 3, "state_spare": 0, "rollback": [0] * 8},
    "odd_channels": {"dim": 35, "residual": True},
    "channel_first": {"layout": "channel_first"},
}


@each_pool
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize(
    "tokens",
    [
        {"batch": 8, "seqlen": 1},
        {"batch": 8, "seqlen": 27},
        packed([2, 1, 4, 0, 8, 3, 1, 5]),
        packed([61, 1, 30, 0, 9, 1, 2, 26], before=11, after=19),
    ],
    ids=["one_token", "chunks", "drafts", "mixed"],
)
def test_options(device, tokens, options, state_layout):
    call = Update(
        **{"dim": 136, "state_spare": 2, "state_layout": state_layout, **tokens, **SLOTS, **options}
    )
    check(call, device, "update")


@pytest.mark.parametrize("name", [name for name in OPTIONS if "dilat" not in name])
@pytest.mark.parametrize(
    ("dilation", "state_layout", "tokens"),
    [
        (24, "channel_last", {"batch": 8, "seqlen": 1}),
        (150, "channel_first", {"batch": 8, "seqlen": 3}),
        (16, "channel_first", {"batch": 8, "seqlen": 140}),
        (5, "odd_pitch", {"batch": 8, "seqlen": 70}),
        (9, "channel_last", packed([161, 1, 30, 0, 9, 1, 2, 76], before=11, after=19)),
    ],
    ids=["one_token", "shift", "along_time", "chunks", "mixed"],
)
def test_teams_share_a_large_dilation(device, dilation, state_layout, tokens, name):
    shape = {"dim": 12, "dilation": dilation, "state_spare": 2, "state_layout": state_layout}
    check(Update(**{**shape, **tokens, **SLOTS, **OPTIONS[name]}), device, "update")


@pytest.mark.parametrize("width", [1, 2, 3, 8])
@pytest.mark.parametrize("seqlen", [200, 1400])
def test_a_thread_of_a_team_takes_several_phases(device, seqlen, width):
    check(Update(batch=1, dim=8, seqlen=seqlen, width=width, dilation=300), device, "update")


@pytest.mark.parametrize("dilation", [1, 2])
@pytest.mark.parametrize("sequences", [31, 32, 33, 1024, 1057])
def test_a_tile_finds_its_sequence_among_many(device, sequences, dilation):
    lengths = [
        (0, 0, 1, 19, 0, 2, 0, 0, 35)[i % 9] if i % 200 < 40 or i > sequences - 20 else 0
        for i in range(sequences)
    ]
    check(Update(dim=4, dilation=dilation, **packed(lengths, after=3)), device, "update")


@pytest.mark.parametrize("seqlen", [1, 2, 40])
def test_fp64_is_one_launch_too(device, seqlen):
    check(Update(seqlen=seqlen, dtype=torch.float64), device, "generic_forward")
    check(Update(seqlen=seqlen, state_dtype=torch.float64), device, "generic_forward")


@each_pool
@pytest.mark.parametrize("state_dtype", [None, FP32], ids=str)
@pytest.mark.parametrize(
    ("initial", "final"), [(0, 0), (0, None), (None, 0), (None, 3), (1, 1), (2, 5)]
)
def test_a_prefill_with_states(device, initial, final, state_dtype, state_layout):
    states = {"initial_spare": initial, "final_spare": final, "state_dtype": state_dtype}
    check(Prefill(state_layout=state_layout, **states, **packed([2, 0, 21, 7])), device, "update")


@pytest.mark.parametrize(
    ("options", "kernels"),
    [
        ({}, ["channel_first_forward"]),
        ({"batch": 260, "seqlen": 253}, ["channel_first_flat"]),
        ({"dilation": 5}, ["channel_first_any_forward"]),
        (
            {"conv_state_indices": [1, -1], "residual": True},
            ["tap_masks", "channel_first_forward[masked]"],
        ),
    ],
    ids=str,
)
def test_large_rows_along_time_keep_their_own_kernels(device, options, kernels):
    call = Update(**{"seqlen": 1 << 15, "layout": "channel_first", **options})
    check(call, device, *kernels, "update[edges]")
