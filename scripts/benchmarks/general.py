"""General convolution beside PyTorch's, in both layouts. The floor is the row's roofline."""

import copy
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import causal_conv

from .harness import (
    DEVICE,
    OURS,
    ROUNDED_ONCE,
    Bound,
    Contender,
    Floor,
    Row,
    Suite,
    Workload,
    backward,
    forward,
    time_graph,
    without_tf32,
)

DTYPE = torch.bfloat16
randn = partial(torch.randn, dtype=DTYPE, device=DEVICE)
MOST_SETS = 64  # The smallest layers would take thousands to leave L2, where a model has them too.


@dataclass(frozen=True)
class Layer:
    input: tuple[int, ...]
    weight: tuple[int, ...]
    stride: int | tuple[int, ...]
    padding: int | tuple[int, ...] | str
    groups: int
    dilation: int | tuple[int, ...] = 1
    has_bias: bool = True
    dtype: torch.dtype = DTYPE

    def function(self, library: Any) -> Any:
        convolve = getattr(library, f"conv{len(self.input) - 2}d")
        options = ("stride", "padding", "dilation", "groups")
        return partial(convolve, **{name: getattr(self, name) for name in options})


LAYERS = {
    "subsample first": Layer((8, 1, 3000, 128), (256, 1, 3, 3), 2, 1, 1),
    "subsample depthwise": Layer((8, 256, 1500, 64), (256, 1, 3, 3), 2, 1, 256),
    "convnext 7x7": Layer((64, 192, 56, 56), (192, 1, 7, 7), 1, 3, 192),
    "pointwise": Layer((8, 256, 750, 32), (256, 256, 1, 1), 1, 0, 1),
    "resnet 3x3": Layer((64, 256, 28, 28), (256, 256, 3, 3), 1, 1, 1),
    "resnext g32": Layer((64, 512, 28, 28), (512, 16, 3, 3), 1, 1, 32),
    "whisper stem": Layer((16, 1280, 3000), (1280, 1280, 3), 2, 1, 1),
    "video 3x3x3": Layer((1, 256, 16, 64, 64), (256, 256, 3, 3, 3), 1, 1, 1),
}

# Kinds that the models of conv_models.py lack.
UNUSUAL = {
    "STFT": Layer((8, 1, 160000), (1026, 1, 1024), 256, 0, 1),
    "sinc filters": Layer((32, 1, 16000), (80, 1, 251), 1, 0, 1),
    "depthwise 27x27": Layer((64, 512, 14, 14), (512, 1, 27, 27), 1, 13, 512),
    "depthwise 3x3x3": Layer((8, 108, 16, 28, 28), (108, 1, 3, 3, 3), 1, 1, 108),
    "depthwise 1x7": Layer((16, 64, 128, 128), (64, 1, 1, 7), 1, (0, 3), 64),
    "unet 3x3": Layer((2, 1280, 16, 16), (1280, 1280, 3, 3), 1, 1, 1),
    "TF32 3x3": replace(LAYERS["resnet 3x3"], dtype=torch.float32),
}
TF32_BOUND = Bound(of_typical=2**-7)  # the factors keep 10 bits of their fractions


@functools.cache
def matrix_flops_per_microsecond() -> float:
    size = 8192
    product = partial(torch.mm, randn(size, size), randn(size, size))
    product()
    return 2 * size**3 / time_graph([product])


