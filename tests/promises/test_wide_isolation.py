"""A wide filter's output depends on nothing outside its window: not on a NaN, nor on the batch."""

import pytest
import torch
from support import assert_same_bits, has_tensor_cores, kernels_run, lay_out, randn, with_gradients
from support.calls import Prefill
from support.head_calls import HeadCall
from support.wide_calls import CORES, REGISTER, check, each_core, each_layout

from causal_conv import causal_conv1d_fn, conv1d, lightconv1d


@each_layout
@each_core
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_value_changes_only_its_windows(device, bad, dtype, layout):
    width, padding_l, t = 21, 13, 230
    x, weight, bias, dy = HeadCall(
        batch=1, dim=8, seqlen=300, heads=8, width=width, layout=layout, dtype=dtype
    ).inputs(device)

    def run():
        y = lightconv1d(x.requires_grad_(), weight.requires_grad_(), bias, padding_l=padding_l)
        return y.detach(), *torch.autograd.grad(y, (x, weight), dy)

    clean = run()
    x.detach()[0, 3, t] = dy[0, 3, t] = bad
    reached = (
        (0, 3, slice(t + padding_l - width + 1, t + padding_l + 1)),
        (0, 3, slice(t - padding_l, t - padding_l + width)),
        3,
    )
    for got, expected, where in zip(run(), clean, reached, strict=True):
        assert not got[where].isfinite().any()
        got[where] = expected[where]
        assert_same_bits(got, expected)


@pytest.mark.parametrize(
    ("dtype", "weight_dtype"),
    [(torch.bfloat16, None), (torch.float16, torch.float32), (torch.float32, None)],
)
def test_a_nan_under_a_long_filter_changes_only_its_windows(device, dtype, weight_dtype):
    """Its windows span the shares of several warps, which have one buffer."""
    x, dy = (randn(1, 1, 2100, dtype=dtype, device=device) for _ in "xy")
    weight = randn(1, 600, dtype=weight_dtype or dtype, device=device)
    clean = with_gradients(causal_conv1d_fn, (x, weight), dy)
    x[..., 900] = dy[..., 900] = torch.nan
    results = with_gradients(causal_conv1d_fn, (x, weight), dy)
    for got, expected, where in zip(
        results, clean, (slice(900, 1500), slice(301, 901)), strict=False
    ):
        assert got[..., where].isnan().all()
        got[..., where] = expected[..., where]
        assert_same_bits(got, expected)


@each_core
def test_an_infinite_tap_spoils_every_output_wherever_its_tiles_lie(gpu_kernels, dtype):
    """It meets only padding, and Inf times zero is NaN."""
    x, weight = (randn(*s, dtype=dtype, device=gpu_kernels) for s in ((2, 1, 40), (1, 1100)))
    weight[0, 0] = torch.inf
    assert causal_conv1d_fn(x, weight).isnan().all()


@each_core
@pytest.mark.parametrize("dilation", [2, 31, 32])
def test_a_nan_between_the_taps_of_a_dilated_filter_stays_there(device, dilation, dtype):
    """Along time, a history of up to 255 tokens is convolved as a dense filter with zero taps."""
    call = Prefill(
        dim=2, seqlen=600, width=9, dilation=dilation, layout="channel_first", dtype=dtype
    )
    check(call, device)
    x, weight, bias, keywords = call.inputs(device)
    clean = causal_conv1d_fn(x, weight, bias, **keywords)
    x[1, 1, 100] = torch.nan
    y, reached = (
        causal_conv1d_fn(x, weight, bias, **keywords),
        slice(100, 101 + 8 * dilation, dilation),
    )
    assert y[1, 1, reached].isnan().all()
    y[1, 1, reached] = clean[1, 1, reached]
    assert_same_bits(y, clean)


@each_layout
def test_gradients_repeat_bit_for_bit(device, layout):
    *inputs, dy = HeadCall(batch=3, dim=8, seqlen=200, width=31, layout=layout).inputs(device)
    y = lightconv1d(*(tensor.requires_grad_() for tensor in inputs))
    first, second = (torch.autograd.grad(y, inputs, dy, retain_graph=True) for _ in range(2))
    for a, b in zip(first, second, strict=True):
        assert_same_bits(a, b)


def with_spikes(*shape, dtype, device):
    """Noise, and huge values in pairs that cancel: the order of a sum shows in its leading bits."""
    values = torch.randn(shape, device=device).to(dtype) / 64
    values[..., 0::7], values[..., 3::7] = 2**15, -(2**15)
    return values


def assert_same_bits_alone(x, width, samples, **options):
    """For outputs and input gradients, and for a sample as a slice and as a clone."""
    dim, like_x = x.shape[1], {"dtype": x.dtype, "device": x.device}
    weight = (0.5 + torch.rand(dim, 1, 1)).repeat(1, 1, width).to(**like_x)

    def convolve(x):
        return conv1d(x, weight, groups=dim, **options)

    dy = with_spikes(*convolve(x).shape, **like_x)
    with kernels_run() as kernels:
        together = with_gradients(convolve, [x], dy)
    core, _ = CORES[x.dtype] if has_tensor_cores() else REGISTER
    assert {f"wide_{core}_forward", f"wide_{core}_backward"} <= set(kernels)
    for i in samples:
        for sample in (x[i : i + 1], x[i : i + 1].clone()):
            alone = with_gradients(convolve, [sample], dy[i : i + 1])
            for in_batch, single in zip(together, alone, strict=True):
                assert_same_bits(in_batch[i : i + 1], single)


@pytest.mark.parametrize(
    "layout", ["channel_first", "channel_last", "mamba", "time_slice", "batch_innermost"]
)
@pytest.mark.parametrize(
    ("dim", "seqlen", "width", "options", "dtype"),
    [
        (2, 296, 31, {"padding": 15}, torch.float16),
        (3, 101, 9, {"padding": 8}, torch.bfloat16),
        (9, 67, 40, {"padding": 3}, torch.float16),
        (2, 75, 13, {"padding": 12, "dilation": 2}, torch.bfloat16),
        (3, 101, 31, {"padding": 15}, torch.float32),
        (2, 101, 290, {"padding": 145}, torch.float16),
        (8, 37, 290, {"padding": 145}, torch.bfloat16),
    ],
)
def test_a_sample_has_the_same_bits_in_any_batch(
    gpu_kernels, dim, seqlen, width, options, dtype, layout
):
    x = lay_out(with_spikes(3, dim, seqlen, dtype=dtype, device=gpu_kernels), layout)
    assert_same_bits_alone(x, width, [1], **options)


@pytest.mark.not_emulated
@each_layout
@pytest.mark.parametrize("width", [31, 255])
@pytest.mark.parametrize("shape", [(2, 2048, 1000), (4, 2047, 1001), (3, 512, 4099)])
def test_a_large_sample_has_the_same_bits_in_any_batch(gpu, shape, width, layout):
    x = randn(*shape, dtype=torch.float16, device=gpu, layout=layout)
    assert_same_bits_alone(x, width, range(shape[0]), padding=width // 2)


@pytest.mark.not_emulated
def test_a_batch_of_more_positions_than_one_launch_takes(gpu):
    """With its gap, each of these rows has 144 positions, and a launch has at most 2^30."""
    batch = 2**23
    x = with_spikes(batch, 1, 16, dtype=torch.float16, device=gpu)
    assert_same_bits_alone(x, 255, [0, batch // 2 + 1, batch - 1], padding=127)
