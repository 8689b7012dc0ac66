"""One call of a stream: a stack whose convolutions take their states from pools, in turn."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._dense import routes
from .._dense.arguments import DenseArguments, Pool, Prologue, history_of
from .._patch.audio.stack import Stack, apply_weight_norm, geometry, register, span_of, walk_of
from .._patch.copies import shallow_copy
from ..nn import CausalConv1d, DenseConv1d, TransposedConv1d

_ALIGNMENT = 8  # in elements, so that the kernels can read a pool 16 bytes at a time


class Step(Stack):
    """`states` has a row for each slot, with each layer's (history, channels) one after another.
    `position` is each row's count of earlier hops.

    A transposed convolution that trims its start, as Qwen3-Omni's do, cannot do so in a chunk of a
    fixed length. So what it would trim stays, as a *lead-in* that later layers see as zeros.
    """

    has_states = True

    def __init__(
        self, states: Tensor, slots: Tensor | None, position: Tensor | None, hops: int
    ) -> None:
        # A step is bound by its launches, and only our own product is fused with the pool.
        super().__init__(dense=True)
        self.states, self.slots, self.position, self.hops = states, slots, position, hops
        self.used = 0  # the columns of `states` that the layers so far have taken
        self.lead_in = 0, 1  # in tokens, and the length of the chunk where it was counted
        self.masks: dict[tuple[int, int], Tensor] = {}
        self.served: Tensor | None = None  # the last result whose padding rows are known to be 0

    def pool_for(self, x: Tensor, history: int) -> Tensor:
        start, size = self.used, history * x.shape[1]
        self.used += size + -size % _ALIGNMENT
        return self.columns(start, size).view(self.states.shape[0], history, x.shape[1]).mT

    def columns(self, start: int, count: int) -> Tensor:
        return self.states.narrow(1, start, count)

    def call(self, module: nn.Module) -> None:
        # A walk hands over a module of its own kind if that has settings which it cannot fuse.
        super().call(module if walk_of(module) else self._shadow(module))
        self.served = None

    def launch(self, a: DenseArguments, padder: Any) -> Tensor:
        x, g = a.x, a.geometry
        history, trimmed = history_of(g, a.weight), 0
        if g.padding[0] < 0:  # no tap meets the first tokens
            x, g = x[:, :, -g.padding[0] :], g._replace(padding=(0, 0))
        elif g.transposed and g.padding[0]:
            trimmed, g = g.padding[0], g._replace(padding=(0, g.padding[1]))
        if history:
            has_initial = self.position if g.time_border == "replicate" else None
            pool = Pool(self.pool_for(x, history), self.slots, has_initial)
            a = a._replace(x=self.silenced(x), geometry=g, kept=history)
            y = self.served = routes.advance(a, pool)
        else:
            y = routes.convolve(a._replace(x=x, geometry=g))[0]
        if trimmed and y.shape[2]:
            self.lead_in = self.lead_in_of(y) + trimmed, y.shape[2]
        return y

    def advance_depthwise(self, conv: CausalConv1d) -> None:
        x, history = self.silenced(self.result()), (conv.width - 1) * conv.dilation
        apply_weight_norm(conv)
        self.x = self.served = conv.step(
            x, self.pool_for(x, history), conv_state_indices=self.slots
        )

    def lead_in_of(self, x: Tensor) -> int:
        tokens, length = self.lead_in
        return tokens * x.shape[2] // length

    def silenced(self, x: Tensor) -> Tensor:
        """Zeroes the lead-in. That can be done in place, since every later layer wants zeros."""
        if self.lead_in[0] and self.position is not None:
            key = lead_in, rate = self.lead_in_of(x), x.shape[2] // self.hops
            if key not in self.masks:
                tokens = torch.arange(min(lead_in, x.shape[2]), device=x.device)
                self.masks[key] = tokens.add(self.position.view(-1, 1, 1), alpha=rate) < lead_in
            x[:, :, :lead_in].masked_fill_(self.masks[key], 0)
        return x

    def _shadow(self, module: Any) -> Any:
        """A copy of a module that we cannot walk, whose convolutions call back into this step."""
        walk = None if isinstance(module, nn.ModuleList) else walk_of(module)
        is_known = walk is not None and (module._modules or hasattr(module, "weight"))
        if not (is_known or module._modules):
            return module
        children = {
            name: child if child is None or name == "parametrizations" else self._shadow(child)
            for name, child in module._modules.items()
        }
        shadow = shallow_copy(module, children)
        if is_known:
            shadow.forward = partial(self._forward, module)
        return shadow

    def _forward(
        self,
        module: nn.Module,
        x: Tensor,
        padding_cache: None = None,
        *,
        prologue: Prologue | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        self.x, self.activation = x, prologue
        self.add(module)
        if residual is not None:
            self.add_residual(residual)
        return self.result()


def _walk_dense(conv: DenseConv1d, stack: Stack) -> None:
    stack.convolve(conv, geometry(conv, span_of(conv) - conv.stride[0], 0, conv.start))


def _walk_transposed(conv: TransposedConv1d, stack: Stack) -> None:
    stack.convolve(conv, geometry(conv, 0, span_of(conv) - conv.stride[0]))


def _walk_depthwise(conv: CausalConv1d, stack: Stack) -> None:
    stack.advance_depthwise(conv) if isinstance(stack, Step) else stack.call(conv)


register(DenseConv1d, _walk_dense)
register(TransposedConv1d, _walk_transposed)
register(CausalConv1d, _walk_depthwise)
