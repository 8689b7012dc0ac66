"""The autograd node of an ordinary eager call, which has neither a residual nor final states.

Small layers train at the pace of the host. The node that `register` makes for any op sorts its
arguments by name, both ways. This one knows them.
"""

from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._runtime.allocation import raise_if_allocation
from .._runtime.autograd import find_gradients
from .._runtime.torch_private import below_autograd, is_transformed
from ..reference._causal import causal_forward
from . import ops
from .arguments import ForwardArguments, raise_if_transposed

_INPUTS = ("x", "weight", "bias", "initial_states")
_forward, _backward = below_autograd("causal_forward"), below_autograd("causal_backward")


class CausalConvolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, initial_states: Any, a: ForwardArguments
    ) -> Any:
        """Autograd follows only the tensors that are arguments, so those of `a` come again."""
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight, bias, initial_states, a.seq_idx, a.cu_seqlens)
        ctx.options = a.dilation, a.activation, a.gated
        try:
            return _forward(*a, 0, None)[0]
        except RuntimeError as error:
            raise_if_allocation(error)
            raise_if_transposed(a)
            raise

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        if is_compiling() or dy is None or torch.is_grad_enabled() or is_transformed():
            a = ForwardArguments._make((*saved[:4], None, *saved[4:], *ctx.options))
            wanted = list(compress(_INPUTS, ctx.needs_input_grad))
            found = find_gradients(
                ops.gradients, lambda a: causal_forward(a, 0, None), a, [dy, None], wanted
            )
            return *[found.get(name) if name in wanted else None for name in _INPUTS], None

        try:
            dx, dweight, dbias, dinitial = _backward(dy, None, *saved, *ctx.options)
        except RuntimeError as error:
            raise_if_allocation(error)
            raise
        # Autograd drops the gradient of a tensor that needs none, but refuses that of a None.
        _, _, wants_dbias, wants_dinitial, _ = ctx.needs_input_grad
        return (
            dx,
            dweight,
            dbias if wants_dbias else None,
            dinitial if wants_dinitial else None,
            None,
        )
