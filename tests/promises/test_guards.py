"""The guards that the other tests rely on can fail."""

import pytest
import torch
from support.guards import GUARDED, MARGIN, guarded_allocations

from causal_conv import causal_conv1d_fn
from causal_conv._runtime.extension import trace_kernels

pytestmark = pytest.mark.skipif(not GUARDED, reason="needs a GPU, and its caching allocator")


def convolve(device):
    return causal_conv1d_fn(torch.ones(1, 2, 5, device=device), torch.ones(2, 3, device=device))


def test_an_output_that_no_kernel_writes_is_nan(gpu):
    with guarded_allocations(), trace_kernels(dry_run=True):
        assert convolve(gpu).isnan().all()


@pytest.mark.parametrize("side", ["before", "after"])
def test_a_write_beside_an_output_is_seen(gpu, side):
    def write_beside(y, margins):
        start = y.data_ptr() + (y.nbytes if side == "after" else -MARGIN)
        (margin,) = (margin for margin in margins if margin.data_ptr() == start)
        margin[0 if side == "after" else -1] = 0

    with pytest.raises(AssertionError, match="wrote beyond"), guarded_allocations() as margins:
        write_beside(convolve(gpu), margins)
