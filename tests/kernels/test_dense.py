"""The pass and the fused layer give the definition's values, in the fewest launches."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import EMULATED, TUNED_DTYPES, assert_same_bits, kernels_run, randn
from support.conv_calls import arrange, has_tma, tf32
from support.dense_calls import PROLOGUES, Dense, after_prologue, draw_prologue
from support.guards import guarded_allocations

import causal_conv
from causal_conv import Prologue
from causal_conv._dense.arguments import DenseArguments, Geometry
from causal_conv._dense.routes import convolve

every_dtype = pytest.mark.parametrize("dtype", TUNED_DTYPES, ids=str)


@every_dtype
@pytest.mark.parametrize("kind", PROLOGUES[1:])
@pytest.mark.parametrize(
    ("shape", "layout", "kernel"),
    [
        ((2, 96, 70), "channels_last", "prologue"),
        ((2, 40, 2, 3, 23), "contiguous", "prologue_strided"),
        ((2, 3, 300), "channels_last", "prologue_strided"),
        ((1, 24, 9), "sliced_channels_last", "prologue_strided"),
        ((1, 2200, 2), "channels_last", "prologue"),
    ],
)
def test_the_pass(gpu_kernels, dtype, kind, shape, layout, kernel):
    x = arrange(randn(*shape, dtype=dtype), layout, gpu_kernels)
    with kernels_run() as kernels:
        after_prologue(x, draw_prologue(kind, x))
    assert kernels[0] == kernel


@every_dtype
@pytest.mark.parametrize("kind", ["snake", "elu", "silu", "l2"])
def test_the_pass_is_accurate_from_tiny_to_huge_inputs(gpu_kernels, dtype, kind):
    sizes = torch.logspace(-12, 4 if dtype == torch.float16 else 12, 200)
    x = torch.cat([randn(1, 16, 200) * sizes, torch.zeros(1, 16, 1)], 2).to(gpu_kernels, dtype)
    after_prologue(x, draw_prologue(kind, x))


def test_snake_keeps_its_phase_after_many_turns(gpu_kernels):
    """A high frequency with a large amplitude, where `x` cannot hide an error of the sine."""
    x = torch.linspace(-1, 1, 512, device=gpu_kernels).view(1, 1, -1)
    alpha, beta = x.new_tensor([3000.0]), x.new_tensor([1.0])
    u = after_prologue(x, Prologue(activation="snake", alpha=alpha, beta=beta))
    exact = x.double() + torch.sin(3000 * x.double()) ** 2
    assert (u - exact).abs().max() < 3000 * 2**-22


@pytest.mark.parametrize("dtype", TUNED_DTYPES[:2], ids=str)
@pytest.mark.parametrize("frequency", [1e-3, 1, 50, 3000])
def test_snake_is_accurate_on_every_16_bit_value(gpu_kernels, dtype, frequency):
    """Beyond its one rounding, a result may be off by a few of fp32's in the sine's argument."""
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    x = x[(x.abs() > 2**-30) & (x.abs() < 2**15)].view(1, 1, -1).to(gpu_kernels)
    alpha, beta = torch.tensor([[frequency], [1.0]], device=gpu_kernels)
    u = after_prologue(x, Prologue(activation="snake", alpha=alpha, beta=beta))
    phase = alpha.double() * x.double()
    exact, info = x.double() + phase.sin() ** 2, torch.finfo(dtype)
    rounding = exact.abs().clamp_min(info.tiny) * info.eps / 2
    assert ((u - exact).abs() <= rounding + (phase.abs() + x.abs()) * 2**-20).all()


VIDEO = Dense((2, 32, 2, 5, 9), 24, (3, 3, 3), padding=(1, 1), prologue="l2 silu affine")
LAYERS = {
    "first chunk": VIDEO,
    "next chunk": replace(VIDEO, states=True, residual=True),
    "short chunk": replace(VIDEO, input=(2, 32, 1, 5, 9), states=True),
    "image": replace(VIDEO, input=(2, 32, 1, 5, 9), final=False, residual=True),
    "replicate": replace(VIDEO, start="replicate", padding_mode="replicate", residual=True),
    "reflect": replace(VIDEO, padding=(2, 1), padding_mode="reflect", states=True),
    "downsample": replace(VIDEO, stride=(2, 2, 2), states=True),
    "dilated": Dense((2, 48, 70), 48, (7,), dilation=(9,), prologue="snake log", states=True),
    "strided": Dense((2, 16, 40), 32, (8,), (4,), prologue="elu", start="replicate"),
    "pointwise": Dense((2, 32, 70), 64, (1,), prologue="elu", residual=True),
    "transposed": Dense((2, 32, 9), 16, (10,), (5,), prologue="elu", transposed=True, states=True),
}


@every_dtype
@pytest.mark.parametrize("call", LAYERS.values(), ids=LAYERS)
def test_a_layer_is_one_pass_and_one_product(gpu_kernels, dtype, call):
    kernels = [k for k in replace(call, dtype=dtype).check(gpu_kernels) if k != "pack_filters"]
    assert kernels[0] == "prologue"
    assert kernels[1].startswith("gemm")
    assert kernels[2:] == (["prologue"] if call.residual and not has_tma() else [])
    assert kernels[1].endswith("[epilogue]") == (call.residual and has_tma())


def test_a_layer_with_nothing_to_join_or_activate_has_no_pass(gpu_kernels):
    assert "prologue" not in replace(VIDEO, prologue="", final=False).check(gpu_kernels)


def test_an_image_skips_the_taps_before_it(gpu_kernels):
    x = randn(1, 16, 1, 4, 5, dtype=torch.bfloat16, device=gpu_kernels)
    weight = randn(8, 16, 3, 3, 3, dtype=torch.bfloat16, device=gpu_kernels)
    expected = causal_conv.causal_conv3d_fn(x, weight, padding=1)
    weight[:, :, :2] = torch.nan
    assert_same_bits(causal_conv.causal_conv3d_fn(x, weight, padding=1), expected)


@every_dtype
@pytest.mark.parametrize(
    "call",
    [
        replace(VIDEO, input=(1, 32, 5, 4, 30), residual=True),
        replace(VIDEO, input=(1, 3, 5, 4, 9), start="replicate", prologue=""),
        Dense((2, 16, 300), 16, (7,), dilation=(3,), prologue="snake"),
        Dense((2, 1, 300), 16, (7,)),
        Dense((2, 16, 120), 16, (8,), (4,), prologue="elu"),
        Dense((2, 16, 70), 8, (8,), (4,), prologue="elu", transposed=True),
    ],
    ids=["video", "pixels", "dilated", "samples", "strided", "transposed"],
)
def test_chunks_give_the_bits_of_one_call(gpu_kernels, dtype, call):
    call = replace(call, dtype=dtype)
    (x, weight, bias), keywords = call.tensors(gpu_kernels)
    step, states, chunks = 1 if call.transposed else call.stride[0], None, []
    sizes = [step, step, x.shape[2] - 2 * step]
    with tf32(True):
        whole, final = call.function()(x, weight, bias, **keywords, return_final_states=True)
        for i, chunk in enumerate(x.split(sizes, 2)):
            own = {**keywords, "initial_states": states, "return_final_states": True}
            if call.residual:
                own["residual"] = keywords["residual"].split(sizes, 2)[i]
            y, states = call.function()(chunk, weight, bias, **own)
            chunks.append(y)
    assert_same_bits(torch.cat(chunks, 2).contiguous(), whole.contiguous())
    assert_same_bits(states.contiguous(), final.contiguous())


@every_dtype
@pytest.mark.parametrize(
    ("filters", "kind"),
    [(3, "snake"), (24, "snake log"), (96, "elu"), (160, "silu"), (264, "snake"), (256, "elu")],
)
def test_an_epilogue_gives_the_bits_of_a_pass(gpu_kernels, dtype, kind, filters):
    call = Dense((2, 16, 100 if EMULATED else 20_001), filters, (3,), residual=True, dtype=dtype)
    (x, weight, bias), keywords = call.tensors(gpu_kernels)
    activation, geometry = draw_prologue(kind, keywords["residual"]), Geometry([1], [1], [2, 0])
    with tf32(True):
        with kernels_run() as kernels:
            a = DenseArguments(x, weight, bias, geometry, epilogue=activation, **keywords)
            fused, _ = convolve(a)
        apart = call.function()(x, weight, bias) + keywords["residual"]
    assert kernels[-1].endswith("[epilogue]") == (has_tma() and filters > 3)
    assert_same_bits(fused.contiguous(), after_prologue(apart, activation).contiguous())


@every_dtype
@pytest.mark.parametrize("tokens", [37, 250 if EMULATED else 20_001])
@pytest.mark.parametrize(
    ("filters", "taps", "geometry", "is_fused"),
    [
        (96, 1, Geometry([1], [1], [0, 0]), True),
        (264, 3, Geometry([1], [1], [2, 0]), True),
        (3, 3, Geometry([1], [1], [2, 0]), False),
        (24, 6, Geometry([3], [1], [3, 3], transposed=True), True),
        (24, 8, Geometry([4], [1], [2, 2], transposed=True), False),
    ],
    ids=["pointwise", "wide", "ragged", "transposed", "cropped phases"],
)
def test_a_layer_that_forks_gives_its_sums_too(
    gpu_kernels, dtype, tokens, filters, taps, geometry, is_fused
):
    """Small integers make every sum exact."""
    shape = (16, filters, taps) if geometry.transposed else (filters, 16, taps)
    x, weight, bias = (
        randn(*sizes).round().double() for sizes in ((2, 16, tokens), shape, [filters])
    )
    if geometry.transposed:
        exact = F.conv_transpose1d(x, weight, bias, geometry.stride, geometry.padding[0])
        residual = None
    else:
        exact = F.conv1d(F.pad(x, geometry.padding), weight, bias)
        residual = torch.randn_like(exact).round()
        exact, residual = (
            exact + residual,
            arrange(residual.to(dtype), "channels_last", gpu_kernels),
        )
    x, exact = (arrange(t.to(dtype), "channels_last", gpu_kernels) for t in (x, exact))
    weight, bias = weight.to(gpu_kernels, dtype), bias.to(gpu_kernels, dtype)
    snake = draw_prologue("snake log", exact)
    a = DenseArguments(x, weight, bias, geometry, None, residual, epilogue=snake, forks=True)
    with tf32(True), guarded_allocations(), kernels_run() as kernels:
        activated, sums = convolve(a)
    assert kernels[-1].endswith("[epilogue]") == (is_fused and has_tma())
    assert torch.equal(sums, exact)
    assert torch.equal(activated, after_prologue(exact, snake))


@every_dtype
@pytest.mark.parametrize("name", ["dilated", "strided", "transposed"])
def test_an_update_gives_the_bits_of_its_function(gpu_kernels, dtype, name):
    call = replace(LAYERS[name], input=(5, LAYERS[name].input[1], 8), dtype=dtype, states=False)
    (x, weight, bias), keywords = call.tensors(gpu_kernels)
    pool = randn(6, x.shape[1], call.history, dtype=dtype, device=gpu_kernels)
    slots = torch.tensor([4, -1, 0, 6, 2], device=gpu_kernels)
    running = torch.tensor([True, True, False, True, True], device=gpu_kernels)
    expected_pool = pool.clone()
    with kernels_run() as kernels:
        y = call.function(kind="update")(
            x, pool, weight, bias, conv_state_indices=slots, has_initial_state=running, **keywords
        )
    assert kernels[-2] == "fill_unserved"
    for row, slot in ((0, 4), (2, 0), (4, 2)):
        past = expected_pool[slot : slot + 1] if running[row] else None
        expected, expected_pool[slot] = call.function()(
            x[row : row + 1],
            weight,
            bias,
            initial_states=past,
            return_final_states=True,
            **keywords,
        )
        assert_same_bits(y[row].contiguous(), expected[0].contiguous())
    assert_same_bits(pool, expected_pool)
    assert (y[1] == 0).all()
    assert y[3].isnan().all()
