"""What the tests share: tensors in every layout, and comparisons."""

import os
from contextlib import contextmanager

import numpy as np
import torch

from causal_conv._runtime.extension import _C, trace_kernels

EMULATED = _C.backend == "emulator"
TUNED_DTYPES = [torch.bfloat16, torch.float16, torch.float32]
DTYPES = [*TUNED_DTYPES, torch.float64]

# name: (axes from the outermost in memory, elements skipped before and after each innermost run)
LAYOUTS = {
    "channel_first": ((0, 1, 2), 0, 0),
    "channel_last": ((0, 2, 1), 0, 0),
    "mamba": ((1, 0, 2), 0, 0),
    "megatron": ((2, 0, 1), 8, 8),
    "projection_slice": ((0, 2, 1), 8, 16),
    "even_pitch": ((0, 2, 1), 2, 0),
    "odd_pitch": ((0, 2, 1), 1, 2),
    "time_slice": ((0, 1, 2), 3, 2),
    "batch_innermost": ((1, 2, 0), 1, 0),
}


def lay_out(values, layout, device=None):
    """A copy of a 3-D tensor in one of LAYOUTS. The memory between its elements holds NaN."""
    order, before, after = LAYOUTS[layout]
    *outer, inner = (values.shape[axis] for axis in order)
    memory = torch.full(
        (*outer, before + inner + after),
        torch.nan,
        dtype=values.dtype,
        device=device or values.device,
    )
    view = memory[..., before : before + inner].permute([order.index(axis) for axis in range(3)])
    return view.copy_(values)


def randn(*shape, dtype=torch.float32, device="cpu", layout=None):
    values = torch.randn(shape, dtype=torch.float64).to(dtype)
    return lay_out(values, layout, device) if layout else values.to(device)


def assert_gaps_untouched(view):
    """For a tensor from `lay_out`."""
    memory = (
        torch.empty(0, dtype=view.dtype, device=view.device).set_(view.untyped_storage()).clone()
    )
    memory.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(torch.nan)
    assert memory.isnan().all()


def to_numpy(value):
    if not isinstance(value, torch.Tensor):
        return value
    value = value.detach().cpu()
    return (value.double() if value.is_floating_point() else value.long()).numpy()


def rounding_to(dtype):
    return lambda array: to_numpy(torch.from_numpy(array).to(dtype))


def assert_within_bound(
    got, expected, terms, *, computed_in=torch.float32, name="result", terms_rounded=False
):
    """Each element is within a unit in its last place plus (terms + 8) roundings of its sum.

    With `terms_rounded`, a factor of each term may also have been rounded to the result's dtype.
    """
    assert got.shape == expected.value.shape, name
    info, exact = torch.finfo(got.dtype), expected.value
    finite = np.isfinite(exact)
    actual = to_numpy(got)
    np.testing.assert_array_equal(np.isfinite(actual), finite, err_msg=f"{name}: what is finite")
    unit = info.eps * 2.0 ** np.floor(np.log2(np.maximum(abs(exact[finite]), info.tiny)))
    size = np.nan_to_num(expected.size[finite])
    bound = unit + (terms + 8) * torch.finfo(computed_in).eps * size
    if terms_rounded:
        bound += info.eps / 2 * (size + terms * info.tiny)
    wrong = abs(actual[finite] - exact[finite]) > bound
    assert not wrong.any(), (
        f"{name}: {wrong.sum()} of {wrong.size} elements are off, the first at "
        f"{np.argwhere(finite)[wrong][0]}: {actual[finite][wrong][0]} for {exact[finite][wrong][0]}"
    )


def assert_same_bits(a, b):
    assert (a.dtype, a.shape) == (b.dtype, b.shape)
    integer = {2: torch.int16, 4: torch.int32, 8: torch.int64}[a.element_size()]
    assert torch.equal(a.detach().view(integer), b.detach().view(integer))


def assert_stored(state, exact):
    """A state holds `exact` as a cast gives it.

    From fp64 to 16 bits the kernels round through fp32, like torch 2.13. Torch 2.16 rounds once.
    """
    state, exact = state.detach().cpu(), torch.as_tensor(exact, dtype=torch.float64)
    cast = exact.to(state.dtype)
    by_fp32 = exact.float().to(state.dtype) if state.element_size() == 2 else cast
    assert_same_bits(state, torch.where(state == by_fp32, by_fp32, cast))


def with_gradients(function, tensors, dy=None, **keywords):
    """The result, then the gradient of each tensor that is not None. `dy` is ones by default."""
    leaves = [None if tensor is None else tensor.detach().requires_grad_() for tensor in tensors]
    y = function(*leaves, **keywords)
    given = [leaf for leaf in leaves if leaf is not None]
    return y, *torch.autograd.grad(y, given, torch.ones_like(y) if dy is None else dy)


def any_variant(kernels):
    """For tests that sweep options, of which a few happen to be the engines' usual ones."""
    return [name.removesuffix("[usual]") for name in kernels]


def both_ways(family):
    name, bracket, variant = family.partition("[")
    return tuple(f"{name}_{way}{bracket}{variant}" for way in ("forward", "backward"))


def runs_gpu_kernels(device):
    return EMULATED or device != "cpu"


def has_tensor_cores():
    if EMULATED:
        return os.environ.get("CAUSAL_CONV_EMULATOR_WAVE", "32") == "32"
    return torch.version.hip is None and torch.cuda.get_device_capability() >= (8, 0)


@contextmanager
def kernels_run():
    """Gives a list that, on exit, names our kernels that ran: in backward passes too."""
    with torch.autograd.set_multithreading_enabled(False), trace_kernels() as kernels:
        yield kernels
