"""Guard values in and around every tensor that our ops allocate: results, gradients and scratch."""

import os
import warnings
from contextlib import contextmanager

import torch
from support import EMULATED

POISON = 0xFF  # NaN in every float dtype, so an element that is never written shows
# A memory checker sees more than a margin does, and must find the memory as the op left it.
MARGIN = 0 if EMULATED else 256
UNDER_COMPUTE_SANITIZER = "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ


@contextmanager
def guarded_allocations():
    if UNDER_COMPUTE_SANITIZER:
        yield
        return
    margins = []

    def empty_strided(sizes, strides, *, dtype=None, device=None, **_):
        last = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        result = torch.empty(0, dtype=dtype, device=device)
        end = MARGIN + (last + 1 if all(sizes) else 0) * result.itemsize
        memory = torch.empty(end + MARGIN, dtype=torch.uint8, device=device).fill_(POISON)
        margins.extend([memory[:MARGIN], memory[end:]])
        return result.set_(memory.untyped_storage(), MARGIN // result.itemsize, sizes, strides)

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is being overridden
            for key in ("CPU", "CUDA"):
                library.impl("empty_strided", empty_strided, key)
        yield
    for device in {margin.device for margin in margins}:
        written = torch.cat([margin for margin in margins if margin.device == device]) != POISON
        assert not written.any(), "a kernel wrote beyond a tensor that its op allocated"
