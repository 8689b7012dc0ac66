"""The arguments of the dense causal functions, and their checks."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .._general.arguments import Sizes, check_conv, per_axis
from .._runtime.checks import FLOATS, INTEGERS, expect, expect_numbers, refuse
from .._runtime.extension import not_a_tensor
from .._runtime.torch_private import is_jit_tracing

# Each name's place is its code in csrc/core/prologue_params.h.
NORMS = (None, "rms", "l2")
ACTIVATIONS = (None, "silu", "elu", "snake")
BORDERS = ("zeros", "replicate", "reflect")

STARTS = BORDERS[:2]  # a reflection would look ahead
_NUMBERS = (float, int)


class Prologue(NamedTuple):
    """What a dense causal convolution applies to each token first, in fp32:

        activation(norm(x) * gain * scale + shift)

    Attributes:
        norm: over the channels. "rms" is `x / sqrt(mean(x^2) + eps)`, and "l2" is
            `x / max(sqrt(sum(x^2)), eps)`.
        scale: (channels,), or (batch, channels). Like the other tensors, of any floating dtype.
        shift: the same.
        activation: "silu", "elu", or "snake": `x + sin(alpha * x)^2 / (beta + 1e-9)`.
        alpha: Snake's frequencies, (channels,).
        beta: Snake's divisors, (channels,). By default they are `alpha`.
        log_scale: `alpha` and `beta` hold the logarithms of those.
    """

    norm: Literal["rms", "l2"] | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    eps: float = 1e-12
    gain: float = 1.0
    activation: Literal["silu", "elu", "snake"] | None = None
    alpha: Tensor | None = None
    beta: Tensor | None = None
    log_scale: bool = False


class Geometry(NamedTuple):
    """How a filter meets its input. Each sequence has a value an axis, and time comes first."""

    stride: Sequence[int]
    dilation: Sequence[int]
    # Before each axis, then after each. A transposed convolution crops this much from its result,
    # and a negative amount after an axis is torch's `output_padding`.
    padding: Sequence[int]
    groups: int = 1
    time_border: str = "zeros"
    space_border: str = "zeros"
    transposed: bool = False


class DenseArguments(NamedTuple):
    """Any layer of a VAE or a codec, causal or not:

    y = epilogue(conv(pad(initial_states followed by prologue(x))) + bias + residual)
    """

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    geometry: Geometry
    prologue: Prologue | None = None
    residual: Tensor | None = None
    # They take the place of the last of the padding before time, and may be shorter than that.
    initial_states: Tensor | None = None
    kept: int = 0  # the columns of the final states
    epilogue: Prologue | None = None  # an activation alone, on behalf of the next layer
    forks: bool = False  # the second result is then not the states, but y before the epilogue


class PassArguments(NamedTuple):
    """Those of the op `prologue`: states and tokens, with `borders` before and after each axis."""

    x: Tensor
    initial_states: Tensor | None
    borders: Sequence[int]
    time_border: int
    space_border: int
    norm: int
    scale: Tensor | None
    shift: Tensor | None
    eps: float
    gain: float
    activation: int
    alpha: Tensor | None
    beta: Tensor | None
    log_scale: bool


class Pool(NamedTuple):
    """The states that an update advances."""

    conv_state: Tensor
    conv_state_indices: Tensor | None = None
    has_initial_state: Tensor | None = None


NO_PROLOGUE = Prologue()


def pass_arguments(
    x: Tensor, states: Tensor | None, borders: Sequence[int], g: Geometry, p: Prologue | None
) -> PassArguments:
    norm, scale, shift, eps, gain, activation, alpha, beta, log_scale = p or NO_PROLOGUE
    time, space = BORDERS.index(g.time_border), BORDERS.index(g.space_border)
    code, kind = NORMS.index(norm), ACTIVATIONS.index(activation)
    return PassArguments(
        x, states, borders, time, space, code, scale, shift, eps, gain, kind, alpha, beta, log_scale
    )


def output_shape(a: DenseArguments) -> tuple[int, ...]:
    g, rank, sizes = a.geometry, a.x.dim() - 2, []
    for i in range(rank):
        size, padding = a.x.shape[2 + i], g.padding[i] + g.padding[rank + i]
        span = (a.weight.shape[2 + i] - 1) * g.dilation[i] + 1
        if g.transposed:
            sizes.append((size - 1) * g.stride[i] + span - padding)
        else:
            sizes.append((size + padding - span) // g.stride[i] + 1)
    filters = a.weight.shape[1] * g.groups if g.transposed else a.weight.shape[0]
    return a.x.shape[0], filters, *sizes


def _not_one_of(name: str, value: object, choices: Sequence[str | None]) -> RuntimeError:
    return refuse(name, "be " + " or ".join(map(repr, choices)), repr(value))


def _check_numbers(p: Prologue) -> None:
    """The op takes plain numbers, so a tensor would lose its gradient, and wait for the GPU."""
    for name, value in (("eps", p.eps), ("gain", p.gain)):
        # A tracer makes a symbol or a tensor of a number that was computed from a size.
        if not (isinstance(value, (torch.SymFloat, torch.SymInt)) or is_jit_tracing()):
            expect_numbers(**{f"the prologue's {name}": value})


def _check_prologue(p: Prologue, x: Tensor) -> None:
    if not isinstance(p, Prologue):
        raise TypeError(f"causal_conv: prologue must be a Prologue, got {type(p).__name__}")
    if p.norm not in NORMS:
        raise _not_one_of("the prologue's norm", p.norm, NORMS)
    if p.activation not in ACTIVATIONS:
        raise _not_one_of("the prologue's activation", p.activation, ACTIVATIONS)
    if type(p.eps) not in _NUMBERS or type(p.gain) not in _NUMBERS:
        _check_numbers(p)
    if not p.eps >= 0:
        raise refuse("the prologue's eps", "not be negative", p.eps)
    if (p.activation == "snake") != (p.alpha is not None):
        expected = 'be given with the activation "snake", and only with it'
        raise refuse("the prologue's alpha", expected, f"the activation {p.activation!r}")
    if p.alpha is None and p.beta is not None:
        raise refuse("the prologue's beta", "come with alpha", "beta alone")
    for name, tensor in (("scale", p.scale), ("shift", p.shift)):
        is_per_sample = isinstance(tensor, Tensor) and tensor.dim() == 2
        expect(f"the prologue's {name}", tensor, x, tuple(x.shape[1 - is_per_sample : 2]))
    expect("the prologue's alpha", p.alpha, x, (x.shape[1],))
    expect("the prologue's beta", p.beta, x, (x.shape[1],))


def _check_operands(rank: int, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    axes = "time" if rank == 1 else "time, height, width"
    if not isinstance(x, Tensor):
        raise not_a_tensor("x", x)
    if not isinstance(weight, Tensor):
        raise not_a_tensor("weight", weight)
    if bias is not None and not isinstance(bias, Tensor):
        raise not_a_tensor("bias", bias)
    if x.dim() != rank + 2:
        raise refuse("x", f"have shape (batch, channels, {axes})", tuple(x.shape))
    if weight.dim() != rank + 2 or weight.numel() == 0:
        expected = f"have two axes of channels, and taps along {axes}"
        raise refuse("weight", expected, tuple(weight.shape))
    if x.dtype not in FLOATS:
        raise refuse("x", "be float16, bfloat16, float32 or float64", x.dtype)


def causal_geometry(
    rank: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    dilation: Sizes,
    groups: int,
    start: str,
    padding: Sizes = 0,
    padding_mode: str = "zeros",
) -> Geometry:
    """Checks a plain causal call. Where the stride outruns the filter, its history is negative."""
    _check_operands(rank, x, weight, bias)
    if start not in STARTS:
        raise _not_one_of("start", start, STARTS)
    if padding_mode not in BORDERS:
        raise _not_one_of("padding_mode", padding_mode, BORDERS)
    space = per_axis("padding", padding, rank - 1, 0)
    steps, gaps = per_axis("stride", stride, rank, 1), per_axis("dilation", dilation, rank, 1)
    span = (weight.shape[2] - 1) * gaps[0] + 1
    (groups,) = per_axis("groups", groups, 1, 1)
    if x.shape[1] != weight.shape[1] * groups:
        expected = f"have {weight.shape[1] * groups} channels on axis 1, for this weight and groups"
        raise refuse("x", expected, tuple(x.shape))
    # Any number of tokens is right, so general convolution is shown one that fills the filter.
    one_window = x.new_empty(()).expand(*x.shape[:2], span, *x.shape[3:])
    check_conv(rank, one_window, weight, bias, steps, (0, *space), gaps, groups)
    if padding_mode == "reflect" and any(p >= n for p, n in zip(space, x.shape[3:], strict=True)):
        raise refuse("padding", f"be under the size {tuple(x.shape[3:])} to reflect", tuple(space))
    return Geometry(steps, gaps, [span - steps[0], *space, 0, *space], groups, start, padding_mode)


def transposed_geometry(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, groups: int
) -> Geometry:
    _check_operands(1, x, weight, bias)
    steps, (groups,) = per_axis("stride", stride, 1, 1), per_axis("groups", groups, 1, 1)
    channels, filters, taps = weight.shape
    if x.shape[1] != channels:
        raise refuse("x", f"have the weight's {channels} channels on axis 1", tuple(x.shape))
    if channels % groups != 0:
        raise refuse("groups", f"divide the {channels} channels", groups)
    expect("weight", weight, x, tuple(weight.shape), (x.dtype,))
    expect("bias", bias, x, (filters * groups,), (x.dtype,))
    return Geometry(steps, [1], [0, taps - steps[0]], groups, transposed=True)


def history_of(g: Geometry, weight: Tensor) -> int:
    """The columns of a causal layer's state."""
    return (weight.shape[2] - 1) // g.stride[0] if g.transposed else max(g.padding[0], 0)


