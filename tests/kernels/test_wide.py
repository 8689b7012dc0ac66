"""The wide GPU kernels run above width 8, with every option, and are right across their tiles.

The CPU takes the same calls, with no claim about its kernels.
"""

import numpy as np
import pytest
import torch
from support import (
    assert_same_bits,
    assert_within_bound,
    has_tensor_cores,
    kernels_run,
    lay_out,
    randn,
    runs_gpu_kernels,
    to_numpy,
    with_gradients,
)
from support.calls import Prefill, Update
from support.head_calls import HeadCall, oracle

from causal_conv import causal_conv1d_fn, conv1d, lightconv1d

FUSIONS = {
    "linear": {"activation": None},
    "silu": {"bias": False},
    "residual": {"residual": True},
    "gated": {"gated": True},
}
TENSOR, REGISTER, MIXED = ("tensor", "tensor"), ("register", "register"), ("tensor", "register")
CORES = {torch.float16: TENSOR, torch.bfloat16: TENSOR, torch.float32: REGISTER}

each_fusion = pytest.mark.parametrize("fusion", FUSIONS.values(), ids=FUSIONS)
each_layout = pytest.mark.parametrize("layout", ["channel_first", "channel_last"])
each_core = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


def is_step(call):
    """Whether it has states, and sequences that are short on average."""
    if isinstance(call, HeadCall) or call.batch * call.seqlen > 64 * call.sequences:
        return False
    if isinstance(call, Update):
        return True
    return call.seq_idx is None and (call.initial_spare, call.final_spare) != (None, None)


def check(call, device, cores=None):
    """`cores` are those of forward and backward, on a GPU that has tensor cores."""
    kernels = call.check(device)
    assert kernels
    if not runs_gpu_kernels(device):
        return
    forward, backward = (cores or CORES[call.dtype]) if has_tensor_cores() else REGISTER
    assert ("wide_step" if is_step(call) else f"wide_{forward}_forward") in kernels
    assert f"wide_{backward}_backward" in kernels or isinstance(call, Update)
    assert not [kernel for kernel in kernels if kernel.startswith("generic")]


def dim_for(layout):
    """A warp's worth of channels across, but only a few rows along: each costs the emulator."""
    return 2 if layout == "channel_first" else 8


@each_layout
@each_core
@pytest.mark.parametrize("width", [9, 17, 18, 41, 42, 73, 74, 137, 138, 146, 256])
def test_widths_around_each_class(device, width, dtype, layout):
    sizes = {"batch": 1, "dim": dim_for(layout), "seqlen": 280, "width": width}
    check(Prefill(**sizes, layout=layout, dtype=dtype, activation=None), device)


@each_layout
@each_core
@pytest.mark.parametrize(
    ("width", "padding_l"), [(9, 0), (15, 7), (31, 15), (40, 1), (256, 1), (256, 254), (301, 150)]
)
def test_any_padding_with_shared_filters(device, width, padding_l, dtype, layout):
    dtype = torch.float16 if dtype == torch.bfloat16 else dtype
    call = HeadCall(
        batch=1,
        dim=8,
        seqlen=200,
        heads=1 + width % 2,
        width=width,
        padding_l=padding_l,
        layout=layout,
        dtype=dtype,
    )
    check(call, device)


@each_core
@pytest.mark.parametrize(
    ("layout", "shape"),
    [
        ("channel_first", (9, 5, 48)),
        ("channel_first", (3, 3, 197)),
        ("channel_first", (2, 1, 2053)),
        ("mamba", (2, 3, 250)),
        ("time_slice", (2, 3, 251)),
        ("batch_innermost", (3, 3, 70)),
        ("batch_innermost", (3, 9, 30)),
        ("megatron", (7, 40, 48)),
        ("odd_pitch", (2, 13, 130)),
        ("channel_last", (2, 20, 130)),
        ("channel_last", (20, 8, 1)),
    ],
)
def test_layouts_and_short_rows(device, layout, shape, dtype):
    sizes = dict(zip(("batch", "dim", "seqlen"), shape, strict=True))
    check(Prefill(**sizes, width=15, layout=layout, dtype=dtype, activation=None), device)


