"""The function that verifies a tree of draft tokens."""

from torch import Tensor

from .._runtime.checks import activation_code
from .._runtime.history import expect_destination
from .ops import forward as _convolve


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

    The other arguments are those of `causal_conv1d_fn`.
    """
    expect_destination("states_out", states_out)
    code = activation_code(activation)
    fields = x, conv_state, weight, bias, code, parents, conv_state_indices, states_out
    y: Tensor = _convolve(fields)
    return y
