"""General convolution is never less precise than torch's own, and escapes its faults."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from support import assert_same_bits, has_tensor_cores, kernels_run, with_gradients
from support.conv_calls import Conv, tf32

# The first four run a matrix product forward, and the rest only for the input's gradient.
ONE_CHANNEL_A_GROUP = {
    "banks": Conv((2, 3, 70), 48, (9,), groups=3),
    "2-D banks": Conv((2, 2, 4, 20), 32, (2, 8), groups=2),
    "3-D banks": Conv((1, 2, 2, 3, 12), 32, (2, 1, 8), groups=2),
    "one bank": Conv((2, 1, 150), 20, (10,), 5),
    "multiplier": Conv((2, 4, 6, 7), 8, (3, 3), groups=4),
    "first layer": Conv((2, 1, 6, 7), 16, (4, 4), 2),
}


@pytest.mark.parametrize("call", ONE_CHANNEL_A_GROUP.values(), ids=ONE_CHANNEL_A_GROUP)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_one_input_channel_a_group_is_never_in_tf32(gpu_kernels, call, layout):
    call = replace(call, dtype=torch.float32, layout=layout)
    assert any(name.startswith("gemm_fma") for name in call.check(gpu_kernels))
    (x, weight, bias), dy = call.tensors(gpu_kernels)
    x, dy = x[:1], dy[:1]
    with tf32(False):
        exact = with_gradients(call.function(), (x, weight, bias), dy)
    with tf32(True):
        eager = with_gradients(call.function(), (x, weight, bias), dy)
        by_op = with_gradients(call.function(), (x[0], weight, bias), dy[0])
        with torch.no_grad():
            assert_same_bits(call.function()(x, weight, bias), exact[0])
    for expected, *results in zip(exact, eager, by_op, strict=True):
        for got in results:
            assert_same_bits(got.view(expected.shape), expected)


def test_two_input_channels_a_group_follow_the_switch(gpu_kernels):
    call = Conv((2, 4, 70), 32, (9,), groups=2, dtype=torch.float32)
    with tf32(True), kernels_run() as kernels:
        call.function()(*call.tensors(gpu_kernels)[0])
    assert ("tf32" in kernels[-1]) == has_tensor_cores()


@pytest.mark.not_emulated
def test_nvidias_override_forbids_tf32(monkeypatch):
    script = """
import torch
from causal_conv._general.ops import allows_tf32
print(torch.backends.cudnn.allow_tf32, allows_tf32(torch.ones(8, 8, 3)))
"""
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True False\n"
