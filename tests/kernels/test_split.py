"""Each split kernel runs where it should, and is right on both sides of its tiles and heads."""

from itertools import accumulate

import pytest
import torch
from support import TUNED_DTYPES, assert_same_bits, kernels_run, lay_out, randn
from support.split_calls import Split, SplitUpdate

from causal_conv import causal_conv1d_fn, split_conv1d_fn, split_conv1d_update

FP32, FP64 = torch.float32, torch.float64
BACKWARD = ["split_backward", "reduce_partial_sums"]
TUNED, PACKED = ["split_forward", *BACKWARD], ["tap_masks", "split_forward", *BACKWARD]
STATES = {"initial_spare": 0, "final_spare": 0}
SMALL = {"sizes": (64, 12), "l2norm": (32, None)}
# Between them: several heads in a warp, spare lanes, spare warps, and a head on two warps.
HEADS = {
    "128": {"sizes": (128, 640, 132), "l2norm": (128, 128, None)},
    "64": {"sizes": (8, 192), "l2norm": (None, 64)},
    "96": {"sizes": (480, 96), "l2norm": (96, None)},
    "256": {"sizes": (768, 4), "l2norm": (256, None)},
    "mixed": {"sizes": (8, 160, 96, 264), "l2norm": (4, 32, 48, 132)},
}
each_head = pytest.mark.parametrize("heads", HEADS.values(), ids=HEADS)
each_dtype = pytest.mark.parametrize("dtype", TUNED_DTYPES, ids=str)


@each_head
def test_heads(gpu_kernels, heads):
    assert Split(**heads, batch=1, seqlen=27).check(gpu_kernels) == TUNED


@each_head
def test_heads_of_packed_sequences_with_states(gpu_kernels, heads):
    call = Split(**heads, **STATES, batch=1, seqlen=27, cu_seqlens=[1, 3, 3, 25])
    assert call.check(gpu_kernels) == ["split_update", *BACKWARD]


@each_dtype
@pytest.mark.parametrize(
    "options",
    [
        {"layout": "projection_slice"},
        {"layout": "megatron"},
        {"weight_dtype": FP32, "bias": False},
        {"activation": None},
        {"width": 1},
        {"width": 3},
        {"eps": 0.5},
        {"unused": (0,)},
        {"unused": (1,)},
    ],
    ids=str,
)
def test_options(gpu_kernels, dtype, options):
    assert Split(**SMALL, dtype=dtype, **options).check(gpu_kernels) == TUNED


# A GPU gives calls this small the shortest tiles, and the emulator gives them the longest.
@pytest.mark.parametrize("seqlen", [1, 3, 7, 8, 9, 16, 17, 19, 127, 128, 129, 386])
def test_lengths(gpu_kernels, seqlen):
    assert Split(**SMALL, batch=3, seqlen=seqlen).check(gpu_kernels) == TUNED


@each_dtype
@pytest.mark.parametrize("seqlen", [2, 64, 131])
@pytest.mark.parametrize("layout", ["channel_first", "time_slice", "mamba"])
def test_channel_first_input_is_transposed(gpu_kernels, layout, seqlen, dtype):
    call = Split(**SMALL, seqlen=seqlen, layout=layout, dy_layout="channel_last", dtype=dtype)
    expected = ["transpose", "split_forward", "transpose", *BACKWARD, "transpose"]
    assert call.check(gpu_kernels) == expected


@pytest.mark.parametrize("options", [STATES, {"unused": (0,)}], ids=str)
def test_channel_first_gradients_are_transposed(gpu_kernels, options):
    call = Split(**SMALL, **options, layout="channel_first", dy_layout="channel_first")
    kernels = set(call.check(gpu_kernels)) - {"split_forward", "split_update"}
    assert kernels == {"transpose", *BACKWARD}


def test_a_channel_first_update_is_transposed(gpu_kernels):
    call = SplitUpdate(**SMALL, seqlen=21, layout="channel_first")
    assert call.check(gpu_kernels) == ["transpose", "split_update"]