@pytest.mark.not_emulated
@each_layout
@each_core
@pytest.mark.parametrize("width", [15, 127])
def test_large_inputs(gpu, width, dtype, layout):
    """Only these are large enough for each block to walk over many tiles."""
    x, dy = (randn(5, 2048, 4099, dtype=dtype, device=gpu, layout=layout) for _ in "xy")
    weight, bias = (randn(2048, *rest, dtype=dtype, device=gpu) for rest in ((width,), ()))
    leaves = [tensor.requires_grad_() for tensor in (x, weight, bias)]
    wide = [tensor.detach().double().requires_grad_() for tensor in leaves]
    y = causal_conv1d_fn(*leaves)
    exact = torch.conv1d(wide[0], wide[1][:, None], wide[2], padding=width - 1, groups=2048)
    exact = exact[..., :4099]
    ours = (y, *torch.autograd.grad(y, leaves, dy))
    theirs = (exact, *torch.autograd.grad(exact, wide, dy.double()))
    for got, expected in zip(ours, theirs, strict=True):
        noise = 1e-4 * expected.std().item()
        torch.testing.assert_close(got.double(), expected, rtol=torch.finfo(dtype).eps, atol=noise)


@each_layout
@each_core
@each_fusion
@pytest.mark.parametrize(
    "options",
    [
        {"batch": 2, "seqlen": 70, "initial_spare": 0, "final_spare": 0},
        {"batch": 2, "seqlen": 5, "initial_spare": 30, "final_spare": 9, "dilation": 2},
        {"cu_seqlens": [2, 3, 3, 5, 64, 130, 141]},
        {"cu_seqlens": [0, 4, 4, 77, 150], "initial_spare": 1, "final_spare": 0, "dilation": 3},
        {"cu_seqlens": [1, 4, 149], "initial_spare": 1, "final_spare": 0, "dilation": 3},
        {"seq_idx": [0] * 15 + [1, 0, -1, 0] + [2] * 90 + [-1] * 5 + [3] * 34 + [4, 3]},
        {"seq_idx": [5] * 3 + [1, 5] * 9 + [7] * 129, "initial_spare": 0, "final_spare": 0},
        {"seq_idx": [-1] * 3 + [0] * 47 + [1] * 100, "initial_spare": 2, "dilation": 2},
    ],
    ids=lambda options: "-".join(options),
)
def test_every_option(device, options, fusion, dtype, layout):
    sizes = {"batch": 1, "dim": dim_for(layout), "seqlen": 150, "width": 12}
    cores = MIXED if fusion == FUSIONS["gated"] and dtype == torch.bfloat16 else None
    check(Prefill(**sizes | options, layout=layout, dtype=dtype, **fusion), device, cores)


@each_layout
@each_core
def test_documents_across_tiles_and_mask_words(device, dtype, layout):
    seq_idx = [0] * 150 + [1] * 40 + [0] * 260 + [2] * 150
    sizes = {"batch": 1, "dim": dim_for(layout), "seqlen": 600, "width": 70}
    check(Prefill(**sizes, seq_idx=seq_idx, layout=layout, dtype=dtype, activation=None), device)


@each_layout
@pytest.mark.parametrize(
    ("dtype", "wider", "cores"),
    [
        (torch.bfloat16, "weight_dtype", MIXED),
        (torch.bfloat16, "state_dtype", REGISTER),
        (torch.float16, "weight_dtype", REGISTER),
        (torch.float16, "state_dtype", REGISTER),
    ],
)
def test_fp32_factors_are_not_rounded(device, dtype, wider, cores, layout):
    call = Prefill(
        width=31, seqlen=70, initial_spare=0, layout=layout, dtype=dtype, **{wider: torch.float32}
    )
    check(call, device, cores)


@each_layout
@pytest.mark.parametrize("width", [9, 33, 34, 73, 137, 256])
def test_fp32_filters_on_tensor_cores(device, width, layout):
    sizes = {"batch": 1, "dim": dim_for(layout), "seqlen": 280, "width": width}
    for packing in ({}, {"seq_idx": [0] * 200 + [1] * 80}):
        options = {"weight_dtype": torch.float32, "activation": None, **packing}
        check(Prefill(**sizes, layout=layout, dtype=torch.bfloat16, **options), device)


