"""Trees of draft tokens in plain PyTorch."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._causal.arguments import ForwardArguments
from .._runtime.checks import activation_code, refuse
from .._runtime.history import expect_destination, for_reading, overwrite
from .._tree.arguments import TreeArguments, check_tree
from ._causal import causal_forward, laid_out_like
from ._slots import Slots, can_read_values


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
    """`causal_conv.tree_conv1d` in plain PyTorch."""
    expect_destination("states_out", states_out)
    code = activation_code(activation)
    return tree_forward(
        TreeArguments(x, conv_state, weight, bias, code, parents, conv_state_indices, states_out)
    )


def tree_forward(
    a: TreeArguments,
    forward: Callable[[ForwardArguments, int, None], tuple[Tensor, Tensor]] = causal_forward,
) -> Tensor:
    """The op of that name, as a prefill by `forward` of each token from its ancestors."""
    x, sizes = a.x, check_tree(a)
    batch, dim, history = sizes
    seqlen = x.shape[2]
    nowhere = torch.full((batch,), -1, device=x.device)
    slots = Slots(a.as_chain()._replace(write_indices=nowhere), sizes)
    bad = (a.parents < -1) | (a.parents >= torch.arange(seqlen, device=x.device))
    bad = bad & ~slots.padding[:, None]
    if can_read_values(bad) and (where := bad.nonzero().tolist()):
        row, t = where[0]
        raise refuse(f"parents[{row}, {t}]", "be -1 or an earlier token", int(a.parents[row, t]))
    slots.invalid = slots.invalid | bad.any(1)

    past = slots.read(for_reading(a.conv_state))[..., slots.length - history :]
    inputs = torch.cat([past, slots.overwrite_unserved(x, None)], 2)
    windows = _windows(inputs, torch.where(bad, -1, a.parents), history)
    rows = windows.flatten(0, 1)
    step = ForwardArguments(
        rows[..., history:].to(x.dtype), a.weight, a.bias, rows[..., :history],
        activation=a.activation,
    )  # fmt: skip
    y = forward(step, 0, None)[0].reshape(batch, seqlen, dim).transpose(1, 2)
    if a.states_out is not None:
        unserved = (slots.padding | slots.invalid)[:, None, None, None]

        def store(states_out: Tensor, states: Tensor) -> None:
            states_out.copy_(torch.where(unserved, states_out, states.to(states_out.dtype)))

        overwrite(a.states_out, windows[..., 1:], store)
    return laid_out_like(slots.overwrite_unserved(y, None), x)


def _windows(inputs: Tensor, parents: Tensor, history: int) -> Tensor:
    """(batch, seqlen, dim, history + 1): each token's ancestors, and then the token.

    `inputs` holds `history` columns of the state, and then the tokens.
    """
    batch, dim, columns = inputs.shape
    own = torch.arange(columns, device=inputs.device).expand(batch, columns)
    previous = torch.cat([own[:, :history] - 1, parents + history], 1).clamp(0, max(columns - 1, 0))
    path = [own[:, history:]]
    for _ in range(history):
        path.insert(0, previous.gather(1, path[0]))
    taps = [
        inputs.transpose(1, 2).gather(1, column[..., None].expand(-1, -1, dim)) for column in path
    ]
    return torch.stack(taps, -1)
