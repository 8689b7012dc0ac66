"""The function that verifies a tree of draft tokens."""

from torch import Tensor
from torch.fx.node import has_side_effect

from .._runtime.checks import activation_code
from .._runtime.tools import is_symbolic, record_call
from . import ops
from .arguments import TreeArguments, expect_untracked


def tree_conv1d(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    parents: Tensor,
    conv_state_indices: Tensor | None = None,
    states_out: Tensor | None = None,
) -> Tensor:
    """Convolves each token along its ancestors, as decoding that path would.

    Args:
        x: (batch, dim, seqlen).
        conv_state: (slots, dim, history or more), newest column last. It is only read.
        parents: (batch, seqlen): the earlier token that each one follows, or -1 for the state.
        conv_state_indices: each sequence's slot. A negative one marks padding.
        states_out: (batch, seqlen, dim, history), with any strides. It gets the state after each
            token, except in rows of padding.

    The other arguments are those of `causal_conv1d_fn`. The result never requires a gradient.
    """
    code = activation_code(activation)
    return _convolve(
        TreeArguments(x, conv_state, weight, bias, code, parents, conv_state_indices, states_out)
    )


@has_side_effect
def _convolve(a: TreeArguments) -> Tensor:
    if is_symbolic(a.x, a.weight):
        return record_call(_convolve, a)  # type: ignore[no-any-return]
    expect_untracked(a.states_out)
    return ops.forward(a)