@each_layout
@pytest.mark.parametrize("by_document", [False, True])
def test_every_bit_of_an_fp32_tap_counts(device, by_document, layout):
    """The output's rounding would hide the low bits, so the other taps cancel the high ones."""
    weight = torch.zeros(8, 12, device=device)
    weight[:, -1] = 1 + 2.0 ** -torch.arange(2, 24, 3)
    weight[:, -2] = -1
    x = randn(1, 8, 40, dtype=torch.bfloat16, device=device, layout=layout).fill_(1)
    seq_idx = (torch.arange(40, device=device)[None] > 0).int() if by_document else None
    y = causal_conv1d_fn(x.requires_grad_(), weight, seq_idx=seq_idx)
    (dx,) = torch.autograd.grad(y, x, torch.ones_like(y))
    for got in (y[0, :, 2:], dx[0, :, 1:-1]):
        assert torch.equal(got.float(), weight.sum(1, keepdim=True).expand_as(got))


def exact_sums(x, weight, dy):
    """y, dx and dweight of a causal filter, with the sizes of their terms."""
    x, weight, dy = map(to_numpy, (x, weight[None, :, :, None], dy))
    return oracle(x, weight, None, dy, weight.shape[2] - 1)[:3]


@each_layout
@pytest.mark.parametrize("exponent", [-108, -120, -127, -140])
def test_tiny_fp32_taps_lose_only_their_bits_below_bf16s_range(gpu_kernels, exponent, layout):
    x, dy = (randn(1, 8, 40, dtype=torch.bfloat16, device=gpu_kernels, layout=layout) for _ in "xy")
    x, dy = x * 2.0**100, dy * 2.0**100
    weight = ((1 + torch.rand(8, 9).double()) * 2.0**exponent).float()
    with kernels_run() as kernels:
        results = with_gradients(lambda x: causal_conv1d_fn(x, weight.to(x.device)), [x], dy)
    assert ("wide_tensor_backward" in kernels) == has_tensor_cores()
    if has_tensor_cores():
        weight = (weight.double() * 2.0**133).trunc() * 2.0**-133
    for got, exact in zip(results, exact_sums(x, weight, dy), strict=False):
        assert_within_bound(got, exact, 9)


@each_layout
@pytest.mark.parametrize("dy_value", [3 * 2.0**-24, 2.0**-15, 59488.0, 65504.0])
def test_fp16_gradients_are_sums_of_a_rounded_dz(gpu_kernels, dy_value, layout):
    """Every z is the bias, at which SiLU is steepest, since the taps that meet inputs cancel."""
    like_x = {"dtype": torch.float16, "device": gpu_kernels}
    x = lay_out(torch.full((1, 8, 40), 0.25, **like_x), layout)
    weight = torch.tensor([64, -64, 0.5, -0.5, 0, 0, 0, 0, 0], **like_x).repeat(8, 1)
    bias, dy = torch.full((8,), 2.375, **like_x), torch.zeros_like(x)
    if dy_value > 1:
        weight /= 128
    dy[..., 20] = dy_value
    with kernels_run() as kernels:
        _, dx, dweight, _ = with_gradients(
            causal_conv1d_fn, (x, weight, bias), dy, activation="silu"
        )
    assert ("wide_tensor_backward" in kernels) == has_tensor_cores()

    sigmoid = 1 / (1 + np.exp(-2.375))
    dz = dy.double() * sigmoid * (1 + 2.375 * (1 - sigmoid))
    dz = dz.half() if has_tensor_cores() else dz
    assert dz.isfinite().all() or dy_value > 59500
    _, exact_dx, exact_dweight = exact_sums(x, weight, dz)
    assert_within_bound(dx, exact_dx, 9)
    assert_within_bound(dweight[None, :, :, None], exact_dweight, 9)


