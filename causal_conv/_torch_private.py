"""Every private torch API that the package uses. CI tests them on the oldest torch supported."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

below_autograd = torch._C._AutoDispatchBelowAutograd
in_functorch_transform = torch._C._are_functorch_transforms_active
# An op that writes a tensor does not advance its version counter by itself.
mark_written = torch._C._increment_version


def is_transformed() -> bool:
    """Whether a torch.func transform or forward-mode differentiation is under way."""
    return in_functorch_transform() or forward_ad._current_level >= 0


def without_wrapper(op: Any) -> Callable[..., Any]:
    """The C++ callable of an op overload, which saves a Python frame in eager mode."""
    return op._op  # type: ignore[no-any-return]
