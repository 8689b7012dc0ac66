"""A tree is one launch, tuned up to 64 tokens, and right on each way to reach memory."""

import pytest
import torch
from support.tree_calls import Tree


@pytest.mark.parametrize(
    ("seqlen", "kernel"),
    [
        (1, "tree"),
        (8, "tree"),
        (33, "tree"),
        (64, "tree"),
        (65, "generic_tree"),
        (300, "generic_tree"),
    ],
)
def test_sizes(gpu_kernels, seqlen, kernel):
    assert Tree(seqlen=seqlen).check(gpu_kernels) == [kernel]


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
    assert call.check(gpu_kernels) == ["tree"]
