"""The kernels that are built for what engines usually pass, against those that take any call."""

import random

import pytest
import torch
from support import assert_same_bits, kernels_run
from support.calls import Update
from support.engine_calls import DIM, Tensors, assert_follows_the_rules
from support.engine_rules import links_from_parents


def drafts(t):
    slots = {"conv_state_indices": t.ints([3, 0, 1, 2]), "query_start_loc": t.bounds(3, 2, 1, 2)}
    counts = {"num_accepted_tokens": t.ints([3, 1, 2, 0]), "enable_pdl": True}
    return "vllm_drafts", t.layer(spare=2) | slots | counts | {"x": t.tokens(8)}


def prefill(t):
    slots = {"cache_indices": t.ints([3, 0, 1, 2]), "query_start_loc": t.bounds(29, 2, 1, 9)}
    flags = {"has_initial_state": t.ints([1, 1, 1, 0], torch.bool)}
    return "vllm_prefill", t.layer("conv_states") | slots | flags | {"x": t.tokens(41).T}


def chain(t):
    windows = t.stored(15, DIM, 3, layout=t.pool_layout).unflatten(0, (3, 5))
    rows = {"intermediate_conv_window": windows, "intermediate_state_indices": t.ints([1, 2, 0])}
    slots = {"conv_state_indices": t.ints([3, -1, 1])}
    return "sglang_trees", t.layer(spare=0) | rows | slots | {"x": t.tokens(3, 5).mT}


def overlapping(t):
    name, call = chain(t)
    windows = t.stored(3, DIM, 7, layout=t.pool_layout).unfold(2, 3, 1).transpose(1, 2)
    return name, call | {"intermediate_conv_window": windows}


def tree(t):
    (name, call), pick = chain(t), random.Random(0).randrange
    trees = [[-1, *map(pick, range(1, 5))] for _ in range(3)]
    children, siblings = map(t.ints, zip(*map(links_from_parents, trees), strict=True))
    links = {"retrieve_next_token": children, "retrieve_next_sibling": siblings}
    return name, call | links | {"retrieve_parent_token": torch.zeros_like(children)}


@pytest.mark.parametrize("pool_layout", ["channel_last", "channel_first"])
@pytest.mark.parametrize("make", [drafts, prefill, chain, overlapping, tree])
def test_both_are_right_with_the_same_bits(gpu_kernels, make, pool_layout):
    results = []
    for is_usual in (True, False):
        torch.manual_seed(0)
        name, call = make(Tensors(gpu_kernels, pool_layout=pool_layout))
        if not is_usual:
            call["weight"] = call["weight"].T.contiguous().T
        with kernels_run() as kernels:
            results.append(assert_follows_the_rules(name, call | {"activation": "silu"}))
        assert kernels == [("update" if "vllm" in name else "tree") + "[usual]" * is_usual]
    assert_same_bits(*results)


@pytest.mark.parametrize("spare", [0, 3])
def test_the_gated_call_of_lfm(gpu_kernels, spare):
    layer = {"width": 3, "bias": False, "gated": True, "activation": None, "dtype": torch.bfloat16}
    pool = {"state_layout": "channel_last", "state_spare": spare, "slots": 5}
    steps = {"batch": 1, "seqlen": 29, "cu_seqlens": [0, 4, 5, 7, 28], "rollback": [spare, 0, 0, 0]}
    call = Update(layout="channel_last", conv_state_indices=[3, -1, 1, 0], **layer, **pool, **steps)
    assert call.check(gpu_kernels) == ["update[usual]"]
