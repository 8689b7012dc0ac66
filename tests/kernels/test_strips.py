"""Depthwise convolution of images, with the filters that the strips family takes."""

from dataclasses import replace

import pytest
import torch
from support import TUNED_DTYPES, assert_same_bits, with_gradients
from support.conv_calls import Conv

KERNELS = ["strips", "strips_weight_gradient", "reduce_partial_sums", "strips_input_gradient"]

both_layouts = pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
every_filter = pytest.mark.parametrize(("side", "stride"), [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)])


def depthwise(sizes, side, stride, padding, **options):
    return Conv(sizes, sizes[1], (side, side), stride, padding, groups=sizes[1], **options)


@both_layouts
@every_filter
@pytest.mark.parametrize("dtype", TUNED_DTYPES, ids=str)
def test_every_variant(gpu_kernels, layout, side, stride, dtype):
    for padding in (0, side // 2, (1, side - 1)):
        call = depthwise((2, 6, 18, 15), side, stride, padding, dtype=dtype, layout=layout)
        assert replace(call, bias=padding != 0).check(gpu_kernels) == KERNELS


SIZES = {
    "several chunks, the last not full": (2, 134, 4, 3),
    "several units for a block": (40, 2, 9, 8),
    "bands of a plane": (1, 2, 70, 61),
    "the widest plane": (1, 2, 5, 766),
    "planes with gaps between them": (2, 10, 8, 16),
    "one channel": (3, 1, 6, 5),
}


@both_layouts
@every_filter
@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
def test_every_plan(gpu_kernels, layout, side, stride, sizes):
    call = depthwise(sizes, side, stride, side // 2, dtype=torch.float32, layout=layout)
    assert replace(call, weight_layout="reversed").check(gpu_kernels) == KERNELS


@pytest.mark.parametrize("layout", ["sliced", "sliced_channels_last"])
def test_a_strided_input_is_copied(gpu_kernels, layout):
    kernels = depthwise((2, 4, 7, 9), 3, 1, 1, layout=layout).check(gpu_kernels)
    assert kernels == ["copy_input", KERNELS[0], "copy_input", "copy_gradient", *KERNELS[1:]]


@pytest.mark.parametrize(
    "call",
    [
        depthwise((1, 2, 5, 767), 3, 1, 1),
        depthwise((1, 3, 5, 6), 3, 1, 1, layout="channels_last"),
        depthwise((1, 2, 3, 6), 3, 1, 0),
        depthwise((1, 2, 3, 6), 3, 1, 3),
        depthwise((1, 2, 9, 9), 7, 2, 3),
        depthwise((1, 2, 9, 9), 3, 1, 2, dilation=(1, 2)),
    ],
    ids=["wide", "odd channels", "one row", "much padding", "7 x 7 at stride 2", "dilated"],
)
def test_other_calls_run_on_the_direct_family(gpu_kernels, call):
    assert {"direct", "direct_weight_gradient"} <= set(call.check(gpu_kernels))


@both_layouts
@every_filter
def test_the_height_that_a_batch_gives_its_strips_changes_no_bit(gpu_kernels, layout, side, stride):
    batch = 12 if gpu_kernels == "cpu" else 1200
    call = depthwise((batch, 16, 21, 10), side, stride, 1, dtype=torch.float32, layout=layout)
    (x, weight, bias), dy = call.tensors(gpu_kernels)
    together, alone = (
        with_gradients(lambda x: call.function()(x, weight, bias), [x[rows]], dy[rows])
        for rows in (slice(None), slice(-1, None))
    )
    for of_batch, of_sample in zip(together, alone, strict=True):
        assert_same_bits(of_batch[-1:], of_sample)


@both_layouts
@every_filter
@pytest.mark.parametrize("corner", [0, -1])
def test_a_nan_reaches_only_the_taps_that_meet_it(gpu_kernels, layout, side, stride, corner):
    call = depthwise((1, 2, 11, 15), side, stride, 0, dtype=torch.float32, layout=layout)
    inputs, dy = call.tensors(gpu_kernels)
    inputs[0][0, 1, corner, corner] = torch.nan
    expected = torch.zeros(2, 1, side, side, dtype=torch.bool)
    expected[1, 0, corner, corner] = True
    assert torch.equal(with_gradients(call.function(), inputs, dy)[2].isnan().cpu(), expected)
