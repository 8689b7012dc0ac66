"""Guard values in and around every GPU tensor that our ops allocate: results, gradients, scratch.

On the CPU torch allocates without the dispatcher, and the emulator's AddressSanitizer stands in.
"""

import os
import warnings
from contextlib import contextmanager
from contextvars import ContextVar

import torch

POISON = 0xFF  # NaN in every float dtype, so an element that is never written shows
MARGIN = 512  # bytes, which keep the allocator's alignment
# compute-sanitizer sees more than a margin does, and must find the memory as the op left it.
GUARDED = torch.cuda.is_available() and "PYTORCH_NO_CUDA_MEMORY_CACHING" not in os.environ
# torch takes one override at a time, so an inner guard leaves the work to the outer one.
_outer_margins = ContextVar("outer_margins", default=None)


@contextmanager
def guarded_allocations():
    """Gives the list of margins, and on exit checks that they are as they were."""
    if not GUARDED or _outer_margins.get() is not None:
        yield _outer_margins.get() or []
        return
    margins = []

    def empty_strided(sizes, strides, *, dtype=None, device=None, **_):
        last = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        result = torch.empty(0, dtype=dtype, device=device)
        if not all(sizes):
            return result.as_strided_(sizes, strides)
        end = MARGIN + (last + 1) * result.itemsize
        memory = torch.empty(end + MARGIN, dtype=torch.uint8, device=device).fill_(POISON)
        margins.extend([memory[:MARGIN], memory[end:]])
        return result.set_(memory.untyped_storage()[MARGIN:end], 0, sizes, strides)

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is being overridden
            library.impl("empty_strided", empty_strided, "CUDA")
        token = _outer_margins.set(margins)
        try:
            yield margins
        finally:
            _outer_margins.reset(token)
    untouched = not margins or (torch.cat(margins) == POISON).all()
    assert untouched, "a kernel wrote beyond a tensor that its op allocated"
