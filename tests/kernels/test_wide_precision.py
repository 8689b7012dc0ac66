"""What the wide kernels round on the way to tensor cores, and what they keep."""

import numpy as np
import pytest
import torch
from support import (
    assert_within_bound,
    has_tensor_cores,
    kernels_run,
    lay_out,
    oracle,
    randn,
    to_numpy,
    with_gradients,
)
from support.calls import Prefill
from support.wide_calls import MIXED, REGISTER, check, dim_for, each_layout

from causal_conv import causal_conv1d_fn


@each_layout
@pytest.mark.parametrize(
    ("dtype", "wider", "cores"),
    [
        (torch.bfloat16, "weight_dtype", MIXED),
        (torch.bfloat16, "state_dtype", REGISTER),
        (torch.float16, "weight_dtype", MIXED),
        (torch.float16, "state_dtype", REGISTER),
    ],
)
def test_fp32_factors_are_not_rounded(device, dtype, wider, cores, layout):
    call = Prefill(
        width=31, seqlen=70, initial_spare=0, layout=layout, dtype=dtype, **{wider: torch.float32}
    )
    check(call, device, cores)


@each_layout
@pytest.mark.parametrize("width", [9, 33, 34, 73, 137, 256, 300])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_fp32_filters_on_tensor_cores(device, dtype, width, layout):
    sizes = {"batch": 1, "dim": dim_for(layout), "seqlen": 280, "width": width}
    for packing in ({}, {"seq_idx": [0] * 200 + [1] * 80}):
        options = {"weight_dtype": torch.float32, "activation": None, **packing}
        check(Prefill(**sizes, layout=layout, dtype=dtype, **options), device)


@each_layout
@pytest.mark.parametrize("by_document", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_bit_of_an_fp32_tap_counts(device, dtype, by_document, layout):
    """The output's rounding would hide the low bits, so the other taps cancel the high ones."""
    weight = torch.zeros(8, 12, device=device)
    weight[:, -1] = 1 + 2.0 ** -torch.arange(2, 24, 3)
    weight[:, -2] = -1
    x = randn(1, 8, 40, dtype=dtype, device=device, layout=layout).fill_(1)
    seq_idx = (torch.arange(40, device=device)[None] > 0).int() if by_document else None
    y = causal_conv1d_fn(x.requires_grad_(), weight, seq_idx=seq_idx)
    (dx,) = torch.autograd.grad(y, x, torch.ones_like(y))
    for got in (y[0, :, 2:], dx[0, :, 1:-1]):
        assert torch.equal(got.float(), weight.sum(1, keepdim=True).expand_as(got))


def exact_sums(x, weight, dy):
    """y, dx and dweight of a causal filter, with the sizes of their terms."""
    x, weight, dy = map(to_numpy, (x, weight, dy))
    sums = oracle.convolve(x, weight, dy=dy)
    return sums["y"], sums["x"], sums["weight"]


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
@pytest.mark.parametrize("dilation", [1, 3])
def test_fp32_taps_beyond_fp16s_range(gpu_kernels, dilation, layout):
    """Each channel has a scale of its own, and inputs that bring its results back into range."""
    exponents = torch.tensor([0, 20, -20, 17, -30, -15, 24, -9], device=gpu_kernels)[:, None]
    x, dy = (
        (randn(1, 8, 70, device=gpu_kernels) * 2.0 ** (-exponents).clamp(-22, 13)).half()
        for _ in "xy"
    )
    x, dy = lay_out(x, layout), lay_out(dy, layout)
    weight = randn(8, 40, device=gpu_kernels) * 2.0**exponents
    bias = randn(8, device=gpu_kernels) / 64
    with kernels_run() as kernels:
        y, dx = with_gradients(
            lambda x: causal_conv1d_fn(x, weight, bias, dilation=dilation), [x], dy
        )
    assert ("wide_tensor_backward" in kernels) == has_tensor_cores()
    x, weight, bias, dy = map(to_numpy, (x, weight, bias, dy))
    exact = oracle.convolve(x, weight, bias, dy=dy, dilation=dilation)
    assert_within_bound(y, exact["y"], 40)
    assert_within_bound(dx, exact["x"], 40)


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
    assert_within_bound(dweight, exact_dweight, 9)
