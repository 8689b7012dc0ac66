"""What the causal and the split functions ask of their arguments, to pick a route."""

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._runtime.autograd import Record
from .._runtime.extension import has_kernels
from .._runtime.tools import PLAIN_TYPES, is_symbolic, needs_torch_ops
from .._runtime.torch_private import is_jit_tracing, is_transformed, shares_storage
from . import ops


def is_ordinary(x: Tensor, conv_state: Tensor, weight: Tensor, out: Tensor | None) -> bool:
    """Whether nothing stands between an update and a kernel."""
    if type(x) is not Tensor or is_dynamo_compiling() or is_jit_tracing() or is_transformed():
        return False
    if not has_kernels(x) or (type(weight) not in PLAIN_TYPES and is_foreign(x, weight)):
        return False
    # What is no tensor at all is left for the op to refuse by name.
    has_history = getattr(conv_state, "requires_grad", False)
    return not has_history and (out is None or not getattr(out, "requires_grad", False))


def is_foreign(x: Tensor, weight: Tensor) -> bool:
    return is_symbolic(x, weight) or needs_torch_ops(weight)


def is_sharded(x: Tensor) -> bool:
    # DTensor is slow to import, so it is known by its looks.
    return type(x) is not Tensor and hasattr(x, "device_mesh")


def apart_from(final_states_out: Tensor, a: Record) -> Record:
    """`a`, such that backward finds it unchanged after `final_states_out` is written."""
    ops.expect_apart(final_states_out, "final_states_out", None, "")
    for name, value in zip(a._fields, a, strict=True):
        if isinstance(value, Tensor) and shares_storage(value, final_states_out):
            is_bcx = name == "x" and getattr(a, "gated", False)
            other = f"{'bcx' if is_bcx else name} where a gradient is needed"
            ops.expect_apart(final_states_out, "final_states_out", value, other)
            # Disjoint slices share a version counter, so autograd would think this one changed.
            a = a._replace(**{name: value.clone()})  # type: ignore[arg-type]
    return a
