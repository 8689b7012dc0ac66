"""The codecs whose activation is Snake: Qwen3-Omni's vocoder, which is causal, and DAC."""

from typing import Any

from torch import Tensor, nn

from ..._dense.arguments import Prologue
from .codec import CodecPart
from .stack import Stack, geometry, span_of, tensor_of, walk_of


class VocoderPart(CodecPart):
    """Where torch would make the product, Qwen3-Omni's own code is ten times as fast as ours."""

    needs_our_product = True


class Snake(VocoderPart):
    parts = ("alpha",)

    @classmethod
    def matches(cls, layer: Any) -> bool:
        return super().matches(layer) and "Snake" in type(layer).__name__

    @staticmethod
    def walk(layer: Any, stack: Stack) -> None:
        stack.activate(_snake(layer))

    @staticmethod
    def lay_out(y: Tensor, x: Tensor) -> Tensor:
        return y.contiguous() if x.is_contiguous() else y


def _snake(layer: Any) -> Prologue:
    alpha = tensor_of(layer, "alpha")
    if alpha.dim() > 1:
        return Prologue(activation="snake", alpha=alpha.view(-1))
    return Prologue(activation="snake", alpha=alpha, beta=tensor_of(layer, "beta"), log_scale=True)


def _walk_branch(unit: Any, stack: Stack) -> Tensor:
    """Walks the children of a residual unit, and returns its input."""
    children = list(unit._modules.values())
    is_snake = walk_of(children[0]) is Snake.walk
    x = stack.fork(_snake(children.pop(0))) if is_snake else stack.result()
    for child in children:
        stack.add(child)
    return x


class CausalConvNet(VocoderPart):
    parts = ("conv", "padding", "kernel_size", "_get_extra_padding_for_conv1d")

    @staticmethod
    def walk(layer: Any, stack: Stack) -> None:
        conv = layer._modules["conv"]
        stack.convolve(conv, geometry(conv, layer.padding, 0), layer)


class TransConvNet(VocoderPart):
    parts = ("conv", "left_pad", "right_pad")

    @classmethod
    def matches(cls, layer: Any) -> bool:
        return super().matches(layer) and getattr(layer.conv, "transposed", False)

    @staticmethod
    def walk(layer: Any, stack: Stack) -> None:
        conv = layer._modules["conv"]
        stack.convolve(conv, geometry(conv, layer.left_pad, layer.right_pad))


class CausalUnit(VocoderPart):
    parts = ("act1", "conv1", "act2", "conv2")

    @classmethod
    def matches(cls, layer: Any) -> bool:
        return super().matches(layer) and Snake.matches(layer.act1)

    @staticmethod
    def walk(layer: Any, stack: Stack) -> None:
        stack.add_residual(_walk_branch(layer, stack))


class CausalBlock(VocoderPart):
    parts = ("block",)

    @classmethod
    def matches(cls, layer: Any) -> bool:
        block = layer._modules.get("block")
        return isinstance(block, nn.ModuleList) and any(map(TransConvNet.matches, block))

    @staticmethod
    def lay_out(y: Tensor, x: Tensor) -> Tensor:
        """The vocoder calls its blocks one by one, and each reads channels-last best."""
        return y


class DacUnit(CodecPart):
    parts = ("snake1", "conv1", "snake2", "conv2")

    @classmethod
    def matches(cls, layer: Any) -> bool:
        return super().matches(layer) and Snake.matches(layer.snake1)

    @staticmethod
    def walk(layer: Any, stack: Stack) -> None:
        x, conv = _walk_branch(layer, stack), layer._modules["conv1"]
        if conv.padding != (span_of(conv) // 2,):  # some programs decode in chunks without padding
            crop = (x.shape[2] - stack.result().shape[2]) // 2
            x = x[:, :, crop : x.shape[2] - crop]
        stack.add_residual(x)


class DacChain(CodecPart):
    """The encoder, the decoder, and their blocks."""

    parts = ("snake1",)

    @classmethod
    def matches(cls, layer: Any) -> bool:
        is_chain = "res_unit1" in layer._modules or "block" in layer._modules
        return is_chain and super().matches(layer) and Snake.matches(layer.snake1)
