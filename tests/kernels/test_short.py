"""Each tuned GPU kernel runs where it should, and is right on both sides of its tiles' edges.

The CPU takes the same calls, with no claim about its kernels.
"""

from itertools import accumulate

import pytest
import torch
from benchmarks.harness import switched_off
from support import (
    LAYOUTS,
    TUNED_DTYPES,
    assert_same_bits,
    both_ways,
    kernels_run,
    lay_out,
    oracle,
    randn,
    runs_gpu_kernels,
    with_gradients,
)
from support.calls import Prefill
from support.guards import guarded_allocations

from causal_conv import causal_conv1d_fn

FUSIONS = {
    "plain": {},
    "linear": {"activation": None, "bias": False},
    "residual": {"residual": True},
    "gated": {"gated": True},
}
TUNED_LAYOUTS = [name for name in LAYOUTS if name != "batch_innermost"]
each_fusion = pytest.mark.parametrize("fusion", FUSIONS.values(), ids=FUSIONS)
each_family = pytest.mark.parametrize("layout", ["channel_last", "channel_first", "time_slice"])


def check(call, device, *expected):
    kernels = call.check(device)
    assert kernels
    if runs_gpu_kernels(device):
        assert set(expected) <= set(kernels)


def check_layout(call, device):
    """Some tuned kernel for the layout runs each way. `test_the_choice` says exactly which."""
    kernels = call.check(device)
    assert kernels
    if runs_gpu_kernels(device):
        forward, backward, reduction = kernels
        family = "channel_first" if LAYOUTS[call.layout][0][-1] == 2 else "channel_last"
        assert forward.startswith(family)
        assert backward.startswith(family)
        assert reduction == "reduce_partial_sums"


CF, SLICE = {"layout": "channel_first"}, {"layout": "time_slice"}
ALIGNED, ANY = both_ways("channel_first"), both_ways("channel_first_any")
FLAT = ("channel_first_flat", ALIGNED[1])


@pytest.mark.parametrize("dtype", TUNED_DTYPES, ids=str)
@pytest.mark.parametrize(
    ("options", "kernels"),
    [
        ({"layout": "channel_last"}, both_ways("channel_last")),
        ({"layout": "mamba"}, ALIGNED),
        ({**CF, "seqlen": 40}, ALIGNED),
        ({**CF, "seqlen": 15}, ALIGNED),
        ({**CF, "seqlen": 4097}, ALIGNED),
        ({**CF, "width": 1}, ALIGNED),
        ({**CF, "width": 5}, ALIGNED),
        ({**CF, "gated": True}, ANY),
        ({**CF, "residual": True}, ALIGNED),
        ({**CF, "width": 5, "residual": True}, (ANY[0], ALIGNED[1])),
        ({**CF, "dilation": 2}, ANY),
        ({**CF, "width": 2}, FLAT),
        ({**CF, "width": 3, "weight_dtype": torch.float32}, FLAT),
        ({**CF, "width": 4, "seqlen": 4095}, FLAT),
        ({**SLICE}, ANY),
        ({**SLICE, "width": 8}, ANY),
        ({**SLICE, "gated": True}, ANY),
        ({**SLICE, "residual": True}, ANY),
    ],
    ids=str,
)
def test_the_choice(device, options, kernels, dtype):
    check(Prefill(dtype=dtype, **options), device, *kernels)


@pytest.mark.parametrize(
    ("family", "options", "next_in_line"),
    [
        ("channel_first_flat", {**CF, "width": 2}, ALIGNED),
        ("channel_first", {**CF, "seqlen": 40}, ANY),
        ("channel_first_any", SLICE, both_ways("channel_last")),
        ("channel_last", {"layout": "channel_last"}, both_ways("generic")),
        ("update", {**CF, "seqlen": 40, "initial_spare": 0, "final_spare": 0}, ["update[edges]"]),
    ],
)
def test_the_next_in_line_serves_for_a_family_that_is_off(
    gpu_kernels, family, options, next_in_line
):
    call = Prefill(**options)
    usual = call.check(gpu_kernels)
    assert not set(next_in_line) <= set(usual)
    with switched_off(family):
        check(call, gpu_kernels, *next_in_line)
    assert call.check(gpu_kernels) == usual


@each_fusion
@pytest.mark.parametrize("dtype", TUNED_DTYPES, ids=str)
@pytest.mark.parametrize("layout", TUNED_LAYOUTS)
def test_every_width(device, layout, dtype, fusion):
    for width in range(1, 9):
        call = Prefill(width=width, layout=layout, dtype=dtype, **fusion)
        check_layout(call, device)


