"""A call that runs out of memory has written nothing, so it can be tried again."""

import gc
from contextlib import contextmanager, suppress

import pytest
import torch
from support import assert_same_bits
from torch.utils._python_dispatch import TorchDispatchMode

import causal_conv


def let_the_allocator_grow_by(size):
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / total)


@contextmanager
def only_room_for(size):
    """The limit holds only for new segments, so this first fills the gaps in those that are held.

    One live tensor keeps a whole segment, which an earlier test may have made gigabytes long.
    """
    gc.collect()
    torch.cuda.empty_cache()
    fillers = []
    try:
        let_the_allocator_grow_by(0)
        with suppress(torch.OutOfMemoryError):
            while True:
                fillers.append(torch.empty(size // 8, dtype=torch.uint8, device="cuda"))
        let_the_allocator_grow_by(size)
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def update(x, state, weight, **parts):
    causal_conv.split_conv1d_update(x, state, weight, **parts)


def prefill(x, state, weight, **parts):
    causal_conv.split_conv1d_fn(x, weight, initial_states=state, final_states_out=state, **parts)


@pytest.mark.parametrize("call", [update, prefill])
def test_a_split_call_whose_last_part_finds_no_memory(gpu, call):
    """Channel-first, a part with a norm needs temporaries of four times its size."""
    x = torch.randn(1, 8 + 2048, 1 << 16, dtype=torch.bfloat16, device=gpu)
    weight, state = x[0, :, :4].clone(), x[..., :3].clone()
    parts = {"sizes": (8, 2048), "l2norm": (None, 128)}
    # The results must fit. Only a temporary is asked for in bytes.
    lack = pytest.raises(torch.OutOfMemoryError, match="with 1-byte elements")
    with only_room_for(x.nbytes * 3 // 2), lack:
        call(x, state, weight, **parts)
    assert_same_bits(state, x[..., :3])
    call(x, state, weight, **parts)
    assert_same_bits(state, x[..., -3:])


class FullAfterOurOp(TorchDispatchMode):
    """Once one of our ops has run, torch's find no memory for a result."""

    is_full = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if self.is_full and any(result.alias_info is None for result in op._schema.returns):
            raise torch.OutOfMemoryError(str(op))
        self.is_full |= op.namespace == "causal_conv"
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("is_update", [False, True])
def test_a_residual_of_another_dtype_is_added_without_new_memory(device, is_update):
    residual, weight = torch.randn(2, 8, 5, device=device), torch.randn(8, 4, device=device)
    x = residual.bfloat16()
    state, expected = x.new_zeros(2, 8, 3), causal_conv.causal_conv1d_fn(x, weight) + residual
    with torch.autocast(device), FullAfterOurOp():
        if is_update:
            y = causal_conv.causal_conv1d_update(x, state, weight, residual=residual)
        else:
            y = causal_conv.causal_conv1d_fn(x, weight, final_states_out=state, residual=residual)
    torch.testing.assert_close(y, expected, rtol=1e-2, atol=1e-2)
    assert y.dtype == torch.float32
    assert_same_bits(state, x[..., -3:])