def workload(layer: Layer, channels_last: bool, is_backward: bool) -> Workload:
    dtype = layer.dtype

    def tensor(shape: tuple[int, ...]) -> Tensor:
        if channels_last:
            return randn(shape[0], *shape[2:], shape[1], dtype=dtype).movedim(-1, 1)
        return randn(shape, dtype=dtype)

    ours = layer.function(causal_conv)
    meta = [torch.empty(shape, dtype=dtype, device="meta") for shape in (layer.input, layer.weight)]
    output = ours(*meta).shape
    cost = causal_conv.explain(ours.func, *meta, **ours.keywords)

    def make_inputs() -> tuple[Tensor, ...]:
        incoming = [tensor(output)] if is_backward else []
        x, weight = tensor(layer.input), tensor(layer.weight)
        return x, weight, *([randn(len(weight), dtype=dtype)] if layer.has_bias else []), *incoming

    def in_float(*tensors: Tensor) -> Any:
        return layer.function(F)(*(tensor.float() for tensor in tensors)).to(dtype)

    # Backward is two products, and moves the input's gradient as well.
    elements = cost.bytes // dtype.itemsize + is_backward * meta[0].numel()
    arithmetic = cost.flops * (1 + is_backward) / matrix_flops_per_microsecond()
    direction = backward if is_backward else forward
    return Workload(
        make_inputs,
        {OURS: direction(ours), "PyTorch": direction(layer.function(F))},
        direction(in_float),
        Floor(elements // 2, dtype, 2, at_least=arithmetic),
        bound=TF32_BOUND if dtype == torch.float32 else ROUNDED_ONCE,
        most_sets=MOST_SETS,
    )


def in_full_fp32(channels_last: bool, is_backward: bool) -> Workload:
    def exactly(contender: Contender) -> Contender:
        return lambda *inputs: partial(without_tf32, without_tf32(partial(contender, *inputs)))

    tf32 = workload(UNUSUAL["TF32 3x3"], channels_last, is_backward)
    contenders = {name: exactly(contender) for name, contender in tf32.contenders.items()}
    return replace(tf32, contenders=contenders, bound=ROUNDED_ONCE)


def changing_length(is_new: bool) -> Workload:
    """The host's time for a dense 3x3, at a new length on every call or at one length."""
    channels, shortest, longest = 64, 256, 1 << 14
    # Channels-last, so that every length is a prefix of one buffer, and shares its first outputs.
    source = randn(1, longest, 8, channels).movedim(-1, 1)
    weight, bias = randn(channels, channels, 3, 3), randn(channels)

    def contender(library: Any) -> Contender:
        lengths = iter(range(shortest, longest)) if is_new else itertools.repeat(shortest)

        def call() -> Tensor:
            y: Tensor = library.conv2d(source[:, :, : next(lengths)], weight, bias, padding=1)
            return y[:, :, : shortest - 1]

        return lambda: call

    contenders = {OURS: contender(causal_conv), "PyTorch": contender(F)}
    return Workload(tuple, contenders, contenders["PyTorch"], partial(torch.add, bias, bias), True)


MODULES = {
    "depthwise 3x3": partial(nn.Conv2d, 96, 96, 3, padding=1, groups=96),
    "1x1": partial(nn.Conv2d, 96, 128, 1),
    "1x1 without a bias": partial(nn.Conv2d, 96, 128, 1, bias=False),
    "dense 3x3": partial(nn.Conv2d, 96, 96, 3, padding=1),
}


def module_call(name: str, channels_last: bool) -> Workload:
    """The host's time for a module before and after `patch`, without gradients."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    plain = MODULES[name](device=DEVICE, dtype=DTYPE).requires_grad_(False)
    plain = plain.to(memory_format=layout)  # type: ignore[call-overload]
    patched, exact = copy.deepcopy(plain), copy.deepcopy(plain).float()
    causal_conv.patch(patched, dense=True)
    x = randn(1, 96, 14, 14).to(memory_format=layout)
    contenders = {OURS: forward(patched), "PyTorch": forward(plain)}
    expected = forward(lambda x: exact(x.float()))
    return Workload(lambda: (x,), contenders, expected, partial(torch.add, x, x), eager=True)


def suite(is_backward: bool) -> Suite:
    return Suite(
        [
            Row(
                f"{name} {layout}",
                partial(workload, layer, layout == "CL", is_backward),
                baseline="PyTorch",
            )
            for name, layer in LAYERS.items()
            for layout in ("CF", "CL")
        ]
    )


def unusual_kinds() -> Suite:
    builds: dict[str, Callable[[bool, bool], Workload]] = {
        name: partial(workload, layer) for name, layer in UNUSUAL.items()
    }
    builds["fp32 3x3"] = in_full_fp32
    return Suite(
        [
            Row(
                f"{name} {layout} {use}",
                partial(build, layout == "CL", use == "backward"),
                "PyTorch",
            )
            for name, build in builds.items()
            # A signal of one channel has only one layout.
            for layout in (("CF",) if name in ("STFT", "sinc filters") else ("CF", "CL"))
            for use in ("forward", "backward")
        ]
    )


FORWARD, BACKWARD = suite(False), suite(True)
UNUSUAL_KINDS = unusual_kinds()
LENGTHS = Suite(
    [
        Row("repeated length", partial(changing_length, False), baseline="PyTorch"),
        Row("new length", partial(changing_length, True), baseline="PyTorch"),
    ]
)
MODULE_CALLS = Suite(
    [
        Row(f"{name} {layout}", partial(module_call, name, layout == "CL"), baseline="PyTorch")
        for name in MODULES
        for layout in ("CF", "CL")
    ]
)
