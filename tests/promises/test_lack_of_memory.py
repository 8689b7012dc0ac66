"""A call that runs out of memory has written nothing, so it can be tried again."""

from contextlib import contextmanager

import pytest
import torch
from support import assert_same_bits

import causal_conv


@contextmanager
def only_room_for(size):
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / total)
    try:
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
    with only_room_for(x.nbytes * 3 // 2), pytest.raises(RuntimeError, match="out of memory"):
        call(x, state, weight, **parts)
    assert_same_bits(state, x[..., :3])
    call(x, state, weight, **parts)
    assert_same_bits(state, x[..., -3:])
