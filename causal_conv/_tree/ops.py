"""The Python half of csrc/ops/tree_ops.cpp."""

from functools import partial

import torch
from torch import Tensor

from .._causal import ops as causal_ops
from .._causal.arguments import raise_if_transposed
from .._causal.steps import register_step
from ..reference._tree import tree_forward
from .arguments import TreeArguments, check_tree


def _fake_forward(a: TreeArguments) -> Tensor:
    check_tree(a)
    return torch.empty_like(a.x)


forward = register_step(
    "tree_forward",
    TreeArguments,
    fake=_fake_forward,
    reference=tree_forward,
    differentiable=partial(tree_forward, forward=causal_ops.forward),
    diagnose=raise_if_transposed,
)
