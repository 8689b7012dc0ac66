"""Each tuned GPU kernel runs where it should, and is right on both sides of its tiles' edges.

The CPU takes the same calls, with no claim about its kernels.
"""

import pytest
import torch
from benchmarks.harness import switched_off
from support import (
    LAYOUTS,
    TUNED_DTYPES,
    both_ways,
    kernels_run,
    lay_out,
    oracle,
    runs_gpu_kernels,
    with_gradients,
)
from support.calls import Prefill
from support.short_calls import ALIGNED, ANY, CF, FLAT, SLICE, check, each_fusion

from causal_conv import causal_conv1d_fn

TUNED_LAYOUTS = [name for name in LAYOUTS if name != "batch_innermost"]
each_family = pytest.mark.parametrize("layout", ["channel_last", "channel_first", "time_slice"])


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