def check_call(a: DenseArguments, carries_on: bool, pool: Pool | None = None) -> DenseArguments:
    """Checks the rest of a causal call, and drops the first tokens if no tap meets them."""
    x, g = a.x, a.geometry
    batch, channels, tokens = x.shape[:3]
    state = channels, history_of(g, a.weight), *x.shape[3:]
    if a.prologue is not None:
        _check_prologue(a.prologue, x)
    if carries_on and not g.transposed and tokens % g.stride[0] != 0:
        expected = f"have a multiple of the stride, {g.stride[0]}, along time to leave a state"
        raise refuse("x", expected, f"{tokens} tokens")
    if a.residual is not None:
        is_mixed = x.device.type != "meta" and torch.is_autocast_enabled(x.device.type)
        expect("residual", a.residual, x, output_shape(a), FLOATS if is_mixed else (x.dtype,))
    expect("initial_states", a.initial_states, x, (batch, *state))
    if pool is not None:
        states, indices, has_initial = pool
        if not isinstance(states, Tensor):
            raise not_a_tensor("conv_state", states)
        slots = states.shape[0] if states.dim() else 0
        slots = slots if indices is not None or slots >= batch else batch
        expect("conv_state", states, x, (slots, *state))
        expect("conv_state_indices", indices, x, (batch,), INTEGERS)
        expect("has_initial_state", has_initial, x, (batch,), (torch.bool, *INTEGERS))
    if g.padding[0] < 0:
        skipped = g._replace(padding=[0, *g.padding[1:]])
        a = a._replace(x=x[:, :, -g.padding[0] :], geometry=skipped)
    return a._replace(kept=state[1]) if carries_on else a
