"""The autograd node of an ordinary eager convolution.

A model of many small layers trains at the pace of the host. The node that `register` makes for any
op takes twice as long as this one, which knows its arguments.
"""

from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import has_torch_function

from .._runtime.allocation import raise_if_allocation
from .._runtime.autograd import find_gradients
from .._runtime.torch_private import is_transformed, may_have_dispatch_mode
from . import ops
from .arguments import ConvArguments

_INPUTS = ("input", "weight", "bias")


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, options: Any) -> Any:
        """`options` are the fields of `ConvArguments` between the weight and the bias."""
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight)
        ctx.options = options
        return ops.forward_kernels(x, weight, bias, *options, ops.allows_tf32(weight))

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        if (
            is_compiling()
            or type(dy) is not Tensor
            or torch.is_grad_enabled()
            or is_transformed()
            or may_have_dispatch_mode()
            or has_torch_function((x, weight))
        ):
            wanted = list(compress(_INPUTS, ctx.needs_input_grad))
            a = ConvArguments._make((x, weight, *ctx.options, None))
            found = find_gradients(ops.gradients, ops.reference, a, [dy], wanted)
            return *[found.get(name) if name in wanted else None for name in _INPUTS], None

        wants_dx, wants_dweight, wants_dbias, _ = ctx.needs_input_grad
        wanted_of_op = wants_dx, wants_dweight or wants_dbias, wants_dbias
        try:
            dx, dweight, dbias = ops.backward_kernels(
                dy, x, weight, *ctx.options, *wanted_of_op, ops.allows_tf32(weight)
            )
        except RuntimeError as error:
            raise_if_allocation(error)
            raise
        return (
            dx if wants_dx else None,
            ops.with_strides_of(weight, dweight) if wants_dweight else None,
            dbias if wants_dbias else None,
            None,
        )
