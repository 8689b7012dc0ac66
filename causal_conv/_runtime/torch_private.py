"""Every private torch API that the package uses."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.autograd import forward_ad

any_requires_grad = torch._C._any_requires_grad  # type: ignore[attr-defined]
below_autograd = torch._C._AutoDispatchBelowAutograd
in_functorch_transform = torch._C._are_functorch_transforms_active
shares_storage = torch._C._is_alias_of  # type: ignore[attr-defined]
# An op that writes a tensor does not advance its version counter by itself.
mark_written = torch._C._increment_version


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Whether a torch.func transform or forward-mode differentiation is under way."""
    return in_functorch_transform() or forward_ad._current_level >= 0


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def constant_when_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.assume_constant_result`, which would import the whole compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def without_wrapper(name: str) -> Callable[..., Any]:
    """Calls one of our ops in eager mode, without Python's search for `__torch_function__`."""
    op = getattr(torch.ops.causal_conv, name).default
    return partial(torch._C._dispatch_call_boxed, op._handle)


def arguments_of(op: Any) -> list[torch.Argument]:
    return list(op._schema.arguments)


def parameters_of(op: Any) -> str:
    """The parenthesised part of the schema of an op overload."""
    return str(op._schema).partition("(")[2].rpartition(") ->")[0]


def results_of(op: Any) -> str:
    """The part of its schema after the arrow."""
    return str(op._schema).rpartition(") -> ")[2]


def written_positions(op: Any) -> list[int]:
    return [i for i, argument in enumerate(op._schema.arguments) if argument.is_write]


def rewrite_when_functionalized(op: Any, rewrite: Callable[..., tuple[Any, Any]]) -> None:
    """Has the compiler trace the (op, arguments) that `rewrite(*arguments)` returns for `op`."""

    def rule(mode: Any, _: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        target, arguments = rewrite(*arguments)
        return mode.__torch_dispatch__(target, types, arguments, keywords)

    torch.library.register_torch_dispatch(op, FunctionalTensorMode, rule)


def traced_base(tensor: Tensor) -> Tensor | None:
    """In such a rewrite: what `tensor` is a view of, where the traced code made that view."""
    from torch._higher_order_ops.auto_functionalize import get_base

    return get_base(tensor)  # type: ignore[no-any-return]
