"""The checks of arguments that all families share."""

from numbers import Integral, Real

import torch
from torch import Tensor

from .extension import _C, not_a_tensor

# The name of each activation, by its code in csrc/core/activation.h.
ACTIVATIONS: tuple[str | None, ...] = (None, *_C.activations[1:])
_CODES = {name: code for code, name in enumerate(ACTIVATIONS)} | {
    "swish": ACTIVATIONS.index("silu")
}
MAX_WIDTH = 4096
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.int32, torch.int64)


def activation_code(activation: str | None) -> int:
    try:
        return _CODES[activation]
    except (KeyError, TypeError):
        message = f"causal_conv: activation must be one of {list(_CODES)}, got {activation!r}"
        raise NotImplementedError(message) from None


def refuse(name: str, expected: str, got: object) -> RuntimeError:
    return RuntimeError(f"causal_conv: {name} must {expected}, got {got}")


def expect_integers(**values: object) -> None:
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, (Integral, torch.SymInt)):
            raise TypeError(f"causal_conv: {name} must be an integer, got {value!r}")


def expect_numbers(**values: object) -> None:
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, Real):
            raise TypeError(f"causal_conv: {name} must be a number, got {value!r}")


def expect_flags(**values: object) -> None:
    """Anything would count as true, and so an argument in the wrong place would be lost."""
    for name, value in values.items():
        if isinstance(value, Tensor) or value not in (True, False, None):
            raise TypeError(f"causal_conv: {name} must be True or False, got {value!r}")


def expect(
    name: str,
    tensor: Tensor | None,
    x: Tensor,
    shape: tuple[int, ...],
    dtypes: tuple[torch.dtype, ...] = FLOATS,
    *,
    or_longer: bool = False,
) -> None:
    """Checks an optional tensor. With `or_longer`, its last dimension may be larger."""
    if tensor is None:
        return
    if not isinstance(tensor, Tensor):
        raise not_a_tensor(name, tensor)
    if tensor.device != x.device:
        raise refuse(name, f"be on the device of the input, {x.device}", tensor.device)
    if tensor.dtype not in dtypes:
        raise refuse(name, "be " + " or ".join(str(dtype) for dtype in dtypes), tensor.dtype)
    got = tuple(tensor.shape)
    if or_longer and len(got) == len(shape) and got[-1] >= shape[-1]:
        got = (*got[:-1], shape[-1])
    if got != shape:
        longer = ", or a longer last dimension" if or_longer else ""
        raise refuse(name, f"have shape {shape}{longer}", tuple(tensor.shape))
