"""The guards that the other tests rely on can fail."""

import pytest
import torch
from guards import UNDER_COMPUTE_SANITIZER, guarded_allocations

from causal_conv import causal_conv1d_fn
from causal_conv._extension import trace_kernels

pytestmark = [
    pytest.mark.not_emulated,
    pytest.mark.skipif(UNDER_COMPUTE_SANITIZER, reason="the guards are off"),
]


def convolve(device):
    return causal_conv1d_fn(torch.ones(1, 2, 5, device=device), torch.ones(2, 3, device=device))


def test_an_output_that_no_kernel_writes_is_nan(device):
    with guarded_allocations(), trace_kernels(dry_run=True):
        assert convolve(device).isnan().all()


@pytest.mark.parametrize("offset", [-1, 10])
def test_a_write_beside_an_output_is_seen(device, offset):
    def write_beside(y):
        y.as_strided((), (), y.storage_offset() + offset).zero_()

    with pytest.raises(AssertionError, match="wrote beyond"), guarded_allocations():
        write_beside(convolve(device))
