"""The dense causal functions, composed of a pass over the input and a convolution."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .._causal.arguments import UpdateArguments
from .._dense.arguments import (
    ACTIVATIONS,
    BORDERS,
    NORMS,
    DenseArguments,
    Geometry,
    PassArguments,
    Pool,
    Prologue,
    causal_geometry,
    check_call,
    output_shape,
    pass_arguments,
    transposed_geometry,
)
from .._dense.plan import plan
from .._general.arguments import Sizes
from .._runtime.history import for_reading, overwrite, saved_as_it_is
from ._borders import pad_axis
from ._slots import find_states

Pass = Callable[[PassArguments], Tensor]
# Takes (input, weight, bias, geometry, padding), with one padding for both sides of an axis.
Product = Callable[[Tensor, Tensor, Tensor | None, Geometry, Sequence[int]], Tensor]
Result = Tensor | tuple[Tensor, Tensor]


def _apply_prologue(a: PassArguments) -> Tensor:
    u = a.x.to(torch.promote_types(a.x.dtype, torch.float32))

    def per_channel(values: Tensor) -> Tensor:
        return values.to(u.dtype).reshape(*values.shape, *[1] * (u.dim() - 2))

    if NORMS[a.norm] == "rms":
        u = u * (a.gain * torch.rsqrt(u.square().mean(1, keepdim=True) + a.eps))
    elif NORMS[a.norm] == "l2":
        u = u * (a.gain / torch.linalg.vector_norm(u, dim=1, keepdim=True).clamp_min(a.eps))
    elif a.gain != 1:
        u = u * a.gain
    if a.scale is not None:
        u = u * per_channel(a.scale)
    if a.shift is not None:
        u = u + per_channel(a.shift)
    if ACTIVATIONS[a.activation] == "silu":
        u = F.silu(u)
    elif ACTIVATIONS[a.activation] == "elu":
        u = F.elu(u)
    elif a.alpha is not None:
        alpha, beta = per_channel(a.alpha), per_channel(a.alpha if a.beta is None else a.beta)
        if a.log_scale:
            alpha, beta = alpha.exp(), beta.exp()
        u = torch.addcdiv(u, torch.sin(u * alpha).square(), beta + 1e-9)
    return u.to(a.x.dtype)


def run_pass(a: PassArguments) -> Tensor:
    u, rank, borders = _apply_prologue(a), a.x.dim() - 2, list(a.borders)
    if a.initial_states is not None:
        u = torch.cat([a.initial_states.to(u.dtype), u], 2)
        borders[0] -= a.initial_states.shape[2]
    for i in range(rank):
        mode = BORDERS[a.space_border if i else a.time_border]
        u = pad_axis(u, 2 + i, borders[i], borders[rank + i], mode)
    return u


def torch_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, g: Geometry, padding: Sequence[int]
) -> Tensor:
    rank = x.dim() - 2
    if g.transposed:
        transpose = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[rank - 1]
        return transpose(x, weight, bias, g.stride, padding, overhang(g), g.groups, g.dilation)
    convolve = (F.conv1d, F.conv2d, F.conv3d)[rank - 1]
    return convolve(x, weight, bias, g.stride, padding, g.dilation, g.groups)


def overhang(g: Geometry) -> list[int]:
    """Torch's `output_padding`."""
    return [max(-after, 0) for after in g.padding[len(g.stride) :]]


def compose(
    a: DenseArguments, run_pass: Pass = run_pass, product: Product = torch_product
) -> tuple[Tensor, Tensor | None]:
    """The result, and the final states if any columns are kept."""
    g, rank, shape = a.geometry, a.x.dim() - 2, output_shape(a)
    borders, padding, weight = plan(a, symmetric=True)
    u = a.x
    # A state without columns needs no border, but autograd must still find it.
    if a.prologue is not None or any(borders) or getattr(a.initial_states, "requires_grad", False):
        u = run_pass(pass_arguments(u, a.initial_states, borders, g, a.prologue))

    states = None
    if a.kept:
        states = u.narrow(2, borders[0] + a.x.shape[2] - a.kept, a.kept)
        for i in range(1, rank):
            states = states.narrow(2 + i, borders[i], a.x.shape[2 + i])
        states = states.clone()

    both_sides = [max(min(padding[i], padding[rank + i]), 0) for i in range(rank)]
    if shape[2] <= 0:  # torch has no convolution without an output
        u = pad_axis(u, 2, 0, weight.shape[2] * g.dilation[0], "zeros")
    y = product(u, weight, a.bias, g, both_sides)
    for i in range(rank):
        if y.shape[2 + i] != shape[2 + i]:
            y = y.narrow(2 + i, padding[i] - both_sides[i], shape[2 + i] if shape[2 + i] > 0 else 0)
    if a.residual is not None:
        y = y + a.residual
    if a.epilogue is None:
        return y, states
    activated = run_pass(pass_arguments(y, None, [0] * (2 * rank), g, a.epilogue))
    return activated, y if a.forks else states