def test_a_gradient_that_is_not_aligned_is_copied(gpu_kernels):
    kernels = Split(**SMALL, dy_layout="odd_pitch").check(gpu_kernels)
    assert kernels == ["split_forward", "generic_copy", "generic_copy", *BACKWARD]


# Sequences, empty ones too, start and end at every distance from a tile's edge.
@pytest.mark.parametrize("shift", range(8))
@pytest.mark.parametrize(
    "states", [{}, STATES, {"initial_spare": 0}, {"final_spare": 6}], ids=lambda s: "+".join(s)
)
def test_cu_seqlens(gpu_kernels, shift, states):
    boundaries = list(accumulate([shift, 0, 12, 0, 1, 2, 0, 13, 3, 26, 0]))
    call = Split(**SMALL, **states, batch=1, seqlen=64, cu_seqlens=boundaries, width=4 - shift % 2)
    assert call.check(gpu_kernels) == (["split_update", *BACKWARD] if states else PACKED)


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(
    "states",
    [{}, STATES, {"initial_spare": 0, "state_dtype": FP32}, {"final_spare": 2}],
    ids=lambda s: "+".join(s),
)
def test_seq_idx(gpu_kernels, index_dtype, states):
    first = [0] * 15 + [1, 0, 0, -1, 0] + [2] * 28 + [3] * 2
    second = [4, 5, 4] + [-1] * 14 + [6] * 30 + [-1] * 3
    third = [-1] + [7] * 49
    ids = [first, second, third]
    call = Split(**SMALL, **states, batch=3, seqlen=50, seq_idx=ids, index_dtype=index_dtype)
    for_states = ("generic_edges", "count_padding")
    kernels = [k for k in call.check(gpu_kernels) if k not in for_states]
    assert kernels == ["tap_masks", "split_forward", "tap_masks", *BACKWARD]


@pytest.mark.parametrize("seqlen", [1, 2, 3, 4, 40])
@pytest.mark.parametrize("state_layout", ["channel_last", "channel_first"])
def test_states(gpu_kernels, seqlen, state_layout):
    call = Split(**SMALL, **STATES, seqlen=seqlen, state_layout=state_layout, state_dtype=FP32)
    assert call.check(gpu_kernels) == ["split_update", *BACKWARD]


@each_head
@pytest.mark.parametrize("state_layout", ["channel_last", "channel_first"])
def test_decode(gpu_kernels, heads, state_layout):
    slots = {"batch": 3, "slots": 4, "conv_state_indices": [3, -1, 0]}
    call = SplitUpdate(**heads, **slots, state_layout=state_layout)
    assert call.check(gpu_kernels) == ["split_decode"]


@each_dtype
@pytest.mark.parametrize("width", [3, 4])
@pytest.mark.parametrize("spare", [0, 1])
def test_decode_variants(gpu_kernels, dtype, width, spare):
    call = SplitUpdate(
        sizes=(64, 8), l2norm=(32, None), dtype=dtype, width=width, state_spare=spare
    )
    assert call.check(gpu_kernels) == ["split_decode" if width == 4 else "split_update"]


@each_head
@pytest.mark.parametrize("state_layout", ["channel_last", "channel_first"])
def test_a_packed_update(gpu_kernels, heads, state_layout):
    call = SplitUpdate(
        **heads,
        batch=1,
        seqlen=35,
        cu_seqlens=[0, 1, 1, 20, 31, 33],
        slots=6,
        conv_state_indices=[4, 0, 2, -1, 5],
        has_initial_state=[1, 1, 1, 1, 0],
        state_layout=state_layout,
    )
    assert call.check(gpu_kernels) == ["split_update"]


