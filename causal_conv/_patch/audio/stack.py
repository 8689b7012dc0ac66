"""Runs a tree of modules as one op for each convolution.

Each kind of module has a *walk*, which tells a `Stack` what the module does. A convolution waits
until the next step is known, so that it can take in the residual and the activation that follow it.
Short calls are bound by the host, so this code avoids `Module.__getattr__`.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.weight_norm import WeightNorm

from ..._dense import routes
from ..._dense.arguments import DenseArguments, Geometry, Prologue
from ..._runtime.checks import refuse
from ...nn._conv import Conv1d, ConvTranspose1d
from ..bytecode import is_from
from ..retype import plain_class

Walk = Callable[[Any, "Stack"], None]

# The adapters of transformers' layers. Each has a `walk`.
KINDS: list[Any] = []
ELU, SILU = Prologue(activation="elu"), Prologue(activation="silu")


class Stack:
    """One whole call, with no states."""

    has_states = False

    def __init__(self, dense: bool) -> None:
        self.dense = dense
        self.x: Tensor
        # The next three are still to be applied to `x`, in this order. `waiting` is a convolution,
        # with its geometry, its prologue and its padder.
        self.waiting: tuple[Any, Geometry, Prologue | None, Any] | None = None
        self.residual: Tensor | None = None
        self.activation: Prologue | None = None
        self.unactivated: Tensor | None = None  # after `fork`: the result before its activation

    def run(self, module: nn.Module, x: Tensor) -> Tensor:
        """The result of `module`. A walk may call this straight after `result`, for a branch."""
        self.x = x
        self.add(module)
        return self.result()

    def add(self, module: nn.Module) -> None:
        walk = _WALKS.get(type(module).forward) or walk_of(module)
        walk(module, self) if walk else self.call(module)

    def call(self, module: nn.Module) -> None:
        self.x = module(self.result())

    def activate(self, activation: Prologue) -> None:
        if self.activation is not None:
            self.result()
        self.activation = activation

    def fork(self, activation: Prologue) -> Tensor:
        """`result`, for a shortcut, and then `activate`. One op may write both, and save a pass."""
        is_plain = self.activation is None and not (self.has_states or torch.is_grad_enabled())
        if self.waiting is not None and is_plain:
            self._finish(activation, forks=True)
            return self.unactivated  # type: ignore[return-value]
        x = self.result()
        self.activation = activation
        return x

    def convolve(self, conv: Any, g: Geometry, padder: Any = None) -> None:
        """A `padder` is a module around `conv` that also pads the end, to fill the last window."""
        prologue, self.activation = self.activation, None
        if self.waiting is not None:
            # An activation is free in a pass that runs anyway. Otherwise an epilogue saves one.
            has_pass = (g.time_border != "zeros" and g.padding[0] > 0) or (
                self.has_states and (g.transposed or g.padding[0] > 0)
            )
            if has_pass or self.waiting[1].transposed:
                self._finish(None)
            else:
                self._finish(prologue)
                prologue = None
        self.waiting = conv, g, prologue, padder

    def add_residual(self, residual: Tensor) -> None:
        if self.waiting is not None and self.residual is None and self.activation is None:
            self.residual = residual
        else:
            self.x = self.result() + residual

    def result(self) -> Tensor:
        activation, self.activation = self.activation, None
        if self.waiting is not None:
            self._finish(activation)
        elif activation is not None:
            self.x = routes.activate(self.x, activation)
        return self.x

    def launch(self, a: DenseArguments, padder: Any) -> Tensor:
        if padder is not None and (a.geometry.stride[0] > 1 or a.geometry.time_border != "zeros"):
            a = _fill_last_window(a)
        y, self.unactivated = routes.convolve(a, dense=self.dense)
        if not (y.shape[2] or a.geometry.transposed):
            got = f"{a.x.shape[2]} tokens before a filter of {a.weight.shape[2]} taps"
            raise refuse("the input", "be long enough to give each layer an output", got)
        return y

    def _finish(self, epilogue: Prologue | None, forks: bool = False) -> None:
        conv, g, prologue, padder = self.waiting  # type: ignore[misc]
        apply_weight_norm(conv)
        weight, bias = tensor_of(conv, "weight"), tensor_of(conv, "bias")
        a = DenseArguments(
            self.x, weight, bias, g, prologue, self.residual, None, 0, epilogue, forks
        )
        self.waiting = self.residual = None
        self.x = self.launch(a, padder)


def apply_weight_norm(conv: Any) -> None:
    """Torch's older kind is a hook that sets `weight`. The newer one runs when that is read."""
    for hook in conv._forward_pre_hooks.values():
        if type(hook) is WeightNorm:
            hook(conv, ())


