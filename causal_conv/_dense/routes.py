"""Takes a dense layer to the fused op, or composes it of the pass and a convolution."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import has_torch_function

from .._general import functions as general
from .._general.functions import EMULATED, autocast, runs_our_kernels
from .._general.layout import to_channels_last
from .._general.ops import allows_tf32
from .._runtime.autograd import needs_gradient, needs_reference
from .._runtime.extension import _C, HAS_GPU_KERNELS
from .._runtime.tools import PLAIN_TYPES, needs_torch_function
from .._runtime.torch_private import (
    any_requires_grad,
    constant_when_compiled,
    is_jit_tracing,
    is_transformed,
    may_autocast,
    may_have_dispatch_mode,
)
from ..reference import _dense as reference
from . import eager, ops
from .arguments import (
    NO_PROLOGUE,
    DenseArguments,
    Geometry,
    PassArguments,
    Pool,
    Prologue,
    pass_arguments,
)

_TUNED_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_CONVS = (general.conv1d, general.conv2d, general.conv3d)
_TRANSPOSED_CONVS = (general.conv_transpose1d, general.conv_transpose2d, general.conv_transpose3d)
_NO_BORDERS = Geometry((), (), ())
_PLAIN_TYPES = frozenset(PLAIN_TYPES)
_IS_HOPPER: dict[int, bool] = {}
_ANY_DENSE_WEIGHT = torch.empty(2, 2, 1, dtype=torch.float32, device="meta")


@constant_when_compiled
def _has_hopper_kernels(device: int) -> bool:
    if device not in _IS_HOPPER:
        is_built = _C.backend == "cuda" and "9.0" in _C.architectures
        _IS_HOPPER[device] = is_built and torch.cuda.get_device_capability(device) == (9, 0)
    return _IS_HOPPER[device]


@constant_when_compiled
def _rounds_to_tf32() -> bool:
    return allows_tf32(_ANY_DENSE_WEIGHT)


def has_fast_product(x: Tensor) -> bool:
    """Whether our convolution is known to be as fast as torch's: on Hopper's tensor cores."""
    if not (EMULATED or (x.is_cuda and _has_hopper_kernels(x.get_device()))):
        return False
    return x.dtype.itemsize == 2 or (x.dtype is torch.float32 and _rounds_to_tf32())


def lacks_fast_product(x: Tensor) -> bool:
    """Whether this is a GPU on which, by default, torch makes the product."""
    return x.is_cuda and not has_fast_product(x)


def _run_pass(a: PassArguments) -> Tensor:
    tensors = a.initial_states, a.scale, a.shift, a.alpha, a.beta
    if not runs_our_kernels(a.x) or needs_reference(a.x, *tensors):
        return reference.run_pass(a)
    if a.x.dtype not in _TUNED_DTYPES or a.x.numel() == 0:
        return to_channels_last(reference.run_pass(a))
    return ops.run_pass(a)


def activate(x: Tensor, prologue: Prologue) -> Tensor:
    """A prologue with no convolution after it."""
    return _run_pass(pass_arguments(x, None, [0] * (2 * x.dim() - 4), _NO_BORDERS, prologue))


def _torch_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, g: Geometry, padding: Sequence[int]
) -> Tensor:
    if x.is_cpu and not EMULATED:  # Ours is torch's there too, and avoids the faults in cpu.py.
        return _our_product(x, weight, bias, g, padding)
    if not x.is_cuda:
        return reference.torch_product(x, weight, bias, g, padding)
    if x.dim() > 3:
        return reference.torch_product(to_channels_last(x), weight, bias, g, padding)
    # Torch's conv1d would make the input channel-first, so it runs as an image of one row.
    before, after = g.padding
    g = Geometry([1, *g.stride], [1, *g.dilation], [0, before, 0, after], *g[3:])
    return _torch_product(x.unsqueeze(2), weight.unsqueeze(2), bias, g, [0, *padding]).squeeze(2)


def _our_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, g: Geometry, padding: Sequence[int]
) -> Tensor:
    x = to_channels_last(x) if runs_our_kernels(x) else x
    if g.transposed:
        options = g.stride, padding, reference.overhang(g), g.groups, g.dilation
        return _TRANSPOSED_CONVS[x.dim() - 3](x, weight, bias, *options)
    return _CONVS[x.dim() - 3](x, weight, bias, g.stride, padding, g.dilation, g.groups)


def _tensors_of(a: DenseArguments) -> tuple[Tensor | None, ...]:
    before, after = a.prologue or NO_PROLOGUE, a.epilogue or NO_PROLOGUE
    coefficients = before.scale, before.shift, before.alpha, before.beta, after.alpha, after.beta
    return a.x, a.weight, a.bias, a.residual, a.initial_states, *coefficients


def _is_tracked(tensors: Sequence[Tensor | None]) -> bool:
    if not torch.is_grad_enabled():
        return False
    return needs_gradient(*tensors) if is_compiling() else any_requires_grad(*tensors)


@constant_when_compiled
def _is_exporting() -> bool:
    """Run for real, since in torch 2.11 a traced `is_exporting` is true under `compile` too."""
    return torch.compiler.is_exporting()


def _caller_takes_the_op(x: Tensor, tensors: Sequence[Tensor | None]) -> bool:
    if is_compiling():
        # An exported program may be differentiated later, and the op has no gradient. fp32 stays
        # composed too, since a graph would keep the TF32 setting that it was compiled with.
        is_inference = not (_is_tracked(tensors) or _is_exporting() or is_transformed())
        return is_inference and x.dtype.itemsize == 2 and not needs_torch_function(*tensors)
    return (
        _PLAIN_TYPES.issuperset(map(type, tensors))
        # A default device must not change the route, since a checkpoint is recomputed without it.
        and not (has_torch_function((x,)) and needs_torch_function(x))
        and not may_have_dispatch_mode()
        and not (is_jit_tracing() or is_transformed())
    )


def _fuses(a: DenseArguments, tensors: Sequence[Tensor | None]) -> bool:
    """Whether the whole layer can be one op on a GPU."""
    x, g = a.x, a.geometry
    if not (x.is_cpu if EMULATED else x.is_cuda and HAS_GPU_KERNELS):
        return False
    if not _caller_takes_the_op(x, tensors):
        return False
    if g.transposed:
        taps = a.weight.shape[2:]
        if max(g.dilation) > 1 or any(n < step for n, step in zip(taps, g.stride, strict=True)):
            return False
        if (x.shape[2] - 1) * g.stride[0] + taps[0] <= g.padding[0] + g.padding[len(taps)]:
            return False  # all of the result is cropped
    return (
        x.dtype in _TUNED_DTYPES
        and x.numel() > 0
        and (g.transposed or x.shape[2] >= g.stride[0])
        and (a.residual is None or a.residual.dtype is x.dtype)
    )


def under_autocast(
    x: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    if not is_compiling() and not may_autocast():
        return x, weight, bias
    return tuple([autocast(t) if isinstance(t, Tensor) else t for t in (x, weight, bias)])  # type: ignore[return-value]


def convolve(a: DenseArguments, *, dense: bool = True) -> tuple[Tensor, Tensor | None]:
    """The result of a layer, and its final states if it keeps any columns.

    The caller vouches for the shapes. Unless `dense`, torch makes the product wherever ours is not
    known to be fast.
    """
    x, weight, bias = under_autocast(a.x, a.weight, a.bias)
    states = a.initial_states
    if states is not None and states.dtype is not x.dtype:
        states = states.to(x.dtype)
    if (
        x is not a.x
        or weight is not a.weight
        or bias is not a.bias
        or states is not a.initial_states
    ):
        a = a._replace(x=x, weight=weight, bias=bias, initial_states=states)
    is_ours, tensors = dense or has_fast_product(x), _tensors_of(a)
    if is_ours and _fuses(a, tensors):
        if not _is_tracked(tensors):
            return ops.run_layer(a)
        if a.epilogue is None and not a.geometry.transposed:
            return eager.run_layer(a)
    return reference.compose(a, _run_pass, _our_product if is_ours else _torch_product)


def advance(a: DenseArguments, pool: Pool) -> Tensor:
    """The result of a causal 1-D layer, whose `kept` columns of state lie in a pool."""
    x, weight, bias = under_autocast(a.x, a.weight, a.bias)
    if x is not a.x or weight is not a.weight or bias is not a.bias:
        a = a._replace(x=x, weight=weight, bias=bias)
    tensors = *_tensors_of(a), *pool
    # The op finds a pool by its address, and a compiler may hand it a copy.
    is_in_place = pool.conv_state.dtype is x.dtype and not is_compiling()
    if is_in_place and _fuses(a, tensors) and not _is_tracked(tensors):
        return ops.run_layer(a, pool)[0]
    return reference.advance(a, pool, _run_pass, _our_product)
