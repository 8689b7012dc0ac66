"""A token's output has one bit pattern, however it is computed; so has a repeated gradient."""

import subprocess
import sys
from itertools import pairwise

import pytest
import torch
from support import DTYPES, LAYOUTS, assert_same_bits, lay_out, randn

import causal_conv


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("width", "dilation"), [(2, 1), (3, 1), (4, 1), (4, 3), (5, 1), (8, 1)])
@pytest.mark.parametrize("gated", [False, True])
def test_on_every_path(device, dtype, width, dilation, gated):
    fn, update = causal_conv.causal_conv1d_fn, causal_conv.causal_conv1d_update
    options = {"activation": "silu", "dilation": dilation}
    if gated:
        fn, update = causal_conv.gated_conv1d_fn, causal_conv.gated_conv1d_update
        del options["activation"]
    x = randn(3, 24 if gated else 8, 70, dtype=dtype, device=device)
    x[:, 0], x[:, 1] = 0.0, -0.0  # the sign of a zero is a bit too
    weight, bias = randn(8, width, dtype=dtype, device=device), randn(8, dtype=dtype, device=device)
    bias[:2] = -0.0
    options |= {"weight": weight, "bias": bias}
    expected = fn(x, **options)

    for layout in LAYOUTS:
        assert_same_bits(fn(lay_out(x, layout), **options), expected)
    assert_same_bits(fn(x[1:2], **options), expected[1:2])

    for layout in ("channel_last", "channel_first"):
        packed = lay_out(torch.cat(list(x), dim=1)[None], layout)
        ids = torch.arange(210, device=device)[None] // 70
        for packing in ({"seq_idx": ids}, {"cu_seqlens": torch.arange(4, device=device) * 70}):
            assert_same_bits(
                torch.stack(fn(packed, **packing, **options)[0].split(70, 1)), expected
            )

        state, states = None, lay_out(x.new_zeros(3, 8, (width - 1) * dilation), layout)
        for begin, end in pairwise([0, 1, 2, 4, 5, 13, 14, 50, 51, 70]):
            chunk = lay_out(x[..., begin:end], layout)
            y, state = fn(chunk, initial_states=state, return_final_states=True, **options)
            assert_same_bits(y, expected[..., begin:end])
            assert_same_bits(update(chunk, states, **options), y)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [3, 4, 7])
@pytest.mark.parametrize("seqlen", [7, 150])
def test_with_a_lane_for_each_channel_of_rows(device, seqlen, width, dtype):
    """It takes more channels than above to choose these kernels."""
    like = {"dtype": dtype, "device": device}
    x, weight, bias = randn(3, 24, seqlen, **like), randn(24, width, **like), randn(24, **like)
    x[:, 0], x[:, 1], bias[:2] = 0.0, -0.0, -0.0
    for state in (None, randn(3, 24, width - 1, **like)):
        first, last = (
            causal_conv.causal_conv1d_fn(
                lay_out(x, layout), weight, bias, initial_states=state, activation="silu"
            )
            for layout in ("channel_first", "channel_last")
        )
        assert_same_bits(first, last)


def training_step(device, layout):
    generator = torch.Generator().manual_seed(0)
    x, dy = (
        lay_out(torch.randn(3, 16, 700, generator=generator), layout, device) for _ in range(2)
    )
    weight, bias = (torch.randn(shape, generator=generator).to(device) for shape in [(16, 4), 16])
    leaves = [tensor.requires_grad_() for tensor in (x, weight, bias)]
    y = causal_conv.causal_conv1d_fn(*leaves, activation="silu")
    return [y.detach(), *torch.autograd.grad(y, leaves, dy)]


@pytest.mark.parametrize("layout", ["channel_last", "channel_first", "time_slice"])
def test_in_ten_backward_passes(device, layout, monkeypatch):
    first = training_step(device, layout)
    for order in ["forward", "backward", "shuffled"] * 3:
        monkeypatch.setenv("CAUSAL_CONV_EMULATOR_ORDER", order)
        for again, expected in zip(training_step(device, layout), first, strict=True):
            assert_same_bits(again, expected)


@pytest.mark.not_emulated
def test_in_another_process(device, tmp_path):
    # Torch can abort a process that exits while autograd's thread still holds Python objects.
    script = (
        "import sys, torch; sys.path[:0] = sys.argv[3:]; from test_same_bits import training_step;"
        "torch.autograd.set_multithreading_enabled(False);"
        "torch.save(training_step(sys.argv[1], 'channel_last'), sys.argv[2])"
    )
    subprocess.run(
        [sys.executable, "-c", script, device, tmp_path / "results", *sys.path], check=True
    )
    for theirs, ours in zip(
        torch.load(tmp_path / "results"), training_step(device, "channel_last"), strict=True
    ):
        assert_same_bits(theirs, ours)