def tensor_of(module: Any, name: str) -> Any:
    parameters = module._parameters
    return parameters[name] if name in parameters else getattr(module, name)


def span_of(conv: Any) -> int:
    return (conv.kernel_size[0] - 1) * conv.dilation[0] + 1  # type: ignore[no-any-return]


def geometry(conv: Any, before: int, after: int, border: str = "zeros") -> Geometry:
    padding = before, after
    return Geometry(
        conv.stride, conv.dilation, padding, conv.groups, border, "zeros", conv.transposed
    )


def _fill_last_window(a: DenseArguments) -> DenseArguments:
    x, g = a.x, a.geometry
    (before, after), tokens = g.padding, x.shape[2]
    # This much padding is enough for any length, so one compiled graph serves all. What a length
    # does not need is too little to make another output.
    most = after + g.stride[0] - 1
    can_reflect = g.time_border == "reflect" and tokens > max(before, most)
    if can_reflect or g.time_border in ("zeros", "replicate"):
        return a if most == after else a._replace(geometry=g._replace(padding=(before, most)))
    # An input that is too short to reflect is lengthened by zeros, which every activation keeps.
    after += -tokens % g.stride[0]
    missing = max(before + 1 - tokens, after + 1 - tokens, 0) if g.time_border == "reflect" else 0
    x = F.pad(F.pad(x, (0, missing)), (before, after), g.time_border)
    unpadded = g._replace(padding=(0, 0), time_border="zeros")
    return a._replace(x=x[:, :, : before + tokens + after], geometry=unpadded)


# ---- The walks of torch's modules ----


def walk_children(module: Any, stack: Stack) -> None:
    for child in module._modules.values():
        stack.add(child)


def _walk_conv(conv: Any, stack: Stack) -> None:
    if conv.padding_mode == "zeros" and not isinstance(conv.padding, str):
        padding = conv.padding[0]
    elif conv.padding in ("valid", (0,)):
        padding = 0
    else:
        return stack.call(conv)
    return stack.convolve(conv, geometry(conv, padding, padding - conv.output_padding[0]))


def _walk_elu(elu: Any, stack: Stack) -> None:
    stack.activate(ELU) if elu.alpha == 1 and not elu.inplace else stack.call(elu)


def _walk_silu(silu: Any, stack: Stack) -> None:
    stack.call(silu) if silu.inplace else stack.activate(SILU)


# A module is known by its `forward`, which a parametrisation leaves as it is.
_WALKS: dict[Any, Walk] = {
    **{k.forward: _walk_conv for k in (nn.Conv1d, nn.ConvTranspose1d, Conv1d, ConvTranspose1d)},
    nn.ELU.forward: _walk_elu,
    nn.SiLU.forward: _walk_silu,
    nn.Identity.forward: lambda *_: None,
    nn.Sequential.forward: walk_children,
}


def register(kind: type[nn.Module], walk: Walk) -> None:
    _WALKS[kind.forward] = walk


def walk_of(module: nn.Module) -> Walk | None:
    """None for a module that has to be called."""
    forward = type(module).forward
    if forward in _WALKS:
        return _WALKS[forward]
    if type(module) is nn.ModuleList:
        return walk_children
    if forward.__module__.startswith("transformers."):
        for kind in KINDS:
            if kind.matches(module) and is_from(plain_class(module).forward, "transformers"):
                return _WALKS.setdefault(forward, kind.walk)
    return None
