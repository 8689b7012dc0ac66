"""Whole calls of `tree_conv1d`, held to the oracle."""

import numpy as np
import torch

import causal_conv
from support import (
    assert_same_bits,
    assert_within_bound,
    kernels_run,
    randn,
    to_numpy,
)
from support.engine_rules import along_paths
from support.guards import guarded_allocations
from support.oracle import Sum


def tree_call(
    device, batch=3, dim=16, seqlen=7, width=4, spare=0, dtype=torch.bfloat16, state_dtype=None,
    layout="channel_last", pool_layout="channel_last", order=(0, 1, 3, 2), indexed=True,
):  # fmt: skip
    """The keywords of a call. Its second sequence, if it has slots, is padding."""
    torch.manual_seed(0)
    stored = {"dtype": state_dtype or dtype, "device": device}
    shape = (batch, seqlen, dim, width - 1)
    states = randn(*(shape[axis] for axis in order), **stored)
    slots = torch.tensor([2, -1, 2, 0][:batch], dtype=torch.int32, device=device)
    return {
        "x": randn(batch, dim, seqlen, dtype=dtype, device=device, layout=layout),
        "conv_state": randn(4, dim, width - 1 + spare, **stored, layout=pool_layout),
        "weight": randn(dim, width, **stored),
        "bias": randn(dim, **stored),
        "activation": "silu",
        "parents": ((torch.rand(batch, seqlen) * torch.arange(1, seqlen + 1)).long() - 1).to(
            device
        ),
        "conv_state_indices": slots if indexed else None,
        "states_out": states.permute([order.index(axis) for axis in range(4)]),
    }


def assert_is_right(function, call):
    a = {name: to_numpy(value) for name, value in call.items()}
    x, width = a["x"], a["weight"].shape[1]
    expected, states, pool = Sum.zeros(x.shape), a["states_out"].copy(), a["conv_state"].copy()
    slots = range(len(x)) if a["conv_state_indices"] is None else a["conv_state_indices"]
    for i, slot in enumerate(slots):
        if slot >= 0 and x.shape[2] > 0:
            history = pool[slot, :, pool.shape[2] - (width - 1) :]
            filters = a["weight"], a["bias"], a["activation"]
            y, states[i] = along_paths(history, x[i], a["parents"][i], *filters)
            expected.add(i, *y)
    is_twin = function.__module__.startswith("causal_conv.reference")
    y = (function if is_twin else guarded_allocations()(function))(**call)
    assert_within_bound(y, expected, width, computed_in=torch.promote_types(y.dtype, torch.float32))
    assert y.dtype == call["x"].dtype
    assert_same_bits(call["states_out"].cpu(), torch.tensor(states).to(call["states_out"].dtype))
    np.testing.assert_array_equal(to_numpy(call["conv_state"]), pool)
    return y


class Tree:
    def __init__(self, **options):
        self.options = options

    def __repr__(self):
        return f"Tree(**{self.options})"

    def check(self, device, functions=causal_conv):
        """Returns the names of the kernels that ran."""
        with kernels_run() as kernels:
            assert_is_right(functions.tree_conv1d, tree_call(device, **self.options))
        return kernels
