"""Keeps a prefill's inputs intact for backward, where its final states are written in place."""

from torch import Tensor

from .._runtime.autograd import Record
from .._runtime.torch_private import shares_storage
from . import ops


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
