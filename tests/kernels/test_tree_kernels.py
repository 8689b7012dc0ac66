"""A tree of any size is one tuned launch, and right on each way to reach memory."""

import random

import pytest
import torch
from support import any_variant, kernels_run, runs_gpu_kernels
from support.engine_calls import DIM, Tensors, assert_follows_the_rules
from support.engine_rules import links_from_parents
from support.tree_calls import Tree


@pytest.mark.parametrize("seqlen", [1, 8, 33, 64, 65, 300])
def test_sizes(gpu_kernels, seqlen):
    assert Tree(seqlen=seqlen).check(gpu_kernels) == ["tree" if seqlen > 64 else "tree[usual]"]


@pytest.mark.parametrize("windows", ["channel_last", "channel_first", "sliding"])
@pytest.mark.parametrize(("seqlen", "width"), [(40, 4), (65, 2), (70, 7), (70, 9), (530, 4)])
def test_sglangs_large_trees(device, seqlen, width, windows):
    """A star has the most siblings, and windows slide only along chains."""
    t, pick = Tensors(device, width), random.Random(0).randrange
    trees = [[-1, *map(pick, range(1, seqlen))], [-1] + [0] * (seqlen - 1)]
    call = t.layer(spare=0) | {"x": t.tokens(2, seqlen).mT, "conv_state_indices": t.ints([3, 1])}
    if windows == "sliding":
        buffer = t.stored(2, DIM, seqlen + width - 2).unfold(2, width - 1, 1).transpose(1, 2)
    else:
        buffer = t.stored(2 * seqlen, DIM, width - 1, layout=windows).unflatten(0, (2, seqlen))
        first_child, next_sibling = map(t.ints, zip(*map(links_from_parents, trees), strict=True))
        call |= {"retrieve_next_token": first_child, "retrieve_next_sibling": next_sibling}
        call["retrieve_parent_token"] = torch.full_like(first_child, 7)
    call |= {"intermediate_conv_window": buffer, "intermediate_state_indices": t.ints([1, 0])}
    with kernels_run() as kernels:
        assert_follows_the_rules("sglang_trees", call)
    if runs_gpu_kernels(device):
        assert any_variant(kernels) == ["tree"] if width <= 8 else kernels[-1] == "generic_tree"


@pytest.mark.parametrize("width", [1, 2, 4, 5, 8])
@pytest.mark.parametrize("state_dtype", [None, torch.float32], ids=str)
@pytest.mark.parametrize(
    "layouts",
    [
        {},
        {"pool_layout": "channel_first", "order": (0, 1, 2, 3), "spare": 3},
        {"layout": "channel_first", "pool_layout": "odd_pitch", "order": (2, 0, 3, 1)},
    ],
    ids=["packs", "staged", "elements"],
)
def test_several_blocks(gpu_kernels, layouts, state_dtype, width):
    call = Tree(dim=268, seqlen=11, width=width, state_dtype=state_dtype, **layouts)
    assert any_variant(call.check(gpu_kernels)) == ["tree"]