@each_family
@pytest.mark.parametrize("width", [4, 7])
@pytest.mark.parametrize("tile", [8, 16, 32, 64, 128, 256, 512, 1024])
def test_lengths_around_tiles(device, layout, width, tile):
    for seqlen in range(max(tile - width, 2), tile + width + 1):
        call = Prefill(batch=1, seqlen=seqlen, width=width, layout=layout, gated=seqlen % 3 == 0)
        check_layout(call, device)


@pytest.mark.parametrize("dtype", TUNED_DTYPES, ids=str)
@pytest.mark.parametrize("width", [4, 8])
def test_a_tensor_that_ends_within_a_pack(device, dtype, width):
    for seqlen in [3, 13, 255, 1031]:
        call = Prefill(
            batch=3, dim=7, seqlen=seqlen, width=width, layout="channel_first", dtype=dtype
        )
        check(call, device, *ANY)


@each_family
@pytest.mark.parametrize(
    "shape", [(1, 264, 70), (70, 8, 19), (3, 8, 1500), (5, 135, 17), (5, 23, 2)]
)
def test_several_blocks(device, layout, shape):
    call = Prefill(batch=shape[0], dim=shape[1], seqlen=shape[2], layout=layout)
    check_layout(call, device)


@each_fusion
@pytest.mark.parametrize("seqlen", [2, 7])
def test_many_tiny_rows_along_time_get_a_thread_each(device, seqlen, fusion):
    call = Prefill(batch=5, dim=41, seqlen=seqlen, layout="channel_first", **fusion)
    check(call, device, "channel_last_forward")


@pytest.mark.parametrize("dtype", TUNED_DTYPES, ids=str)
@pytest.mark.parametrize("width", [1, 3, 4, 5, 8])
def test_short_rows(device, width, dtype):
    for seqlen in [2, 3, 7, 8, 9, 17]:
        activation = None if seqlen == 9 else "silu"
        sizes = {"batch": 5, "dim": 40, "seqlen": seqlen, "width": width}
        call = Prefill(**sizes, **CF, dtype=dtype, activation=activation)
        check(call, device, ALIGNED[1])


@each_fusion
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("width", "dilation"), [(3, 1), (8, 1), (5, 8), (2, 33)])
def test_short_rows_share_a_warp(device, width, dilation, dtype, fusion):
    """Up to 256 tokens and a history of 32. The last warp has teams without a row."""
    options = {"dim": 3, "width": width, "dilation": dilation, "dtype": dtype, **SLICE, **fusion}
    for sizes in [
        {"batch": 7, "seqlen": 33},
        {"batch": 3, "seqlen": 256},
        {"batch": 1, "seqlen": 257},
        {"batch": 2, "seqlen": 200, "seq_idx": [[0] * 200, [0] * 70 + [-1] + [1] * 129]},
    ]:
        check(Prefill(**options, **sizes), device, *ANY)


@pytest.mark.not_emulated
def test_short_rows_in_several_rounds(gpu):
    check(Prefill(batch=131, dim=1024, seqlen=19, dilation=2, **CF), gpu, *ANY)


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


@pytest.mark.parametrize("dtype", TUNED_DTYPES, ids=str)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("width", "dilation"), [(2, 2), (4, 7), (7, 3), (5, 33)])
def test_dilated_rows_of_several_tiles(device, width, dilation, gated, dtype):
    options = {"dim": 3, "width": width, "dilation": dilation, "gated": gated, "dtype": dtype, **CF}
    for sizes in [
        {"batch": 2, "seqlen": 512},
        {"batch": 3, "seqlen": 1027},
        {"batch": 1, "seqlen": 3203},
        {"batch": 1, "seqlen": 1700, "cu_seqlens": [3, 514, 515, 1290, 1690]},
    ]:
        check(Prefill(**options, **sizes), device, *ANY)


@pytest.mark.not_emulated
@each_family
@pytest.mark.parametrize("shape", [(2, 2048, 1099), (64, 256, 197)])
def test_long_tiles_of_large_inputs(gpu, layout, shape):
    call = Prefill(batch=shape[0], dim=shape[1], seqlen=shape[2], layout=layout)
    check_layout(call, gpu)


@pytest.mark.not_emulated
def test_long_rows_with_states_and_many_taps(gpu):
    call = Prefill(dim=2048, seqlen=1030, width=7, initial_spare=0, final_spare=0)
    check(call, gpu, "channel_last_forward", "update[edges]")


