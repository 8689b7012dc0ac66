"""Every private torch API that the package uses.

A release of torch may rename any of them. So each has a slower substitute made of public ones.
"""

import importlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import has_torch_function


def _find(module: str, name: str, otherwise: Any = None) -> Any:
    try:
        return getattr(importlib.import_module(module), name, otherwise)
    except ImportError:
        return otherwise


def _any_requires_grad(*values: Any) -> bool:
    return any(isinstance(value, Tensor) and value.requires_grad for value in values)


def _shares_storage(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage() is b.untyped_storage()


def _write_nothing(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if not tensor.is_inference():
            tensor.detach()[:0].zero_()


class _RefusedByFunctorch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any) -> None:
        """A transform takes only a Function that has a `setup_context`."""


def _probe_functorch() -> bool:
    if torch.compiler.is_dynamo_compiling():
        return False
    try:
        _RefusedByFunctorch.apply()
    except (RuntimeError, AttributeError):
        return True
    return False


def _probe_forward_mode() -> bool:
    if torch.compiler.is_compiling():
        return False
    try:
        forward_ad.make_dual(torch.empty(0), torch.empty(0))
    except (RuntimeError, NameError):
        return False
    return True


def _public_precision(_: str, op: str) -> str:
    switch: Any = torch.backends.cudnn.conv if op == "conv" else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    return switch.fp32_precision  # type: ignore[no-any-return]


_in_c = partial(_find, "torch._C")
any_requires_grad: Callable[..., bool] = _in_c("_any_requires_grad", _any_requires_grad)
shares_storage: Callable[[Tensor, Tensor], bool] = _in_c("_is_alias_of", _shares_storage)
# An op that writes a tensor does not advance its version counter by itself.
mark_written: Callable[[Iterable[Tensor]], None] = _in_c("_increment_version", _write_nothing)
in_functorch_transform: Callable[[], bool] = _in_c(
    "_are_functorch_transforms_active", _probe_functorch
)
is_jit_tracing: Callable[[], bool] = _in_c("_is_tracing", torch.jit.is_tracing)  # type: ignore[attr-defined]
fp32_precision: Callable[[str, str], str] = _in_c("_get_fp32_precision_getter", _public_precision)
is_cudnn_enabled: Callable[[], bool] = _in_c(
    "_get_cudnn_enabled", lambda: torch.backends.cudnn.enabled
)
# These two only open shortcuts, so "perhaps" is a safe answer.
may_autocast: Callable[[], bool] = _in_c("_is_any_autocast_enabled", lambda: True)
may_have_dispatch_mode: Callable[[], int] = _in_c("_len_torch_dispatch_stack", lambda: 1)

_below_autograd = _in_c("_AutoDispatchBelowAutograd")
_call_boxed = _in_c("_dispatch_call_boxed")
_count_function_modes = _in_c("_len_torch_function_stack")
_function_mode_at = _in_c("_get_function_stack_at")
_FunctionalTensorMode = _find("torch._subclasses.functional_tensor", "FunctionalTensorMode")
_SHOWS_LEVEL = hasattr(forward_ad, "_current_level")
CAN_REWRITE = _FunctionalTensorMode is not None


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0 if _SHOWS_LEVEL else _probe_forward_mode()


def is_transformed() -> bool:
    """Whether a torch.func transform or forward-mode differentiation is under way."""
    if in_functorch_transform():
        return True
    return forward_ad._current_level >= 0 if _SHOWS_LEVEL else _probe_forward_mode()


def function_modes() -> list[object]:
    """The active `TorchFunctionMode`s. Where torch does not show them, an unknown one for all."""
    if _count_function_modes is None or _function_mode_at is None:
        return [object()] if has_torch_function((0,)) else []
    return [_function_mode_at(i) for i in range(_count_function_modes())]


def base_of(tensor: Tensor) -> Tensor:
    base: Tensor | None = getattr(tensor, "_base", None)
    return tensor if base is None else base


def constant_when_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.assume_constant_result`, which would import the whole compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def without_wrapper(name: str) -> Callable[..., Any]:
    """Calls one of our ops in eager mode, without Python's search for `__torch_function__`."""
    op = getattr(torch.ops.causal_conv, name).default
    handle = getattr(op, "_handle", None)
    return op if _call_boxed is None or handle is None else partial(_call_boxed, handle)  # type: ignore[no-any-return]


def below_autograd(name: str) -> Callable[..., Any]:
    """Calls one of our ops without a trip through its own autograd kernel."""
    op, bare = getattr(torch.ops.causal_conv, name).default, without_wrapper(name)

    def run(*values: Any) -> Any:
        with _below_autograd():
            return op(*values) if has_torch_function(values) else bare(*values)

    def run_and_copy(*values: Any) -> Any:
        with torch.inference_mode():
            results = op(*values)
        # Autograd cannot save what was made in inference mode.
        if isinstance(results, tuple):
            return tuple([result.clone() for result in results])
        return None if results is None else results.clone()

    return run_and_copy if _below_autograd is None else run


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

    if CAN_REWRITE:
        torch.library.register_torch_dispatch(op, _FunctionalTensorMode, rule)


def traced_base(tensor: Tensor) -> Tensor | None:
    """In such a rewrite: what `tensor` is a view of, where the traced code made that view."""
    get_base = _find("torch._higher_order_ops.auto_functionalize", "get_base", base_of)
    base: Tensor | None = get_base(tensor)
    return None if base is tensor else base
