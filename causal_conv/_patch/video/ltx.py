"""The VAEs of LTX and LTX-2. The first sets `is_causal` in its layers; the second passes `causal`.

The encoders' own code stays, since it works on nothing large.
"""

import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._dense.arguments import Geometry, Prologue
from . import shuffles
from .layers import Coder, VaeLayer, drops_out, input_channels, whole_clips
from .shuffles import from_pixels, to_pixels


def _rms_norm(norm: Any, shift: Tensor | None = None, scale: Tensor | None = None) -> Prologue:
    return Prologue("rms", None if scale is None else 1 + scale, shift, norm.eps, activation="silu")


def _with_noise(
    x: Tensor, scale: Tensor | None, generator: torch.Generator | None, dtype: torch.dtype
) -> Tensor:
    if scale is None:
        return x
    noise = torch.randn(x.shape[3:], generator=generator, device=x.device, dtype=dtype)
    return x + from_pixels(noise[None, None, :, :, None] * scale.flatten())


class _Ltx(VaeLayer):
    families = ("ltx", "ltx2")

    @classmethod
    def trial(cls, layer: Any, **keywords: Any) -> Iterator[Any]:
        yield from whole_clips(layer, **keywords)
        if "causal" in inspect.signature(layer.forward).parameters:
            for causal in (False, True):
                yield from whole_clips(layer, [3], causal=causal, **keywords)

    def _causal(
        self,
        layer: Any,
        x: Tensor,
        causal: bool,
        prologue: Prologue | None = None,
        residual: Tensor | None = None,
        phases: int = 1,
    ) -> Tensor:
        """With `phases`, those become the slow part of the result's channels."""
        conv, history = layer.conv, layer.kernel_size[0] - 1
        is_causal, space = getattr(layer, "is_causal", causal), conv.padding[1:]
        before, after = (history, 0) if is_causal else (history // 2, history // 2)
        padding, borders = (before, *space, after, *space), ("replicate", conv.padding_mode)
        geometry = Geometry(conv.stride, conv.dilation, padding, conv.groups, *borders)
        weight, bias = conv.weight, conv.bias
        if phases > 1:
            weight = shuffles.put_phases_first(weight, 0, phases).flatten(0, 1)
            bias = None if bias is None else shuffles.put_phases_first(bias, 0, phases).flatten()
        return self._convolve(x, weight, bias, geometry, prologue, residual)[0]


class Conv(_Ltx):
    parts = ("conv", "kernel_size")

    def fused(self, x: Tensor, causal: bool = True) -> Any:
        return self._causal(self, x, causal)


class ResnetBlock(_Ltx):
    parts = ("norm1", "conv1", "norm2", "conv2", "norm3", "scale_shift_table", "dropout")

    def fused(
        self: Any,
        x: Tensor,
        temb: Any = None,
        generator: torch.Generator | None = None,
        causal: bool = True,
    ) -> Any:
        table = self.scale_shift_table
        is_per_sample = table is None or temb.shape == (len(x), table.numel(), 1, 1, 1)
        if drops_out(self.dropout) or not is_per_sample:
            return NotImplemented
        affine = () if table is None else (temb.reshape(-1, *table.shape) + table).unbind(1)
        h = self._causal(self.conv1, x, causal, _rms_norm(self.norm1, *affine[:2]))
        dtype = (
            h.dtype
        )  # A seed's noise depends on it, and under autocast the residual has another.
        h = _with_noise(h, self.per_channel_scale1, generator, dtype)
        if self.conv_shortcut is not None:
            conv = getattr(self.conv_shortcut, "conv", self.conv_shortcut)
            x = self._pointwise(conv, from_pixels(self.norm3(to_pixels(x))))
        h = self._causal(self.conv2, h, causal, _rms_norm(self.norm2, *affine[2:]), x)
        return _with_noise(h, self.per_channel_scale2, generator, dtype)

    @classmethod
    def trial(cls, layer: Any, **keywords: Any) -> Iterator[Any]:
        return super().trial(layer, temb=torch.randn(2, 4 * input_channels(layer), 1, 1, 1))


class Upsampler(_Ltx):
    """A pixel shuffle that drops its first frame. Before the shuffle, the shortcut is a tiling."""

    parts = ("conv", "stride", "residual", "upscale_factor")

    def fused(self: Any, x: Tensor, causal: bool = True) -> Any:
        conv, residual = self.conv.conv, None
        # A shuffle of whole runs of channels is faster, and pays for reordering a smaller weight.
        depth = conv.in_channels * math.prod(conv.kernel_size)
        reorders = shuffles.is_plain(x) and conv.groups == 1 and x[:, 0].numel() > 2 * depth
        phases = math.prod(self.stride) if reorders else 1
        if self.residual:
            shortcut = shuffles.put_phases_first(to_pixels(x), 4, phases)
            residual = from_pixels(shortcut.tile(conv.out_channels // x.shape[1]).flatten(4))
        h = to_pixels(self._causal(self.conv, x, causal, None, residual, phases))
        blocks = shuffles.spread(h, self.stride, phases_first=reorders)
        return from_pixels(shuffles.merge(blocks)[:, self.stride[0] - 1 :])


class Downsampler(_Ltx):
    """The reverse, whose shortcut averages."""

    parts = ("conv", "stride", "group_size")

    def fused(self: Any, x: Tensor, causal: bool = True) -> Any:
        pixels = to_pixels(x)
        if self.stride[0] > 1:
            pixels = torch.cat([pixels[:, : self.stride[0] - 1], pixels], 1)
        h = to_pixels(self._causal(self.conv, from_pixels(pixels), causal))
        shortcut = shuffles.gather_means(pixels, self.stride, self.group_size)
        return from_pixels(shuffles.gather(h, self.stride).flatten(4) + shortcut)


class Decoder(_Ltx, Coder):
    parts = ("conv_in", "mid_block", "up_blocks", "norm_out", "conv_out", "time_embedder")

    def fused(self: Any, x: Tensor, temb: Any = None, causal: bool | None = None) -> Any:
        causal = causal or getattr(self, "is_causal", None)
        option = {"causal": causal} if hasattr(self, "is_causal") else {}
        affine = ()
        if self.time_embedder is not None:
            temb = temb * self.timestep_scale_multiplier
        x = self._through_trunk(self.conv_in(x, **option), temb, None, *option.values())
        if self.time_embedder is not None:
            embedding = self.time_embedder(temb.flatten(), None, None, len(x), x.dtype)
            affine = (embedding.view(len(x), 2, -1) + self.scale_shift_table).unbind(1)
        x = self._causal(self.conv_out, x, causal, _rms_norm(self.norm_out, *affine))
        factors = self.patch_size_t, self.patch_size, self.patch_size
        blocks = shuffles.spread(to_pixels(x), factors).transpose(4, 6)  # its width comes first
        return from_pixels(blocks).flatten(6, 7).flatten(4, 5).flatten(2, 3)

    @classmethod
    def trial(cls, layer: Any, **keywords: Any) -> Iterator[Any]:
        return super().trial(layer, temb=torch.rand(2))
