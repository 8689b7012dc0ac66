"""Calls as the layers of vLLM and SGLang make them, by keywords."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch

from causal_conv import engines

from . import assert_within_bound, randn, rounding_to, to_numpy
from .engine_rules import BUFFERS, links_from_parents, serve

DIM, SLOTS, SPARE = 48, 9, 5
TREES = [[-1, 0, 0, 1, 1, 3], [-1, 0, 0, 0, 0, 0], [-1, 0, 1, 2, 3, 4], [-1, 0, 1, 0, 3, 2]]


@dataclass(frozen=True)
class Tensors:
    """Makes the tensors of a call."""

    device: str = "cpu"
    width: int = 4
    dtype: torch.dtype = torch.bfloat16
    state_dtype: torch.dtype | None = None  # also that of the taps
    pool_layout: str = "channel_last"

    def ints(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def bounds(self, *lengths):
        return self.ints([0, *accumulate(lengths)])

    def table(self, slots):
        """Slots are the first column of a block table."""
        return self.ints([[slot, 1, 1] for slot in slots])

    def stored(self, *shape, layout=None):
        dtype = self.state_dtype or self.dtype
        return randn(*shape, dtype=dtype, device=self.device, layout=layout)

    def tokens(self, *shape):
        """(*shape, DIM): a slice of a wider projection."""
        return randn(*shape, DIM + 16, dtype=self.dtype, device=self.device)[..., 8:-8]

    def layer(self, pool="conv_state", spare=SPARE):
        states = self.stored(SLOTS, DIM, self.width - 1 + spare, layout=self.pool_layout)
        return {pool: states, "weight": self.stored(DIM, self.width), "bias": self.stored(DIM)}


def vllm_decode(t):
    slots = t.table([3, 0, 8, 1, 0, 2])[:, 0]
    return t.layer() | {"x": t.tokens(5), "activation": True, "conv_state_indices": slots}


def vllm_decode_by_table_into_out(t):
    changes = {"conv_state_indices": t.table([3, 0, 8, 1, 2]), "activation": False, "bias": None}
    return vllm_decode(t) | changes | {"out": t.tokens(5)}


def vllm_chunks(t):
    slots = {"conv_state_indices": t.ints([0, 7, 2], torch.int64), "null_block_id": 7}
    return t.layer() | slots | {"x": t.tokens(3, 11).mT, "activation": "swish"}


def vllm_drafts(t):
    return vllm_decode(t) | {
        "x": t.tokens(4, 3).mT,
        "num_accepted_tokens": t.ints([SPARE + 1, 0, 1, 2]),
    }


def vllm_packed_drafts(t):
    """The boundaries and counts go on past the slots, and the tokens past the boundaries."""
    return t.layer() | {
        "x": t.tokens(19),
        "activation": "silu",
        "conv_state_indices": t.table([3, 0, 8, 1, 5, 2])[:, 0],
        "num_accepted_tokens": t.ints([1, 0, SPARE + 1, 0, 2, 4, 1, 1]),
        "query_start_loc": t.bounds(SPARE + 1, 2, 1, 0, 3, 4, 0, 0),
        "max_query_len": SPARE + 1,
    }


def vllm_packed_drafts_in_a_padded_table(t):
    slots = t.table([3, 0, 8, 1, 5, 2, 0, 0, 0, 0])
    return vllm_packed_drafts(t) | {"conv_state_indices": slots, "out": t.tokens(19)}


def prefill(t, slots):
    lengths = [1, 21, 3, 0, 2, 9]
    return t.layer("conv_states") | {
        "x": t.tokens(sum(lengths) + 2).T,
        "query_start_loc": t.bounds(*lengths),
        "cache_indices": slots,
        "has_initial_state": t.ints([1, 1, 1, 0, 0, 0], torch.bool),
    }


def vllm_prefill(t):
    return prefill(t, t.table([3, 8, 0, 4, 1, 2])[:, 0])


def sglang_prefill(t):
    return prefill(t, t.ints([3, 8, -1, 4, 0, 2])) | {"seq_lens_cpu": [1, 21, 3, 0, 2, 9]}


def sglang_prefill_from_zeros(t):
    return sglang_prefill(t) | {"has_initial_state": None}


def sglang_prefill_channel_first_from_zeros(t):
    a = sglang_prefill_from_zeros(t)
    return a | {"x": a["x"].contiguous(), "activation": None}


def sglang_prefill_of_the_listed_sequences(t):
    a = sglang_prefill(t)
    return a | {
        name: a[name][:5] for name in ("seq_lens_cpu", "cache_indices", "has_initial_state")
    }


def sglang_prefill_in_planes(t):
    blocks = t.ints([[0, 0], [1, 0], [1, 1], [2, 0], [4, 0], [5, 0], [-1, 0]])
    changes = {"seq_lens_cpu": None, "block_table": blocks, "output_split_size": DIM // 3}
    return sglang_prefill(t) | changes


def sglang_prefill_in_planes_from_zeros(t):
    return sglang_prefill_in_planes(t) | {"has_initial_state": None}


def sglang_decode(t):
    slots = t.ints([3, -1, 0, 8, -1, 2])
    return t.layer(spare=0) | {"x": t.tokens(4), "activation": "silu", "conv_state_indices": slots}


def sglang_chunks_without_indices(t):
    return t.layer() | {"x": t.tokens(3, 2).mT}


def sglang_drafts(t):
    drafts = {"x": t.tokens(4, len(TREES[0])).mT, "num_accept_tokens": t.ints([2, 1, 6, 1])}
    return sglang_decode(t) | t.layer() | drafts


def sglang_chains(t):
    """The buffer of windows has more rows and steps than the call."""
    return sglang_decode(t) | {
        "x": t.tokens(4, len(TREES[0])).mT,
        "intermediate_conv_window": t.stored(6, len(TREES[0]) + 1, DIM, t.width - 1),
        "intermediate_state_indices": t.ints([4, 5, 0, 2, 5]),
    }


def sglang_chains_in_sliding_windows(t):
    columns = t.stored(6, DIM, len(TREES[0]) + t.width - 2)
    windows = columns.unfold(2, t.width - 1, 1).transpose(1, 2)
    return sglang_chains(t) | {"intermediate_conv_window": windows}


def sglang_trees(t):
    first_child, next_sibling = zip(*map(links_from_parents, TREES), strict=True)
    return sglang_chains(t) | {
        "intermediate_conv_window": t.stored(6, len(TREES[0]), t.width - 1, DIM).mT,
        "retrieve_next_token": t.ints(first_child, torch.int64),
        "retrieve_next_sibling": t.ints(next_sibling, torch.int64),
        "retrieve_parent_token": t.ints(np.full_like(TREES, 7), torch.int64),
    }


def sglang_trees_after_drafts(t):
    links = {name: value.int() for name, value in sglang_trees(t).items() if "retrieve" in name}
    return sglang_drafts(t) | links


CALLS = {
    name: build for name, build in list(globals().items()) if name.startswith(("vllm_", "sglang_"))
}


def engine_of(name):
    return name.partition("_")[0]


def function_of(name, module=None):
    module = module or getattr(engines, engine_of(name))
    return module.causal_conv1d_fn if "prefill" in name else module.causal_conv1d_update


def build(name, tensors):
    """Each call of this gives the same values, in memory of its own."""
    torch.manual_seed(0)
    return CALLS[name](tensors)


def buffers_of(arguments):
    return {name: arguments[name] for name in BUFFERS if arguments.get(name) is not None}


def assert_follows_the_rules(name, arguments, function=None):
    """Runs a call, compares all that it writes with the model, and returns its result."""
    expected, buffers = serve(engine_of(name), arguments)
    x = arguments["x"].clone()
    y = (function or function_of(name))(**arguments)
    assert y.dtype == x.dtype
    real = torch.promote_types(x.dtype, torch.float32)
    assert_within_bound(y, expected, arguments["weight"].shape[1], computed_in=real)
    for buffer, values in buffers.items():
        stored = rounding_to(arguments[buffer].dtype)(values)
        np.testing.assert_array_equal(to_numpy(arguments[buffer]), stored, err_msg=buffer)
    assert arguments.get("out", y) is y
    assert y is arguments["x"] or torch.equal(arguments["x"], x)
    return y
