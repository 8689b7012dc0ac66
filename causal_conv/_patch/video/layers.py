"""What the adapters of all VAEs share."""

import inspect
import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..._dense import routes
from ..._dense.arguments import DenseArguments, Geometry, Prologue
from ..adapter import Adapter
from ..children import convs_in
from ..copies import miniature, shallow_copy

ONES, NO_PADDING = (1, 1, 1), (0,) * 6
_FEW_CHANNELS = 8


def clip(channels: int, frames: int, size: float = 1) -> Tensor:
    """A trial's input."""
    return size * torch.randn(2, channels, frames, 2, 4)


def l2_norm(norm: Any, activation: Any = "silu") -> Prologue:
    """What Wan and Hunyuan call an RMS norm."""
    shift = norm.bias.flatten() if isinstance(norm.bias, Tensor) else None
    return Prologue("l2", norm.gamma.flatten(), shift, gain=norm.scale, activation=activation)


def sides(pads: Sequence[int]) -> tuple[int, ...]:
    """`F.pad`'s amounts in the order of a `Geometry`."""
    left, right, top, bottom, before, after = pads
    return before, top, left, after, bottom, right


def drops_out(dropout: nn.Dropout) -> bool:
    return dropout.training and dropout.p > 0


class VaeLayer(Adapter):
    library = "diffusers"
    # Most of diffusers' models have blocks with these parts, but around a GroupNorm.
    families: ClassVar[tuple[str, ...]]

    @classmethod
    def matches(cls, layer: Any) -> bool:
        files = {kind.__module__.rpartition(".autoencoder_kl_")[2] for kind in type(layer).__mro__}
        return not files.isdisjoint(cls.families) and super().matches(layer)

    @classmethod
    def miniature(cls, layer: Any) -> nn.Module:
        """Shuffles and shortcuts depend on the ratios of channels, so all shrink alike."""
        unit = math.gcd(*(n for c in convs_in(layer) for n in (c.in_channels, c.out_channels)))
        few = min(unit, _FEW_CHANNELS)
        return miniature(layer, lambda n: n if n % unit else n // unit * few)  # type: ignore[no-any-return]

    def _convolve(self, *arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor | None]:
        return routes.convolve(DenseArguments(*arguments, **keywords), dense=self.patched_dense)

    def _pointwise(
        self, conv: Any, x: Tensor, prologue: Prologue | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """Applies a Conv2d or a Conv3d of one tap."""
        weight, geometry = conv.weight, Geometry(ONES, ONES, NO_PADDING)
        weight = weight.unsqueeze(2) if weight.dim() == 4 else weight
        return self._convolve(x, weight, conv.bias, geometry, prologue, residual)[0]


class Coder(VaeLayer):
    """An encoder or a decoder. Its blocks have proofs of their own, so here each is a `_Probe`."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Tensor:
        # Callers `view` the result. The blocks are channels-last even where `fused` may not run.
        return super().__call__(*arguments, **keywords).contiguous()  # type: ignore[misc,no-any-return]

    @classmethod
    def trunk(cls, layer: Any) -> Sequence[nn.Module]:
        """The blocks that `fused` calls, in order."""
        if hasattr(layer, "down_blocks"):
            return (*layer.down_blocks, layer.mid_block)
        return (layer.mid_block, *layer.up_blocks)

    @classmethod
    def miniature(cls, layer: Any) -> nn.Module:
        trunk = cls.trunk(layer)
        channels = input_channels(layer.conv_out)

        def hollow(module: Any) -> Any:
            if module is None or module in trunk:
                return None if module is None else _Probe(module, channels)
            children = {name: hollow(child) for name, child in module._modules.items()}
            return shallow_copy(module, children)

        small: nn.Module = miniature(hollow(layer), lambda n: n)
        vars(small)["gradient_checkpointing"] = False
        return small

    def _through_trunk(self: Any, x: Tensor, *arguments: Any) -> Tensor:
        recomputes = torch.is_grad_enabled() and self.gradient_checkpointing
        for block in self.trunk(self):
            if recomputes:
                x = self._gradient_checkpointing_func(block, x, *arguments)
            else:
                x = block(x, *arguments)
        return x


class _Probe(nn.Module):
    """Takes a block's arguments. Its result depends on each of them, and on the order of calls."""

    def __init__(self, block: nn.Module, channels: int) -> None:
        super().__init__()
        self.signature = inspect.signature(block.forward)
        self.weight = nn.Parameter(torch.empty(channels, 1, 1, 1))

    def forward(self, *arguments: Any, **keywords: Any) -> Tensor:
        given = self.signature.bind(*arguments, **keywords)
        given.apply_defaults()
        x, *others = given.arguments.values()
        x = x[:, torch.arange(len(self.weight)) % x.shape[1]] * self.weight
        for other in others:
            x = x.sin() + (other.mean().sin() if isinstance(other, Tensor) else bool(other))
        return x  # type: ignore[no-any-return]


def whole_clips(layer: Any, frames: Sequence[int] = (3, 1), **keywords: Any) -> Iterator[Tensor]:
    """The trial of a layer without states. The last clip is faint, which shows a norm's eps."""
    for i, count in enumerate(frames):
        yield layer(clip(input_channels(layer), count, 1e-4**i), **keywords)


def input_channels(layer: Any) -> int:
    return int(convs_in(layer)[0].in_channels)
