"""The tuned GPU kernels of dynamic convolution run where they should, and are right at their edges.

The CPU takes the same calls, with no claim about its kernels.
"""

import pytest
import torch
from support import TUNED_DTYPES, assert_same_bits, runs_gpu_kernels
from support.head_calls import FILTER_ORDERS, HeadCall

from causal_conv import dynamicconv1d

each_layout = pytest.mark.parametrize("layout", ["megatron", "channel_first"])


def check(call, device, family="tiled"):
    kernels = call.check(device)
    expected = {f"{family}_dynamic_{part}" for part in ("forward", "dx", "dweight")}
    assert expected <= set(kernels) or (kernels and not runs_gpu_kernels(device))


@each_layout
@pytest.mark.parametrize("width", [1, 7, 8, 9, 17, 31])
def test_every_alignment_of_the_window(device, width, layout):
    for padding_l in {*range(min(width, 9)), width - 1}:
        sizes = {"seqlen": 24, "width": width, "padding_l": padding_l}
        check(HeadCall(**sizes, layout=layout, filter_order="fairseq"), device)


@each_layout
@pytest.mark.parametrize("order", FILTER_ORDERS)
@pytest.mark.parametrize("dtype", TUNED_DTYPES, ids=str)
def test_filters_of_any_strides_and_dtype(device, dtype, order, layout):
    for weight_dtype in TUNED_DTYPES:
        dtypes = {"dtype": dtype, "weight_dtype": weight_dtype}
        check(HeadCall(seqlen=16, layout=layout, filter_order=order, **dtypes), device)


@each_layout
@pytest.mark.parametrize(("dim", "heads"), [(4, 1), (64, 2), (72, 2), (192, 3)])
def test_heads_around_a_subwarp(device, dim, heads, layout):
    check(HeadCall(dim=dim, heads=heads, seqlen=40, layout=layout, filter_order="fairseq"), device)


@pytest.mark.parametrize("seqlen", [1, 7, 9, 131])
def test_channel_last_takes_any_length(device, seqlen):
    check(HeadCall(seqlen=seqlen, width=15, filter_order="fairseq"), device)


@pytest.mark.parametrize("order", FILTER_ORDERS)
@pytest.mark.parametrize("dtype", TUNED_DTYPES, ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"dim": 6, "width": 9, "padding_l": 3},
        {"dim": 7, "heads": 7, "width": 4, "weight_dtype": torch.float32},
        {"layout": "channel_first", "seqlen": 133, "dim": 6, "width": 7},
        {"layout": "odd_pitch", "seqlen": 3, "width": 5, "padding_l": 0},
    ],
    ids=str,
)
def test_heads_and_rows_without_aligned_packs(device, options, dtype, order):
    check(HeadCall(**options, dtype=dtype, filter_order=order), device, "strided")


@pytest.mark.parametrize("order", FILTER_ORDERS)
@pytest.mark.parametrize("dtype", TUNED_DTYPES, ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"seqlen": 33, "dim": 10, "width": 1},
        {"seqlen": 127, "dim": 90, "width": 4, "weight_dtype": torch.float32},
        {"seqlen": 129, "dim": 16, "width": 9, "padding_l": 3},
        {"seqlen": 389, "dim": 8, "width": 7, "layout": "time_slice"},
        {"seqlen": 141, "dim": 8, "width": 128, "padding_l": 0},
    ],
    ids=str,
)
def test_rows_of_any_length_and_alignment(device, options, dtype, order):
    options = {"layout": "channel_first", **options}
    check(HeadCall(**options, dtype=dtype, filter_order=order), device, "rows")


@pytest.mark.parametrize(
    "options", [{"dim": 6, "weight_dtype": torch.float16}, {"dtype": torch.float64}], ids=str
)
def test_the_rest_takes_the_generic_kernels(device, options):
    check(HeadCall(**options, filter_order="contiguous"), device, "generic")


@each_layout
@pytest.mark.parametrize("seqlen", [40, 41])
def test_a_bad_value_changes_only_its_windows(device, layout, seqlen):
    call = HeadCall(seqlen=seqlen, width=5, layout=layout, filter_order="fairseq")
    x, weight, bias, _ = call.inputs(device)
    clean = dynamicconv1d(x, weight, bias)
    x[1, 3, 14] = torch.nan
    y = dynamicconv1d(x, weight, bias)
    assert y[1, 3, 14:19].isnan().all()
    y[1, 3, 14:19] = clean[1, 3, 14:19]
    assert_same_bits(y, clean)
