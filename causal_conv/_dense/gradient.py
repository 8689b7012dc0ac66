"""The first derivative of the pass, in few launches and on tensors of the input's own dtype."""

from collections.abc import Collection

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._runtime.autograd import Gradients, differentiate
from .._runtime.torch_private import below_autograd, is_transformed, may_have_dispatch_mode
from ..reference import _dense as reference
from .arguments import ACTIVATIONS, BORDERS, NORMS, PassArguments

bare_pass = below_autograd("prologue")


def is_ordinary(incoming: Tensor | None) -> bool:
    """Whether this backward pass is eager, and will not be differentiated in turn."""
    if is_compiling() or type(incoming) is not Tensor:
        return False
    return not (torch.is_grad_enabled() or is_transformed() or may_have_dispatch_mode())


def _fold(du: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    """Adds the borders' gradients to those of the tokens that they repeat, and drops them."""
    if before == after == 0:
        return du
    size = du.shape[axis] - before - after
    head, inner, tail = du.split_with_sizes([before, size, after], axis)
    for border, edge, mirror in ((head, 0, 1), (tail, size - 1, size - 1 - after)):
        width = border.shape[axis]
        if width and mode == "reflect":
            inner.narrow(axis, mirror, width).add_(border.flip(axis) if width > 1 else border)
        elif width and mode == "replicate":
            inner.narrow(axis, edge, 1).add_(border.sum(axis, True) if width > 1 else border)
    return inner


def pass_gradients(
    a: PassArguments, du: Tensor, dfinal: Tensor | None, wanted: Collection[str]
) -> Gradients:
    """From those of the result and of the final states. Borders and `dfinal` are added in `du`."""
    rank, tokens = a.x.dim() - 2, a.x.shape[2]
    for i in range(1, rank):
        du = _fold(du, 2 + i, a.borders[i], a.borders[rank + i], BORDERS[a.space_border])
    if dfinal is not None:
        du.narrow(2, a.borders[0] + tokens - dfinal.shape[2], dfinal.shape[2]).add_(dfinal)
    columns = 0 if a.initial_states is None else a.initial_states.shape[2]
    du = _fold(du, 2, a.borders[0] - columns, a.borders[rank], BORDERS[a.time_border])
    dstates, du = du.split_with_sizes([columns, tokens], 2)
    a = a._replace(initial_states=None, borders=[0] * (2 * rank))
    rest = [name for name in wanted if name != "initial_states"]
    return {"initial_states": dstates, **(_prologue_gradients(a, du, rest) if rest else {})}


def _sum_for(coefficients: Tensor, terms: Tensor) -> Tensor:
    axes = [*range(2, terms.dim())]
    return terms.sum(axes if coefficients.dim() == 2 else [0, *axes], dtype=torch.float32)


def _prologue_gradients(a: PassArguments, dz: Tensor, wanted: Collection[str]) -> Gradients:
    """The pass itself makes again what forward did not keep, each in one launch."""
    activation, norm = ACTIVATIONS[a.activation], NORMS[a.norm]
    if activation == "snake":  # its phases need fp32
        return differentiate(reference.run_pass, a, [dz], wanted)
    a, is_scaled = a._replace(activation=0), a.scale is not None or a.gain != 1
    if activation is not None:
        z = bare_pass(*a) if norm or is_scaled or a.shift is not None else a.x
        if activation == "silu":
            dz = torch.ops.aten.silu_backward.default(dz, z)
        else:
            dz = torch.ops.aten.elu_backward.default(dz, 1, 1, 1, False, z)

    found = {}
    normed = bare_pass(*a._replace(scale=None, shift=None, gain=1.0)) if norm else a.x
    if a.shift is not None and "shift" in wanted:
        found["shift"] = _sum_for(a.shift, dz)
    if a.scale is not None and "scale" in wanted:
        found["scale"] = _sum_for(a.scale, dz * normed).mul_(a.gain)
    if "x" in wanted:
        dnormed = bare_pass(*a._replace(x=dz, norm=0, shift=None)) if is_scaled else dz
        found["x"] = _through_norm(a, normed, dnormed) if norm else dnormed
    return found


def _through_norm(a: PassArguments, normed: Tensor, dnormed: Tensor) -> Tensor:
    """Takes out the part along each token, and divides as the norm did."""
    along, channels = (dnormed * normed).sum(1, True, dtype=torch.float32), a.x.shape[1]
    length = torch.linalg.vector_norm(a.x, dim=1, keepdim=True, dtype=torch.float32)
    if NORMS[a.norm] == "rms":
        share, divisor = 1 / channels, length.square_().div_(channels).add_(a.eps).sqrt_()
    else:
        along.masked_fill_(length < a.eps, 0)
        share, divisor = 1, length.clamp_min_(a.eps)
    return torch.addcmul(dnormed, normed, along, value=-share).div_(divisor).to(a.x.dtype)
