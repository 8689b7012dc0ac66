"""Loads the compiled module, and knows which tensors it serves."""

import importlib
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import torch  # before _C, which links against its libraries

if TYPE_CHECKING:
    from .. import _C as _C
else:
    try:
        _C = importlib.import_module(".._C", __package__)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"causal_conv has no compiled module for this Python in {Path(__file__).parents[1]}. "
            "If that is a source checkout, it hides any installed copy: build it there with "
            "`pip install -e .`, or run from another folder."
        ) from error
    except ImportError as error:
        raise ImportError(
            f"causal_conv's compiled module does not load beside torch {torch.__version__}. It "
            "needs torch 2.11 or newer, and ROCm's runtime if it was built for ROCm. Upgrade "
            f"torch, or install causal_conv again on this machine. The loader said: {error}"
        ) from error


def _expect_one_hip_runtime() -> None:
    """A second runtime in the process would not know torch's streams."""
    ours, theirs = _C.compiler.rpartition("hipcc ")[2], torch.version.hip
    if _C.backend == "hip" and theirs and ours.partition(".")[0] != theirs.partition(".")[0]:
        raise ImportError(
            f"causal_conv was built with ROCm {ours}, and this torch with ROCm {theirs}. "
            f"Install causal_conv again, with `{REINSTALL_FLAGS}`."
        )


REINSTALL_FLAGS = "--no-cache-dir --force-reinstall --no-deps"
_expect_one_hip_runtime()
if _instruction_set := os.environ.get("CAUSAL_CONV_CPU"):
    _C.use_cpu_instruction_set(_instruction_set)

HAS_GPU_KERNELS = _C.backend in ("cuda", "hip")
_warned_of_cpu_build = False


def not_a_tensor(name: str, value: object) -> TypeError:
    return TypeError(f"causal_conv: {name} must be a tensor, got {type(value).__name__}")


def has_kernels(x: torch.Tensor) -> bool:
    """Whether our ops take tensors on the device of `x`. Where not, the reference serves them."""
    try:
        is_cuda = x.is_cuda
    except AttributeError:  # Every 1-D function asks this first, and a `try` costs a call nothing.
        raise not_a_tensor("the input", x) from None
    if is_cuda:
        if not HAS_GPU_KERNELS:
            _warn_of_cpu_build()
        return HAS_GPU_KERNELS
    return x.is_cpu or x.is_meta


def _warn_of_cpu_build() -> None:
    global _warned_of_cpu_build
    if _warned_of_cpu_build or torch.compiler.is_compiling():
        return
    _warned_of_cpu_build = True
    warnings.warn(
        "causal_conv was built without GPU kernels, so GPU tensors run its slow PyTorch reference. "
        "To build them with nvcc or hipcc, unset CAUSAL_CONV_BACKEND, and repeat the install on "
        f"this machine with `{REINSTALL_FLAGS}`.",
        RuntimeWarning,
        stacklevel=2,
    )


class Trace(list[str]):
    """The names of the kernels that were chosen."""

    declined: list[tuple[str, str]]  # each family that passed on a call, and what it does not take


@contextmanager
def trace_kernels(*, dry_run: bool = False) -> Iterator[Trace]:
    """Gives a list that, on exit, names the kernels that this thread's calls chose.

    In a dry run the calls check their arguments and allocate their results, but start no kernel.
    """
    kernels = Trace()
    _C.open_trace(dry_run)
    try:
        yield kernels
    finally:
        kernels[:], kernels.declined = _C.close_trace()
