"""The kernels of general convolution give torch's fp64 values, and the same bits in any batch."""

from dataclasses import replace

import pytest
import torch
from support import (
    TUNED_DTYPES,
    assert_same_bits,
    kernels_run,
    with_gradients,
)
from support.conv_calls import Conv, tf32

import causal_conv

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

both_layouts = pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
every_dtype = pytest.mark.parametrize("dtype", TUNED_DTYPES, ids=str)


@every_dtype
@both_layouts
@pytest.mark.parametrize("multiplier", [1, 32])
@pytest.mark.parametrize(("width", "stride"), [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1), (4, 3)])
def test_direct(gpu_kernels, dtype, layout, multiplier, width, stride):
    groups = 4 if multiplier == 1 else 1
    call = Conv((2, groups, 5, 24), groups * multiplier, (2, width), stride, (1, width // 2))
    kernels = replace(call, groups=groups, dtype=dtype, layout=layout).check(gpu_kernels)
    assert {"direct", "direct_weight_gradient"} <= set(kernels)


@every_dtype
@both_layouts
@pytest.mark.parametrize("padding", [0, 1, (0, 2, 3)])
@pytest.mark.parametrize(
    ("taps", "stride"), [((3, 3), 1), ((3, 3), 2), ((5, 5), 2), ((11, 9), 1), ((2, 17), 1)]
)
def test_direct_on_rows_without_quads(gpu_kernels, dtype, layout, padding, taps, stride):
    """Contiguous images then run down their columns, and long filter rows in pieces.

    The depth keeps these calls from the strips family.
    """
    call = Conv((1, 4, 2, 17, 19), 4, (1, *taps), stride, padding, groups=4)
    kernels = replace(call, dtype=dtype, layout=layout).check(gpu_kernels)
    assert {"direct", "direct_weight_gradient"} <= set(kernels)


@both_layouts
@pytest.mark.parametrize("dilation", [1, (2, 1)])
def test_a_filter_larger_than_its_image(gpu_kernels, layout, dilation):
    call = Conv((2, 3, 6, 7), 3, (13, 11), 1, (14, 12), dilation, groups=3, layout=layout)
    assert "direct" in call.check(gpu_kernels)


@both_layouts
@pytest.mark.parametrize(
    ("width", "padding", "dilation"),
    [(4, "same", 1), (3, 0, 1), (5, 4, 1), (3, 9, 2), (8, "same", 3), (31, 15, 1), (32, 40, 1)],
)
def test_depthwise_1d_runs_on_the_1d_kernels(gpu_kernels, layout, width, padding, dilation):
    call = Conv((2, 8, 200), 8, (width,), 1, padding, dilation, groups=8, layout=layout)
    kernels = call.check(gpu_kernels)
    assert not any(name.startswith(("direct", "gemm", "generic_conv")) for name in kernels)
    assert "generic_forward" not in kernels or (width > 8 and padding >= width)


@every_dtype
@pytest.mark.parametrize(("width", "padding"), [(3, 1), (3, 0), (4, "same"), (7, 3), (8, 7)])
@pytest.mark.parametrize("layout", ["contiguous", "sliced"])
def test_depthwise_1d_that_is_not_causal(gpu_kernels, dtype, width, padding, layout):
    for length in (9, 250, 1100):
        call = Conv((3, 3, length), 3, (width,), 1, padding, groups=3, dtype=dtype, layout=layout)
        assert {"channel_first_any_forward", "channel_first_any_backward"} <= set(
            call.check(gpu_kernels)
        )


def test_fp64_runs_on_the_generic_kernels(gpu_kernels):
    kernels = Conv((2, 4, 5, 6), 6, (2, 3), groups=2, dtype=torch.float64).check(gpu_kernels)
    assert kernels == ["generic_conv", "generic_weight_gradient", "generic_conv"]


FAMILIES = {
    "depthwise 1-D": Conv((3, 8, 70), 8, (5,), padding=2, groups=8),
    "wide depthwise 1-D": Conv((3, 8, 300), 8, (31,), padding=15, groups=8),
    "strips": Conv((3, 4, 9, 16), 4, (7, 7), padding=3, groups=4),
    "strips at stride 2": Conv((3, 4, 9, 16), 4, (5, 5), 2, 2, groups=4),
    "direct": Conv((3, 4, 9, 16), 4, (5, 7), padding=3, groups=4),
    "fan-out": Conv((3, 1, 9, 16), 32, (3, 3), 2, 1),
    "dense": Conv((3, 16, 7, 9), 24, (2, 2)),
    "pointwise": Conv((3, 16, 7, 8), 24, (1, 1)),
    "patches": Conv((3, 3, 9, 13), 24, (4, 4), 4),
    "filter bank": Conv((3, 1, 150), 20, (21,), 5, 7),
    "merged groups": Conv((3, 32, 4, 5), 48, (2, 2), groups=8),
    "grouped 3-D": Conv((3, 6, 3, 4, 5), 4, (2, 2, 3), groups=2),
}
every_family = pytest.mark.parametrize("call", FAMILIES.values(), ids=FAMILIES)


def output_and_dx(call, x, weight, bias, dy):
    return with_gradients(lambda x: call.function()(x, weight, bias), [x], dy)


def assert_same_bits_alone(call, x, weight, bias, dy, samples=(1,)):
    """A slice keeps the batch's alignment, and a clone is aligned afresh."""
    batch = output_and_dx(call, x, weight, bias, dy)
    for i in samples:
        for take in (torch.detach, torch.clone):
            alone = output_and_dx(call, take(x[i : i + 1]), weight, bias, take(dy[i : i + 1]))
            for together, single in zip(batch, alone, strict=True):
                assert_same_bits(together[i : i + 1], single)


# Odd sizes put each sample at another alignment, and at another place in a tile.
ODD_SIZES = {
    "short 1-D": Conv((3, 3, 301), 3, (4,), padding=3, groups=3),
    "dilated 1-D": Conv((3, 3, 131), 3, (7,), padding=5, dilation=2, groups=3),
    "strips": Conv((3, 3, 7, 13), 3, (5, 5), padding=2, groups=3),
    "strips at stride 2": Conv((3, 6, 5, 23), 6, (3, 3), 2, 1, groups=6),
    "direct": Conv((3, 3, 7, 13), 3, (3, 5), padding=2, groups=3),
    "direct at stride 2": Conv((3, 4, 5, 23), 4, (2, 3), 2, 1, groups=4),
    "multiplier": Conv((3, 1, 5, 19), 36, (3, 3), 2, 1),
    "dense at stride 2": Conv((3, 9, 5, 11), 17, (2, 3), (1, 2), 1),
    "pointwise": Conv((3, 19, 3, 8), 21, (1, 1)),
    "dense on whole chunks": Conv((3, 16, 5, 9), 16, (2, 3), (1, 2), 1),
    "direct down columns": Conv((3, 3, 3, 9, 11), 3, (1, 3, 3), 2, groups=3),
    "merged groups": Conv((3, 9, 5, 9), 15, (2, 2), groups=3),
}


@every_family
@both_layouts
def test_a_sample_has_the_same_bits_in_any_batch(gpu_kernels, call, layout):
    inputs, dy = replace(call, layout=layout).tensors(gpu_kernels)
    assert_same_bits_alone(call, *inputs, dy)


@pytest.mark.parametrize("call", ODD_SIZES.values(), ids=ODD_SIZES)
@pytest.mark.parametrize("layout", ["contiguous", "sliced", "sliced_channels_last"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_a_samples_alignment_changes_no_bit(gpu_kernels, call, layout, dtype):
    """Rounding hides most changes of order from fp16, but few from fp32."""
    call = replace(call, dtype=dtype, layout=layout, weight_layout=layout)
    inputs, dy = call.tensors(gpu_kernels)
    assert_same_bits_alone(call, *inputs, dy)


# The kernel of one sample, the call, and a batch that is too large for one launch of that kernel.
HUGE_BATCHES = [
    ("channel_last", Conv((1, 2, 16), 2, (4,), padding=2, groups=2, layout="channels_last"), 2**25),
    ("wide", Conv((1, 1, 1000), 1, (31,), padding=15, dtype=torch.float16), 2**20 + 2**17 + 1),
    ("direct", Conv((1, 64, 1), 64, (3,), 2, 1, groups=64, dtype=torch.float16), 2**25 + 1),
    ("strips", Conv((1, 2, 64, 2), 2, (3, 3), 1, 1, groups=2, dtype=torch.float16), 2**18 + 1),
    ("gemm", Conv((1, 2, 32, 32), 2, (3, 3), padding=1, dtype=torch.float16), 2**20 + 1),
]
huge_batches = pytest.mark.parametrize(("family", "call", "batch"), HUGE_BATCHES)


def skip_without_24_gb(device):
    if device != "cpu":
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < 24 << 30:
            pytest.skip("needs 24 GB")


@huge_batches
def test_a_huge_batch_stays_in_its_samples_family(gpu_kernels, family, call, batch):
    skip_without_24_gb(gpu_kernels)
    (x, weight, bias), _ = call.tensors(gpu_kernels)
    convolve = getattr(causal_conv, f"conv{len(call.taps)}d")
    options = (call.stride, call.padding, call.dilation, call.groups)
    plan = causal_conv.explain(convolve, x.expand(batch, *x.shape[1:]), weight, bias, *options)
    for launches in (plan.kernel, plan.backward_kernel):
        assert sum(name.startswith(family) for name in launches.split(" + ")) >= 2, launches
        assert "generic_conv" not in launches


@pytest.mark.not_emulated
@huge_batches
def test_a_huge_batch_changes_no_bit(gpu, family, call, batch):
    skip_without_24_gb(gpu)
    (x, weight, bias), dy = call.tensors(gpu)
    x, dy = (t.new_empty_strided((batch, *t.shape[1:]), t.stride()).normal_() for t in (x, dy))
    with kernels_run() as kernels:
        samples = [0, batch // 2 - 1, batch // 2, batch // 2 + 1, batch - 1]
        assert_same_bits_alone(call, x, weight, bias, dy, samples)
    assert any(name.startswith(family) for name in kernels)
    assert not any(name.startswith("generic") for name in kernels)


@pytest.mark.not_emulated
@every_dtype
@both_layouts
@pytest.mark.parametrize("taps", [(1, 1), (3, 3)])
def test_the_tile_that_a_batch_gets_changes_no_bit(gpu, dtype, layout, taps):
    call = Conv((96, 256, 12, 12), 256, taps, padding="same", dtype=dtype, layout=layout)
    inputs, dy = call.tensors(gpu)
    assert_same_bits_alone(call, *inputs, dy)


@every_family
def test_a_nan_reaches_only_the_outputs_over_it(gpu_kernels, call):
    (x, weight, bias), _ = call.tensors(gpu_kernels)
    x[(1, -1, *(size // 2 for size in x.shape[2:]))] = torch.nan
    over = call.function(torch.nn.functional)(
        x.isnan().float().cpu(), torch.ones(weight.shape), None
    )
    assert torch.equal(call.function()(x, weight, bias).isnan().cpu(), over > 0)


@every_family
def test_each_gradient_alone(gpu_kernels, call):
    inputs, dy = call.tensors(gpu_kernels)
    for wanted, expected in enumerate(with_gradients(call.function(), inputs, dy)[1:]):
        leaves = [tensor.detach().requires_grad_(i == wanted) for i, tensor in enumerate(inputs)]
        with kernels_run() as kernels:
            call.function()(*leaves).backward(dy)
        assert_same_bits(leaves[wanted].grad, expected)
        assert wanted != 0 or not any("weight_gradient" in name for name in kernels)


@every_family
def test_inputs_and_gradients_of_stride_0(gpu_kernels, call):
    (x, weight, bias), dy = replace(call, dtype=torch.float32).tensors(gpu_kernels)
    x, dy = x[:1, :1].expand(x.shape), dy.new_ones(()).expand(dy.shape)
    with tf32(False):
        expanded = with_gradients(call.function(), (x, weight, bias), dy)
        dense = with_gradients(call.function(), (x.contiguous(), weight, bias), dy.contiguous())
    torch.testing.assert_close(expanded, dense, rtol=1e-4, atol=1e-4)


@pytest.mark.not_emulated
@both_layouts
@pytest.mark.parametrize(("groups", "width"), [(64, 512), (64, 1024), (1, 1024)])
def test_more_than_2_to_the_31_elements(gpu, layout, groups, width):
    """The narrower planes run in strips."""
    skip_without_24_gb(gpu)
    call = Conv((1, 64, 4, width), 64, (3, 3), padding=1, groups=groups, layout=layout)
    (tail, weight, bias), dy_tail = call.tensors(gpu)
    memory_format = torch.contiguous_format if layout == "contiguous" else torch.channels_last
    shape = (1, 64, 33400 * 1024 // width, width)
    x, dy = (
        torch.empty(shape, dtype=call.dtype, device=gpu, memory_format=memory_format)
        for _ in range(2)
    )
    x.zero_()[:, :, -4:], dy.zero_()[:, :, -4:] = tail, dy_tail
    with kernels_run() as kernels:
        y, dx, *sums = with_gradients(call.function(), (x, weight, bias), dy)
    assert not any(name.startswith("generic") for name in kernels)
    expected = with_gradients(call.function(), (tail, weight, bias), dy_tail)
    assert_same_bits(y[:, :, -4:], expected[0])
    assert_same_bits(dx[:, :, -4:], expected[1])
    torch.testing.assert_close(sums, expected[2:], rtol=0.01, atol=0.01)
