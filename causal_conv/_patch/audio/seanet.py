"""The SEANet encoders and decoders of Mimi, Pocket TTS and EnCodec."""

import math
from typing import Any

from torch import nn

from .codec import CodecPart
from .stack import Stack, geometry, span_of


class PaddedConv(CodecPart):
    parts = ("conv", "causal", "pad_mode", "padding_total")

    @staticmethod
    def walk(layer: Any, stack: Stack) -> None:
        children, mode = layer._modules, layer.pad_mode
        conv = children["conv"]
        total = span_of(conv) - conv.stride[0]  # `padding_total` is a tensor on the GPU
        after = 0 if layer.causal else total // 2
        g = geometry(conv, total - after, after, "zeros" if mode == "constant" else mode)
        stack.convolve(conv, g, layer)
        if "norm" in children:
            stack.call(children["norm"])


class TrimmedConv(CodecPart):
    parts = ("conv", "causal", "trim_right_ratio")

    @staticmethod
    def walk(layer: Any, stack: Stack) -> None:
        children = layer._modules
        conv = children["conv"]
        if "padding_left" in layer.__dict__:
            before, after = layer.padding_left, layer.padding_right
        else:
            total = conv.kernel_size[0] - conv.stride[0]
            after = math.ceil(total * layer.trim_right_ratio) if layer.causal else total // 2
            before = total - after
        if "norm" not in children:
            stack.convolve(conv, geometry(conv, before, after))
        else:  # its statistics include what is trimmed
            stack.convolve(conv, geometry(conv, 0, 0))
            stack.call(children["norm"])
            stack.x = stack.x[:, :, before : stack.x.shape[2] - after]


class ResnetBlock(CodecPart):
    parts = ("block", "shortcut")

    @classmethod
    def matches(cls, layer: Any) -> bool:
        return super().matches(layer) and _has_padded_conv(layer.block)

    @staticmethod
    def walk(layer: Any, stack: Stack) -> None:
        x = stack.result()
        residual = stack.run(layer._modules["shortcut"], x)
        stack.x = x
        for child in layer._modules["block"]._modules.values():
            stack.add(child)
        stack.add_residual(residual)


class Seanet(CodecPart):
    parts = ("layers",)

    @classmethod
    def matches(cls, layer: Any) -> bool:
        return list(layer._modules) == ["layers"] and _has_padded_conv(layer.layers)


def _has_padded_conv(layers: Any) -> bool:
    return isinstance(layers, nn.ModuleList) and any(map(PaddedConv.matches, layers))