@pytest.mark.not_emulated
@pytest.mark.parametrize("width", [4, 7])
@pytest.mark.parametrize("seqlen", [8192, 8197])
@pytest.mark.parametrize(
    ("layout", "family"),
    [
        ("channel_last", "channel_last"),
        ("channel_first", "channel_first"),
        ("channel_first", "channel_first[masked]"),
        ("time_slice", "channel_first_any"),
    ],
)
def test_the_longest_tiles(gpu, layout, family, seqlen, width):
    """It takes 2^26 elements to choose them. Channels are independent, so a sample is checked."""
    call, sample = Prefill(batch=4, dim=2048, seqlen=seqlen, width=width), slice(0, None, 89)
    like = {"dtype": call.dtype, "device": gpu}
    x, dy = (lay_out(torch.randn(4, 2048, seqlen, **like), layout) for _ in range(2))
    weight, bias = torch.randn(2048, width, **like), torch.randn(2048, **like)
    keywords = {"activation": "silu"}
    if family == "channel_first[masked]":
        keywords["seq_idx"] = (torch.rand(4, seqlen, device=gpu) < 0.1).cumsum(1)
        family = family if width <= 4 else "channel_first_any"
    with kernels_run() as kernels:
        results = with_gradients(causal_conv1d_fn, (x, weight, bias), dy, **keywords)
    assert set(both_ways(family)) <= set(kernels)

    def sampled(tensor):
        return tensor[:, sample] if tensor.dim() == 3 else tensor[sample]

    inputs = map(sampled, (x, weight, bias))
    expected = call.ask_oracle(oracle.convolve, *inputs, dy=sampled(dy), **keywords)
    for name, result in zip(("y", "x", "weight", "bias"), results, strict=True):
        call.compare(name, sampled(result), expected[name])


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


@pytest.mark.parametrize("width", [4, 7])
@pytest.mark.parametrize("dim", [1, 4, 8, 12, 24, 64, 68, 128, 132])
def test_few_channels_share_a_warp_among_tiles(device, dim, width):
    call = Prefill(batch=3, dim=dim, seqlen=333, width=width, layout="megatron")
    check(call, device, *both_ways("channel_last"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("dilation", [2, 3, 4, 5, 36])
@pytest.mark.parametrize("seqlen", [3, 101, 528])
def test_dilation(device, dtype, dilation, seqlen):
    for width in (3, 4, 8):
        call = Prefill(
            seqlen=seqlen, width=width, dilation=dilation, dtype=dtype, residual=width == 3
        )
        check(call, device, *both_ways("channel_last"))
        call.layout = "channel_first"
        backward = "phases" if dilation == 36 and seqlen == 528 and width <= 4 else "any"
        check(call, device, ANY[0], f"channel_first_{backward}_backward")


@pytest.mark.parametrize("dtype", TUNED_DTYPES, ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"dilation": 16, "seqlen": 1204, "width": 2},
        {"dilation": 256, "seqlen": 1100, "width": 3},
        {"dilation": 96, "seqlen": 600, "width": 4, "gated": True},
        {"dilation": 1031, "seqlen": 2500, "width": 3, "residual": True},
        {"dilation": 515, "seqlen": 1300, "width": 8, "gated": True},
        {"dilation": 100, "seqlen": 701, "width": 5, "gated": True},
        {"dilation": 129, "seqlen": 1001, "width": 7},
        {"dilation": 512, "seqlen": 100, "width": 3, "initial_spare": 0, "final_spare": 0},
        {"dilation": 100, "seqlen": 900, "batch": 1, "cu_seqlens": [3, 50, 700, 890]},
    ],
    ids=str,
)
def test_large_dilations_along_time(device, options, dtype):
    call = Prefill(dim=3, layout="channel_first", dtype=dtype, **options)
    forward = "update" if "initial_spare" in options else "channel_first_any_forward"
    check(call, device, forward, "channel_first_phases_backward")


@pytest.mark.parametrize("layout", ["channel_last", "channel_first"])
def test_fp32_weights_keep_the_tuned_kernels(device, layout):
    for seqlen in (37, 40):
        check_layout(Prefill(layout=layout, seqlen=seqlen, weight_dtype=torch.float32), device)


@pytest.mark.parametrize("layout", ["channel_last", "channel_first"])
def test_fp64_takes_the_generic_kernels(device, layout):
    check(Prefill(layout=layout, dtype=torch.float64), device, *both_ways("generic"))
