"""Who is watching a call. A tool that knows only torch's own ops gets them, and no op of ours.

The compiler, `torch.export` and dispatch modes take any registered op, so they are not among those.
"""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.fx import Proxy
from torch.nn import Parameter

from .torch_private import function_modes, is_jit_tracing, is_transformed

PLAIN_TYPES = (Tensor, Parameter, type(None))
# The compiler's tensors, and the result of a collective, pass any op on to what they stand for.
_TRANSPARENT_MODULES = ("torch._subclasses.", "torch.distributed._functional_collectives")

# Under `jit.trace` a size is a tensor, and each check of one would warn.
warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module=r"causal_conv\.")  # type: ignore[attr-defined]


def is_exporting_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def _overrides(kind: type, protocol: str) -> bool:
    if kind.__module__.startswith(_TRANSPARENT_MODULES):
        return False
    inherited = getattr(Parameter, protocol)  # a Parameter has both protocols switched off
    return getattr(kind, protocol, inherited) is not inherited


def needs_torch_ops(*tensors: Any) -> bool:
    """Whether a subclass implements the ops itself, or they go into a TorchScript or ONNX graph."""
    for tensor in tensors:
        if type(tensor) not in PLAIN_TYPES and _overrides(type(tensor), "__torch_dispatch__"):
            return True
    if is_dynamo_compiling():
        return False
    return is_jit_tracing() or (is_compiling() and is_exporting_onnx())


def needs_torch_function(*tensors: Any) -> bool:
    """For a function that torch has too: whether anything may be looking for it by its name."""
    for tensor in tensors:
        if type(tensor) not in PLAIN_TYPES and _overrides(type(tensor), "__torch_function__"):
            return True
    # Torch's own modes, such as that of a default device, pass a convolution on.
    for mode in function_modes():
        if not type(mode).__module__.startswith("torch."):
            return True
    return needs_torch_ops(*tensors)


def is_traced(tensor: Tensor) -> bool:
    """Whether it has no values. In torch 2.11, an op that is traced is not "compiling"."""
    return is_compiling() or type(tensor).__module__.startswith("torch._subclasses.")


def is_eager(tensor: Tensor) -> bool:
    """Whether a call is simply being run, on ordinary memory."""
    is_plain = type(tensor) in PLAIN_TYPES
    return is_plain and not (is_compiling() or is_jit_tracing() or is_transformed())


def is_sharded(x: Tensor) -> bool:
    # DTensor is slow to import, so it is known by its looks.
    return type(x) is not Tensor and hasattr(x, "device_mesh")


def is_symbolic(x: Any, weight: Any) -> bool:
    """Whether `torch.fx` is tracing. Its values have no shapes to check or to pick a route by."""
    return isinstance(x, Proxy) or isinstance(weight, Proxy)


def record_call(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Makes this call of `function` one node of the fx graph, as torch's own functions are."""
    leaves: list[Any] = []
    torch.fx.node.map_aggregate((arguments, keywords), leaves.append)
    tracer = next(leaf.tracer for leaf in leaves if isinstance(leaf, Proxy))
    return tracer.create_proxy("call_function", function, arguments, keywords)