@each_fusion
@pytest.mark.parametrize("state_layout", ["channel_first", "channel_last"])
@pytest.mark.parametrize("width", [9, 31, 256, 700])
def test_decode_is_one_launch(device, width, state_layout, fusion):
    for options in (
        {"state_spare": 0},
        {"state_spare": 3, "rollback": [0, 3, 1], "has_initial_state": [1, 1, 0]},
        {"cache_seqlens": [0, 5, 1000], "state_dtype": torch.float32, "dilation": 2},
        {"slots": 5, "conv_state_indices": [4, -1, 4], "write_indices": [0, 1, -1]},
    ):
        call = Update(batch=3, dim=10, width=width, state_layout=state_layout, **options, **fusion)
        assert call.check(device) == ["wide_step"] or not runs_gpu_kernels(device)


@each_layout
@each_fusion
@pytest.mark.parametrize("state_layout", ["channel_first", "channel_last"])
@pytest.mark.parametrize(("dim", "width"), [(130, 9), (70, 31), (5, 300)])
def test_streaming_chunks_are_one_launch(device, dim, width, state_layout, fusion, layout):
    sizes = {"dim": dim, "width": width, "layout": layout, "state_layout": state_layout}
    for options in (
        {"seqlen": 3, "state_spare": 6, "rollback": [6, 0], "dtype": torch.float16},
        {"seqlen": 41, "cache_seqlens": [0, 1005], "state_dtype": torch.float32},
        {
            "batch": 1,
            "seqlen": 90,
            "cu_seqlens": [9, 10, 10, 75, 77],
            "conv_state_indices": [3, 1, 0, -1],
        },
        {
            "batch": 1,
            "seqlen": 30,
            "cu_seqlens": [0, 1, 2, 29, 30],
            "has_initial_state": [1, 0, 1, 1],
        },
    ):
        kernels = Update(**sizes, **options, **fusion).check(device)
        assert kernels == ["wide_step"] or not runs_gpu_kernels(device)


@each_layout
@each_core
@pytest.mark.parametrize("memory", [{"rollback": [0, 1, 2, 0, 2]}, {"cache_seqlens": [3] * 5}])
@pytest.mark.parametrize("seqlen", [120, 330])
def test_mixed_prefill_and_decode(device, seqlen, memory, dtype, layout):
    call = Update(
        batch=1,
        dim=dim_for(layout),
        seqlen=seqlen,
        width=20,
        state_spare=2,
        slots=6,
        cu_seqlens=[0, 70, 71, 71, 74, 110],
        conv_state_indices=[4, 0, 2, -1, 5],
        has_initial_state=[1, 1, 1, 1, 0],
        layout=layout,
        dtype=dtype,
        **memory,
    )
    check(call, device)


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


@each_core
@pytest.mark.parametrize("width", [257, 258, 263, 264, 265, 513, 520, 800])
def test_long_filters_around_their_sections(device, width, dtype):
    layout = ("channel_first", "channel_last")[width % 2]
    sizes = {"batch": 1, "dim": 2, "seqlen": 1100, "width": width}
    check(Prefill(**sizes, layout=layout, dtype=dtype, activation=None), device)


@each_core
@pytest.mark.parametrize(
    "options",
    [
        {"batch": 2, "initial_spare": 0, "final_spare": 1},
        {"cu_seqlens": [2, 3, 500, 640], "dilation": 2, "residual": True},
        {"seq_idx": [0] * 340 + [-1] * 10 + [1] * 300},
        {"weight_dtype": torch.float32, "activation": None},
    ],
    ids=lambda options: "-".join(options),
)
def test_long_filters_with_options(device, options, dtype):
    sizes = {"batch": 1, "dim": 2, "seqlen": 650, "width": 300}
    check(Prefill(**sizes | options, layout="channel_first", dtype=dtype), device)


@pytest.mark.parametrize(
    ("dtype", "weight_dtype"),
    [(torch.float16, None), (torch.bfloat16, torch.float32), (torch.float32, None)],
)
def test_the_widest_filter(gpu_kernels, dtype, weight_dtype):
    sizes = {"batch": 1, "dim": 1, "seqlen": 4200, "width": 4096}
    check(Prefill(**sizes, dtype=dtype, weight_dtype=weight_dtype, activation=None), gpu_kernels)