@each_dtype
@pytest.mark.parametrize(
    "options",
    [
        {"state_dtype": FP32, "width": 2, "seqlen": 2},
        {"seqlen": 3, "state_spare": 4, "rollback": [2, 0]},
        {"seqlen": 2, "state_spare": 5, "cache_seqlens": [7, 1]},
        {"seqlen": 21, "dilation": 2},
        {"slots": 4, "conv_state_indices": [0, 1], "write_indices": [3, -1]},
    ],
    ids=str,
)
def test_update_options(gpu_kernels, dtype, options):
    assert SplitUpdate(**SMALL, dtype=dtype, **options).check(gpu_kernels) == ["split_update"]


@pytest.mark.parametrize(
    "options",
    [
        {"layout": "channel_first", "width": 5},
        {"layout": "odd_pitch", "dtype": FP32},
        {"dtype": FP64},
        {"width": 5, "dtype": torch.float16},
        {"width": 20},
        {"width": 260},
        {"sizes": (6, 5, 1), "l2norm": (3, None, 1)},
        {"sizes": (390, 4), "l2norm": (390, None)},
        {"layout": "odd_pitch", "unused": (0,)},
        {"layout": "odd_pitch", "unused": (1,)},
    ],
    ids=str,
)
@pytest.mark.parametrize("states", [{}, STATES], ids=["bare", "states"])
def test_the_composed_route(gpu_kernels, options, states):
    kernels = Split(**{**SMALL, **options}, **states, seqlen=11).check(gpu_kernels)
    assert {"generic_norm", "generic_norm_backward"} <= set(kernels)


@pytest.mark.parametrize("options", [{"dilation": 3}, {"initial_spare": 2}], ids=str)
def test_a_tuned_forward_with_a_composed_backward(gpu_kernels, options):
    forward, *backward = Split(**SMALL, **options).check(gpu_kernels)
    assert forward == "split_update"
    assert "generic_norm_backward" in backward


@each_head
def test_every_kernel_gives_the_same_bits(gpu_kernels, heads):
    """In fp32, where no rounding hides the order of a sum."""
    dim = sum(heads["sizes"])
    x = randn(1, dim, 18, device=gpu_kernels, layout="channel_last")
    weight = randn(dim, 4, device=gpu_kernels)
    keywords = {**heads, "activation": "silu"}
    state = torch.zeros(1, dim, 3, device=gpu_kernels)
    with kernels_run() as kernels:
        whole = split_conv1d_fn(x, weight, **keywords)
        chunks = [split_conv1d_update(c, state, weight, **keywords) for c in x.split([17, 1], 2)]
        composed = split_conv1d_fn(lay_out(x, "odd_pitch"), weight, **keywords)
    assert kernels[:3] == ["split_forward", "split_update", "split_decode"]
    assert "generic_norm" in kernels
    plain = causal_conv1d_fn(x, weight, activation="silu").split(heads["sizes"], 1)
    for i, part in enumerate(whole):
        assert_same_bits(torch.cat([chunk[i] for chunk in chunks], 2), part)
        assert_same_bits(composed[i], part)
        if heads["l2norm"][i] is None:
            assert_same_bits(plain[i], part)


@pytest.mark.parametrize("seqlen", [1, 20])
def test_a_bad_slot_gives_nan_in_its_sequence_alone(gpu_kernels, seqlen):
    x = randn(2, 520, seqlen, device=gpu_kernels, layout="channel_last")
    weight, pool = randn(520, 4, device=gpu_kernels), randn(2, 520, 3, device=gpu_kernels)
    before, slots = pool.clone(), torch.tensor([2, 0], device=gpu_kernels)
    with kernels_run() as kernels:
        parts = split_conv1d_update(
            x, pool, weight, sizes=(256, 264), l2norm=(256, None), conv_state_indices=slots
        )
    assert kernels == ["split_decode" if seqlen == 1 else "split_update"]
    for part in parts:
        assert part[0].isnan().all()
        assert part[1].isfinite().all()
    assert_same_bits(pool[1], before[1])
