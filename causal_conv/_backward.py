"""The backward pass as a function. compat/ is installed apart and calls it: keep its signature."""

from collections.abc import Sequence

from torch import Tensor
from torch.compiler import is_compiling

from ._causal import ops
from ._causal.arguments import ForwardArguments, check_forward
from ._runtime.autograd import differentiate, forget_history, needs_reference
from ._runtime.checks import activation_code, expect
from ._runtime.torch_private import mark_written
from .reference._causal import causal_forward


def causal_conv1d_backward(
    dout: Tensor,
    dfinal_states: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial_states: Tensor | None,
    seq_idx: Tensor | None,
    activation: str | None,
    dx: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """The gradients of x, weight, bias and initial_states. The first goes to `dx`, if given."""
    code = activation_code(activation)
    a = ForwardArguments(x, weight, bias, initial_states, seq_idx=seq_idx, activation=code)
    others: Sequence[Tensor | None]
    if needs_reference(x):
        check_forward(a)
        columns = 0 if dfinal_states is None else dfinal_states.shape[-1]
        names = ("x", "weight", "bias", "initial_states")
        wanted = [name for name in names if getattr(a, name) is not None]
        incoming = (dout, dfinal_states)
        gradients = differentiate(lambda a: causal_forward(a, columns, None), a, incoming, wanted)
        found, *others = map(gradients.get, names)
    elif dx is None or is_compiling():
        found, *others = ops.backward(a, dout, dfinal_states)
    else:
        found, *others = dx, *ops.backward_into(a, dout, dfinal_states, dx)
        mark_written((dx,))
        forget_history(dx)
    if dx is not None and found is not dx:
        expect("dx", dx, x, tuple(x.shape), (x.dtype,))
        found = dx.copy_(found)  # type: ignore[arg-type]
    dweight, dbias, dinitial = others
    dbias, dinitial = None if bias is None else dbias, None if initial_states is None else dinitial
    return found, dweight, dbias, dinitial  # type: ignore[return-value]
