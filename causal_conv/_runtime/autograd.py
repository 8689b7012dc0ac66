"""What autograd needs of a call, and gradients by way of the reference."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from .extension import has_kernels
from .tools import is_traced, needs_torch_ops
from .torch_private import (
    CAN_REWRITE,
    base_of,
    in_forward_mode,
    in_functorch_transform,
    is_transformed,
)

Record = TypeVar("Record", bound=NamedTuple)  # the arguments of an op, by name
Incoming = Sequence[Tensor | None]  # the gradients of its results
Gradients = Mapping[str, Tensor | None]  # those of its arguments

_CONSTANTS = "causal_conv.constants"


def needs_reference(x: Tensor, *parameters: Tensor | None) -> bool:
    return is_transformed() or not has_kernels(x) or needs_torch_ops(x, *parameters)


def update_needs_reference(x: Tensor, *parameters: Tensor | None) -> bool:
    """Forward mode does not count, as an update refuses tangents."""
    if in_functorch_transform() or not has_kernels(x) or needs_torch_ops(x, *parameters):
        return True
    return not CAN_REWRITE and is_compiling()  # the compiler could misplace a view of a pool


def needs_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            # What is no tensor at all is left for the op to refuse by name.
            if getattr(tensor, "requires_grad", False):
                return True
    return False


def has_tangent(*tensors: Tensor | None) -> bool:
    return in_forward_mode() and any(
        tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None
        for tensor in tensors
    )


def expect_no_tangent(*arguments_of_an_update: Tensor | None) -> None:
    if has_tangent(*arguments_of_an_update):
        raise NotImplementedError(
            "causal_conv: an update has no derivative in forward mode, got a tensor with a "
            "tangent. Pass the state to causal_conv1d_fn as initial_states."
        )


def forget_history(*written: Tensor | None) -> None:
    """Makes constants of tensors that were overwritten out of autograd's sight.

    A gradient would otherwise reach the inputs of their former values. A leaf has no such inputs.
    """
    for tensor in written:
        if tensor is None or not tensor.requires_grad or (base := base_of(tensor)).is_leaf:
            continue
        if is_traced(tensor):
            tensor.copy_(tensor.detach())
            continue
        # The node remembers which views are constants, so that it does not grow with every step.
        place = tensor.shape, tensor.stride(), tensor.storage_offset()
        constants = base.grad_fn.metadata.get(_CONSTANTS, ())  # type: ignore[union-attr]
        if place in constants:
            continue
        with torch.inference_mode(False), torch.enable_grad():
            # Autograd refuses to follow a write to some views, such as those of `unbind`.
            if base is not tensor and base.dtype == tensor.dtype:
                tensor = base.as_strided(*place)
            tensor.copy_(tensor.detach())  # onto itself, so no memory moves
        base.grad_fn.metadata[_CONSTANTS] = (*constants, place)  # type: ignore[union-attr, index]


def find_gradients(
    gradient: Callable[[Record, Incoming, Collection[str]], Gradients],
    reference: Callable[[Record], Any],
    a: Record,
    incoming: Incoming,
    wanted: Collection[str],
) -> Gradients:
    """By `gradient`, unless they must be differentiated in turn."""
    if torch.is_grad_enabled() or is_transformed():
        return differentiate(reference, a, incoming, wanted)
    return gradient(a, incoming, wanted)


def differentiate(
    reference: Callable[[Record], Any], a: Record, incoming: Incoming, wanted: Collection[str]
) -> Gradients:
    """The gradients of `reference(a)`, in a form that can be differentiated again."""
    given = {i: gradient for i, gradient in enumerate(incoming) if gradient is not None}
    primals = {name: getattr(a, name) for name in wanted if getattr(a, name) is not None}
    for name in wanted:
        if name not in primals and 0 in given:  # an unsaved addend: any value will do
            dy = given[0]
            shape = dy.shape[1:2] if name == "bias" else dy.shape
            primals[name] = torch.zeros(shape, dtype=dy.dtype, device=dy.device)

    def function(*values: Tensor) -> list[Tensor]:
        results = reference(a._replace(**dict(zip(primals, values, strict=True))))
        return [(results if isinstance(results, tuple) else (results,))[i] for i in given]

    found = _pull_back(function, list(primals.values()), list(given.values()))
    return dict(zip(primals, found, strict=True))


def _pull_back(
    function: Callable[..., list[Tensor]], primals: list[Tensor], gradients: list[Tensor]
) -> Sequence[Tensor | None]:
    if in_functorch_transform():
        return torch.func.vjp(function, *primals)[1](gradients)  # type: ignore[no-any-return]
    # torch.func refuses to run under the hooks of activation checkpointing and offloading.
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep the arguments apart where one is, or was computed from, another.
        aliases = [
            p.view_as(p) if p.requires_grad else p.view_as(p).requires_grad_() for p in primals
        ]
        pairs = [
            (y, dy) for y, dy in zip(function(*aliases), gradients, strict=True) if y.requires_grad
        ]
    if not pairs:
        return [None] * len(primals)
    results, incoming = zip(*pairs, strict=True)
    return torch.autograd.grad(
        results, aliases, incoming, create_graph=create_graph, allow_unused=True
    )
