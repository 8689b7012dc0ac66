"""The VAEs of HunyuanVideo 1.5 and of HunyuanImage's refiner, which take a whole clip at once."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._dense.arguments import Geometry, Prologue
from . import shuffles
from .attention import attend
from .layers import Coder, VaeLayer, clip, input_channels, l2_norm, sides, whole_clips
from .shuffles import from_pixels, to_pixels

_SPACE, _SPACE_AND_TIME = (1, 2, 2), (2, 2, 2)


class _Hunyuan(VaeLayer):
    families = ("hunyuanvideo15", "hunyuanimage_refiner")

    @classmethod
    def trial(cls, layer: Any) -> Iterator[Any]:
        return whole_clips(layer)

    def _causal(
        self,
        layer: Any,
        x: Tensor,
        prologue: Prologue | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        conv, mode, padding = layer.conv, layer.pad_mode, sides(layer.time_causal_padding)
        geometry = Geometry(conv.stride, conv.dilation, padding, conv.groups, mode, mode)
        return self._convolve(x, conv.weight, conv.bias, geometry, prologue, residual)[0]

    def _is_for_images(self) -> bool:
        """The refiner knows no order of frames, and resamples each like the first of a clip."""
        return self.unfused.__module__.endswith("refiner")  # type: ignore[no-any-return]

    def _unpaired_frames(self, x: Tensor) -> int:
        """How many frames, from the first, are resampled in space alone."""
        return x.shape[2] if self._is_for_images() else 1


class Conv(_Hunyuan):
    """For a parent that is left as it is. That may be a decoder, so the result is contiguous."""

    parts = ("conv", "time_causal_padding", "pad_mode")

    def fused(self, x: Tensor) -> Any:
        return self._causal(self, x).contiguous()


class ResnetBlock(_Hunyuan):
    parts = ("norm1", "conv1", "norm2", "conv2", "conv_shortcut")

    def fused(self: Any, x: Tensor) -> Any:
        h = self._causal(self.conv1, x, l2_norm(self.norm1))
        if self.conv_shortcut is not None:
            x = self._pointwise(self.conv_shortcut, x)
        return self._causal(self.conv2, h, l2_norm(self.norm2), x)


class Attention(_Hunyuan):
    """A frame sees itself and those before it. A call for each frame needs no mask."""

    parts = ("norm", "to_q", "to_k", "to_v", "proj_out")

    def fused(self: Any, x: Tensor) -> Any:
        norm, convs = l2_norm(self.norm, None), (self.to_q, self.to_k, self.to_v)
        q, k, v = (to_pixels(self._pointwise(conv, x, norm)).flatten(1, 3) for conv in convs)
        step = q.shape[1] // (1 if self._is_for_images() else x.shape[2])
        ends = range(step, q.shape[1] + 1, step)
        y = torch.cat([attend(q[:, n - step : n], k[:, :n], v[:, :n]) for n in ends], 1)
        return self._pointwise(self.proj_out, from_pixels(y.unflatten(1, x.shape[2:])), residual=x)

    @classmethod
    def miniature(cls, layer: Any) -> Any:
        small: Any = super().miniature(layer)
        small.to_k.bias = None  # softmax cancels it, so its gradient is rounding noise
        return small

    @classmethod
    def trial(cls, layer: Any) -> Iterator[Any]:
        yield layer(clip(input_channels(layer), 3)[:1])  # diffusers' mask fits one sample only


class Upsample(_Hunyuan):
    """A pixel shuffle, whose shortcut repeats channels."""

    parts = ("conv", "add_temporal_upsample")

    def fused(self: Any, x: Tensor) -> Any:
        h, pixels = to_pixels(self._causal(self.conv, x)), to_pixels(x)
        batch, frames, height, width, filters = h.shape
        unpaired = self._unpaired_frames(x) if self.add_temporal_upsample else frames
        channels = filters // (8 if self.add_temporal_upsample else 4)
        y = h.new_empty(batch, 2 * frames - unpaired, 2 * height, 2 * width, channels)
        for part, factors in ((slice(unpaired), _SPACE), (slice(unpaired, None), _SPACE_AND_TIME)):
            if h[:, part].numel():
                main = shuffles.spread(h[:, part], factors, phases_first=True)[..., :channels]
                shortcut = shuffles.spread(pixels[:, part], factors, phases_first=True)
                sums = main.unflatten(-1, (shortcut.shape[-1], -1)) + shortcut[..., None]
                shuffles.copy(shuffles.split(y[:, part], factors), sums.flatten(-2))
        return from_pixels(y)


class Downsample(_Hunyuan):
    """The reverse, whose shortcut averages channels."""

    parts = ("conv", "add_temporal_downsample", "group_size")

    def fused(self: Any, x: Tensor) -> Any:
        def gather(pixels: Tensor, factors: tuple[int, ...]) -> Tensor:
            return shuffles.gather(pixels, factors, phases_first=True).flatten(4)

        h, pixels, group = to_pixels(self._causal(self.conv, x)), to_pixels(x), self.group_size
        if not self.add_temporal_downsample:
            return from_pixels(gather(h + shuffles.group_means(pixels, group), _SPACE))
        n = self._unpaired_frames(x)
        shortcut = gather(shuffles.group_means(pixels[:, :n], group // 2), _SPACE)
        y = gather(h[:, :n], _SPACE).tile(2) + shortcut
        if n < x.shape[2]:
            pairs = h[:, n:] + shuffles.group_means(pixels[:, n:], group)
            y = torch.cat([y, gather(pairs, _SPACE_AND_TIME)], 1)
        return from_pixels(y)


class Encoder(_Hunyuan, Coder):
    parts = ("conv_in", "down_blocks", "mid_block", "norm_out", "conv_out")

    def fused(self: Any, x: Tensor) -> Any:
        x = self._through_trunk(self._causal(self.conv_in, x))
        shortcut = from_pixels(shuffles.group_means(to_pixels(x), self.group_size))
        return self._causal(self.conv_out, x, l2_norm(self.norm_out), shortcut)


class Decoder(_Hunyuan, Coder):
    parts = ("conv_in", "mid_block", "up_blocks", "norm_out", "conv_out")

    def fused(self: Any, x: Tensor) -> Any:
        shortcut = from_pixels(to_pixels(x).repeat_interleave(self.repeat, 4))
        x = self._through_trunk(self._causal(self.conv_in, x, residual=shortcut))
        return self._causal(self.conv_out, x, l2_norm(self.norm_out))
