"""What the tests of the short filters' kernels share."""

import pytest

from support import any_variant, both_ways, runs_gpu_kernels

FUSIONS = {
    "plain": {},
    "linear": {"activation": None, "bias": False},
    "residual": {"residual": True},
    "gated": {"gated": True},
}
each_fusion = pytest.mark.parametrize("fusion", FUSIONS.values(), ids=FUSIONS)
CF, SLICE = {"layout": "channel_first"}, {"layout": "time_slice"}
ALIGNED, ANY = both_ways("channel_first"), both_ways("channel_first_any")
FLAT = ("channel_first_flat", ALIGNED[1])


def check(call, device, *expected):
    kernels = call.check(device)
    assert kernels
    if runs_gpu_kernels(device):
        assert set(expected) <= set(any_variant(kernels))