def advance(
    a: DenseArguments, pool: Pool, run_pass: Pass = run_pass, product: Product = torch_product
) -> Tensor:
    """An update, as a call on the states that it takes from the pool."""
    if torch.is_grad_enabled():  # backward needs these, which a caller may refill for its next step
        a = a._replace(x=saved_as_it_is(a.x.clone()))
        pool = Pool(
            pool.conv_state, *[t if t is None else saved_as_it_is(t.clone()) for t in pool[1:]]
        )
    conv_state, indices, has_initial = pool
    update = UpdateArguments(
        a.x, conv_state, a.weight, conv_state_indices=indices, has_initial_state=has_initial
    )
    slots = find_states(update, (a.x.shape[0], a.x.shape[1], a.kept))
    x = slots.overwrite_unserved(a.x, None)  # what padding holds must reach no gradient
    tokens = x.shape[2]

    def inputs(part: Tensor) -> Tensor:
        return run_pass(pass_arguments(part, None, [0, 0], a.geometry, a.prologue))

    def past(states: Tensor, first: Callable[[], Tensor]) -> Tensor:
        columns = slots.read(states).to(x.dtype)
        if a.geometry.time_border == "zeros" or has_initial is None or tokens == 0:
            return columns
        return torch.where(has_initial.bool()[:, None, None], columns, first())

    def store(states: Tensor, newest: Tensor) -> None:
        line = torch.cat([past(states, lambda: newest[:, :, :1]), newest], 2)
        slots.write(states, line[:, :, -a.kept :], tokens)

    initial_states = saved_as_it_is(past(for_reading(conv_state), lambda: inputs(x[:, :, :1])))
    y, _ = compose(a._replace(x=x, initial_states=initial_states, kept=0), run_pass, product)
    if a.kept:
        overwrite(conv_state, inputs(x[:, :, -a.kept :]), store, a.kept)
    return slots.overwrite_unserved(y, None)


def result_of(y: Tensor, states: Tensor | None, x: Tensor, return_final_states: bool) -> Result:
    if not return_final_states:
        return y
    return y, y.new_empty(*x.shape[:2], 0, *x.shape[3:]) if states is None else states


def _call(a: DenseArguments, return_final_states: bool) -> Result:
    return result_of(*compose(check_call(a, return_final_states)), a.x, return_final_states)


def dense_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: int = 1,
    dilation: int = 1,
    groups: int = 1,
    start: str = "zeros",
    prologue: Prologue | None = None,
    residual: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
) -> Result:
    """`causal_conv.dense_conv1d_fn` in plain PyTorch."""
    g = causal_geometry(1, x, weight, bias, stride, dilation, groups, start)
    a = DenseArguments(x, weight, bias, g, prologue, residual, initial_states)
    return _call(a, return_final_states)


def causal_conv3d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Sizes = 1,
    padding: Sizes = 0,
    padding_mode: str = "zeros",
    dilation: Sizes = 1,
    groups: int = 1,
    start: str = "zeros",
    prologue: Prologue | None = None,
    residual: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
) -> Result:
    """`causal_conv.causal_conv3d_fn` in plain PyTorch."""
    g = causal_geometry(3, x, weight, bias, stride, dilation, groups, start, padding, padding_mode)
    a = DenseArguments(x, weight, bias, g, prologue, residual, initial_states)
    return _call(a, return_final_states)


def transposed_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: int,
    groups: int = 1,
    prologue: Prologue | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
) -> Result:
    """`causal_conv.transposed_conv1d_fn` in plain PyTorch."""
    g = transposed_geometry(x, weight, bias, stride, groups)
    a = DenseArguments(x, weight, bias, g, prologue, None, initial_states)
    return _call(a, return_final_states)


def dense_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    conv_state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    stride: int = 1,
    dilation: int = 1,
    groups: int = 1,
    start: str = "zeros",
    prologue: Prologue | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`causal_conv.dense_conv1d_update` in plain PyTorch."""
    g = causal_geometry(1, x, weight, bias, stride, dilation, groups, start)
    pool = Pool(conv_state, conv_state_indices, has_initial_state)
    a = DenseArguments(x, weight, bias, g, prologue, residual)
    return advance(check_call(a, True, pool), pool)


def transposed_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    conv_state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    stride: int,
    groups: int = 1,
    prologue: Prologue | None = None,
) -> Tensor:
    """`causal_conv.transposed_conv1d_update` in plain PyTorch."""
    g = transposed_geometry(x, weight, bias, stride, groups)
    pool = Pool(conv_state, conv_state_indices, has_initial_state)
    return advance(check_call(DenseArguments(x, weight, bias, g, prologue), True, pool), pool)
