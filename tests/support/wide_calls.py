"""Checks that a call is right, and that it ran on the wide kernels that it should."""

import pytest
import torch

from support import has_tensor_cores, runs_gpu_kernels
from support.calls import Update
from support.head_calls import HeadCall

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
    if isinstance(call, HeadCall):
        return False
    mean_length = call.batch * call.seqlen / call.sequences
    if isinstance(call, Update):
        return mean_length <= 64
    if call.seq_idx is not None:
        return False
    if call.final_spare is not None:
        return mean_length <= 64
    return call.initial_spare is not None and mean_length <= 16


def check(call, device, cores=None):
    """`cores` are those of forward and backward, on a GPU that has tensor cores."""
    kernels = call.check(device)
    assert kernels
    if not runs_gpu_kernels(device):
        return kernels
    forward, backward = (cores or CORES[call.dtype]) if has_tensor_cores() else REGISTER
    assert ("wide_step" if is_step(call) else f"wide_{forward}_forward") in kernels
    assert f"wide_{backward}_backward" in kernels or isinstance(call, Update)
    assert not [kernel for kernel in kernels if kernel.startswith("generic")]
    return kernels


def dim_for(layout):
    """A warp's worth of channels across, but only a few rows along: each costs the emulator."""
    return 2 if layout == "channel_first" else 8
