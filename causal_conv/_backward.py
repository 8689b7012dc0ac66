"""The backward pass as a function. compat/ is installed apart and calls it: keep its signature."""

from torch import Tensor
from torch.compiler import is_compiling

from . import _causal_ops as ops
from ._arguments import activation_code, check_causal, expect
from ._autograd import differentiate, needs_reference
from ._torch_private import mark_written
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
    inputs = (x, weight, bias, initial_states)
    options = (seq_idx, None, 1, activation_code(activation), False)
    if needs_reference(x):
        sizes = check_causal(x, weight, bias, 1, False, seq_idx=seq_idx)
        expect("initial_states", initial_states, x, sizes, or_longer=True)
        columns = 0 if dfinal_states is None else dfinal_states.shape[-1]
        arguments = (*inputs, None, *options, columns, None)
        wanted = [i < len(inputs) and value is not None for i, value in enumerate(arguments)]
        found, *others = differentiate(causal_forward, arguments, (dout, dfinal_states), wanted)[:4]
    elif dx is None or is_compiling():
        found, *others = ops.backward(dout, dfinal_states, *inputs, *options)
    else:
        found, others = dx, ops.backward_into(dout, dfinal_states, *inputs, *options, dx)
        mark_written((dx,))
    if dx is not None and found is not dx:
        expect("dx", dx, x, tuple(x.shape), (x.dtype,))
        found = dx.copy_(found)  # type: ignore[arg-type]
    dweight, dbias, dinitial_states = others
    return (  # type: ignore[return-value]
        found,
        dweight,
        None if bias is None else dbias,
        None if initial_states is None else dinitial_states,
    )
