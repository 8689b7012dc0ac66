"""The arguments of the tree op, and their checks for the reference and for tracing."""

from typing import NamedTuple

from torch import Tensor

from .._causal.arguments import StateShape, UpdateArguments, check_update
from .._runtime.checks import INTEGERS, expect, refuse


class TreeArguments(NamedTuple):
    """The arguments of `tree_forward`, in the order of its schema."""

    x: Tensor
    conv_state: Tensor
    weight: Tensor
    bias: Tensor | None
    activation: int
    parents: Tensor
    conv_state_indices: Tensor | None
    states_out: Tensor | None

    def as_chain(self) -> UpdateArguments:
        return UpdateArguments(
            self.x, self.conv_state, self.weight, self.bias, self.activation,
            conv_state_indices=self.conv_state_indices,
        )  # fmt: skip


def check_tree(a: TreeArguments) -> StateShape:
    if a.x.dim() != 3:
        raise refuse("x", "have shape (batch, dim, seqlen)", tuple(a.x.shape))
    batch, dim, history = check_update(a.as_chain())
    seqlen = a.x.shape[2]
    if a.parents is None:
        raise refuse("parents", "be a tensor", None)
    expect("parents", a.parents, a.x, (batch, seqlen), INTEGERS)
    expect("states_out", a.states_out, a.x, (batch, seqlen, dim, history))
    return batch, dim, history
