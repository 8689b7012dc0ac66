"""The VAEs of Wan 2.1, Wan 2.2 and Qwen-Image, which take a clip in chunks.

`feat_cache` has an entry for each convolution along time, in the order of calls, and `feat_idx[0]`
counts them. The entries keep diffusers' form, since a block may have to run its own code next time.
"""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ..._dense.arguments import Geometry, Prologue
from . import shuffles
from .attention import attend
from .layers import (
    ONES,
    Coder,
    VaeLayer,
    clip,
    drops_out,
    input_channels,
    l2_norm,
    sides,
    whole_clips,
)
from .shuffles import from_pixels, to_pixels

Cache = list[Any] | None

_HISTORY = 2
_FIRST_FRAME_SEEN = "Rep"  # an upsampler's entry before it has a history
_SHARED_COUNTER = [0]  # diffusers' default, too, is one list for all calls


def _geometry(conv: Any) -> Geometry:
    return Geometry(conv.stride, conv.dilation, sides(conv._padding), conv.groups)


class _Wan(VaeLayer):
    families = ("wan", "qwenimage")
    chunk_frames: Sequence[int] = (1, 1, 3)

    @classmethod
    def trial(cls, layer: Any) -> Iterator[Any]:
        cache: list[Any] = [None] * sum(isinstance(m, nn.Conv3d) for m in layer.modules())
        takes_first_chunk = "first_chunk" in inspect.signature(layer.forward).parameters
        for i, frames in enumerate(cls.chunk_frames):
            counter, first = [0], {"first_chunk": i == 0} if takes_first_chunk else {}
            x = clip(input_channels(layer), frames, 1e-4 if i == 1 else 1)
            yield layer(x, feat_cache=cache, feat_idx=counter, **first), cache, counter

    def _causal(
        self,
        conv: Any,
        x: Tensor,
        cache: Cache,
        counter: list[int],
        prologue: Prologue | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        layer = x, conv.weight, conv.bias, _geometry(conv), prologue, residual
        if cache is None:
            return self._convolve(*layer)[0]
        entry = cache[counter[0]]
        states = entry.to(x.device) if isinstance(entry, Tensor) else None
        kept = min(x.shape[2], _HISTORY) if entry is None else _HISTORY
        y, cache[counter[0]] = self._convolve(*layer, states, kept)
        counter[0] += 1
        return y


class Conv(_Wan):
    """For a parent that is left as it is. That may be a decoder, so the result is contiguous."""

    parts = ("_padding",)

    @classmethod
    def matches(cls, layer: Any) -> bool:
        return super().matches(layer) and any(layer._padding)

    def fused(self: Any, x: Tensor, cache_x: Tensor | None = None) -> Any:
        states = None if cache_x is None else cache_x.to(x.device)
        y, _ = self._convolve(x, self.weight, self.bias, _geometry(self), initial_states=states)
        return y.contiguous()

    @classmethod
    def trial(cls, layer: Any) -> Iterator[Any]:
        for history in (clip(layer.in_channels, 1), clip(layer.in_channels, 2), None):
            yield layer(clip(layer.in_channels, 2), history)


class ResidualBlock(_Wan):
    parts = ("norm1", "conv1", "norm2", "conv2", "conv_shortcut", "dropout")

    def fused(
        self: Any, x: Tensor, feat_cache: Cache = None, feat_idx: list[int] = _SHARED_COUNTER
    ) -> Any:
        if drops_out(self.dropout):
            return NotImplemented
        h = self._causal(self.conv1, x, feat_cache, feat_idx, l2_norm(self.norm1))
        if not isinstance(self.conv_shortcut, nn.Identity):
            x = self._pointwise(self.conv_shortcut, x)
        return self._causal(self.conv2, h, feat_cache, feat_idx, l2_norm(self.norm2), x)

    @classmethod
    def trial(cls, layer: Any) -> Iterator[Any]:
        yield from super().trial(layer)
        yield from whole_clips(layer, [2])


class Attention(_Wan):
    """Within each frame."""

    parts = ("norm", "to_qkv", "proj")

    @classmethod
    def trial(cls, layer: Any) -> Iterator[Any]:
        return whole_clips(layer)

    def fused(self: Any, x: Tensor) -> Any:
        qkv = to_pixels(self._pointwise(self.to_qkv, x, l2_norm(self.norm, None)))
        y = attend(*qkv.flatten(2, 3).flatten(0, 1).chunk(3, 2))
        return self._pointwise(self.proj, from_pixels(y.reshape(to_pixels(x).shape)), residual=x)


class Resample(_Wan):
    parts = ("resample", "mode")
    chunk_frames = (1, 2, 2)

    @classmethod
    def matches(cls, layer: Any) -> bool:
        return super().matches(layer) and not isinstance(layer.resample, nn.Identity)

    def fused(
        self: Any, x: Tensor, feat_cache: Cache = None, feat_idx: list[int] = _SHARED_COUNTER
    ) -> Any:
        in_time = self.mode.endswith("3d") and feat_cache is not None
        if self.mode.startswith("up"):
            return self._up_in_space(self._up_in_time(x, feat_cache, feat_idx) if in_time else x)
        x = self._down_in_space(x)
        return self._down_in_time(x, feat_cache, feat_idx) if in_time else x

    def _up_in_time(self: Any, x: Tensor, cache: list[Any], counter: list[int]) -> Tensor:
        if cache[counter[0]] is None:
            cache[counter[0]] = _FIRST_FRAME_SEEN
            counter[0] += 1
            return x
        pairs = to_pixels(self._causal(self.time_conv, x, cache, counter))
        return from_pixels(shuffles.merge(shuffles.spread(pairs, (2, 1, 1), phases_first=True)))

    def _up_in_space(self: Any, x: Tensor) -> Any:
        """Doubling pixels and a 3x3 filter, as one transposed convolution with 4/9 of the work.

        Neighbouring taps meet the same pixel, so they are summed first.
        """
        conv = self.resample[1]
        # Pooling adds in fp32, and rounds once.
        sums = F.avg_pool2d(conv.weight.flip(2, 3), 2, stride=1, padding=1, divisor_override=1)
        geometry = Geometry((1, 2, 2), ONES, (0, 1, 1, 0, 1, 1), transposed=True)
        return self._convolve(x, sums.transpose(0, 1).unsqueeze(2), conv.bias, geometry)[0]

    def _down_in_space(self: Any, x: Tensor) -> Any:
        conv, geometry = self.resample[1], Geometry((1, 2, 2), ONES, (0, 0, 0, 0, 1, 1))
        return self._convolve(x, conv.weight.unsqueeze(2), conv.bias, geometry)[0]

    def _down_in_time(self: Any, x: Tensor, cache: list[Any], counter: list[int]) -> Tensor:
        conv, entry = self.time_conv, cache[counter[0]]
        if entry is None:
            cache[counter[0]] = x
        else:
            geometry = Geometry(conv.stride, ONES, (1, 0, 0, 0, 0, 0))
            x, cache[counter[0]] = self._convolve(
                x, conv.weight, conv.bias, geometry, initial_states=entry[:, :, -1:], kept=1
            )
        counter[0] += 1
        return x


def _factors(shortcut: Any) -> tuple[int, int, int]:
    return shortcut.factor_t, shortcut.factor_s, shortcut.factor_s


def _is_mere_list(block: Any) -> bool:
    return hasattr(block, "resnets") and getattr(block, "avg_shortcut", None) is None


class ResidualDownBlock(_Wan):
    """Wan 2.2's, whose shortcut averages."""

    parts = ("avg_shortcut", "resnets", "downsampler")
    chunk_frames = (1, 2)

    def fused(
        self: Any, x: Tensor, feat_cache: Cache = None, feat_idx: list[int] = _SHARED_COUNTER
    ) -> Any:
        y, pixels, shortcut = x, to_pixels(x), self.avg_shortcut
        for layer in (*self.resnets, self.downsampler):
            if layer is not None:
                y = layer(y, feat_cache=feat_cache, feat_idx=feat_idx)
        if missing := -x.shape[2] % shortcut.factor_t:
            pixels = F.pad(pixels, (0, 0, 0, 0, 0, 0, missing, 0))
        means = shuffles.gather_means(pixels, _factors(shortcut), shortcut.group_size)
        return y + from_pixels(means)


class ResidualUpBlock(_Wan):
    """Wan 2.2's, whose shortcut repeats. It is added by broadcasting, and never written out."""

    parts = ("avg_shortcut", "resnets", "upsampler")
    chunk_frames = (1, 2)

    @classmethod
    def matches(cls, layer: Any) -> bool:
        return super().matches(layer) and not _is_mere_list(layer)

    def fused(
        self: Any,
        x: Tensor,
        feat_cache: Cache = None,
        feat_idx: list[int] = _SHARED_COUNTER,
        first_chunk: bool = False,
    ) -> Any:
        if feat_cache is None or (first_chunk and x.shape[2] > 1):
            return NotImplemented
        y, (time, *space) = x, _factors(self.avg_shortcut)
        for layer in (*self.resnets, self.upsampler):
            y = layer(y, feat_cache=feat_cache, feat_idx=feat_idx)
        shortcut = shuffles.spread_repeats(to_pixels(x), (time, *space), self.avg_shortcut.repeats)
        if first_chunk:
            shortcut, time = shortcut[:, :, -1:], 1
        return from_pixels(shuffles.merge(shuffles.split(to_pixels(y), (time, *space)) + shortcut))


class EncoderOrDecoder(_Wan, Coder):
    parts = ("conv_in", "mid_block", "norm_out", "conv_out")
    chunk_frames = (1, 2)

    @classmethod
    def trunk(cls, layer: Any) -> Sequence[nn.Module]:
        """The decoder calls the members of a block that merely lists them, to free its input."""
        if not hasattr(layer, "up_blocks"):
            return super().trunk(layer)
        trunk = [layer.mid_block]
        for block in layer.up_blocks:
            upsamplers = getattr(block, "upsamplers", None) or ()
            trunk += [*block.resnets, *upsamplers] if _is_mere_list(block) else [block]
        return trunk

    def fused(
        self: Any,
        x: Tensor,
        feat_cache: Cache = None,
        feat_idx: list[int] = _SHARED_COUNTER,
        first_chunk: bool = False,
    ) -> Any:
        x = self._causal(self.conv_in, x, feat_cache, feat_idx)
        for block in self.trunk(self):
            is_told = first_chunk and any(block is whole for whole in self.up_blocks)
            first = {"first_chunk": True} if is_told else {}
            x = block(x, feat_cache=feat_cache, feat_idx=feat_idx, **first)
        return self._causal(self.conv_out, x, feat_cache, feat_idx, l2_norm(self.norm_out))
