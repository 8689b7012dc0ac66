"""A general convolution as data, and its comparison with torch's in fp64 on the CPU."""

import math
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import torch.nn.functional as F

import causal_conv
from causal_conv._runtime.extension import _C
from support import (
    EMULATED,
    assert_within_bound,
    has_tensor_cores,
    kernels_run,
    randn,
    to_numpy,
    with_gradients,
)
from support.guards import guarded_allocations

LAYOUTS = ["contiguous", "channels_last", "sliced", "sliced_channels_last", "reversed"]


def has_wgmma():
    built = any(name.startswith("9.0") for name in _C.architectures.split())
    return _C.backend == "cuda" and built and torch.cuda.get_device_capability() == (9, 0)


def has_tma():
    return has_tensor_cores() if EMULATED else has_wgmma()


def arrange(values, layout, device):
    """A copy of a tensor of any rank. The memory between its elements holds NaN."""
    order = list(range(values.dim()))
    if layout.endswith("channels_last"):
        order = [0, *order[2:], 1]
    elif layout == "reversed":
        order.reverse()
    *outer, inner = (values.shape[axis] for axis in order)
    gap = 1 if layout.startswith("sliced") else 0
    memory = torch.full((*outer, inner + 3 * gap), torch.nan, dtype=values.dtype, device=device)
    view = memory[..., gap : gap + inner].permute([order.index(i) for i in range(values.dim())])
    return view.copy_(values)


def in_fp64(*tensors):
    """On the CPU, and with the usual strides: torch's convolutions misread some others."""
    return [
        t if t is None else t.to("cpu", torch.float64).clone(memory_format=torch.contiguous_format)
        for t in tensors
    ]


@contextmanager
def tf32(allowed):
    switch = torch.backends.cudnn.conv
    before, switch.fp32_precision = switch.fp32_precision, "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        switch.fp32_precision = before


@dataclass
class Conv:
    input: tuple
    filters: int
    taps: tuple
    stride: object = 1
    padding: object = 0
    dilation: object = 1
    groups: int = 1
    bias: bool = True
    dtype: torch.dtype = torch.bfloat16
    layout: str = "contiguous"
    weight_layout: str = "contiguous"
    dy_layout: str | None = None  # by default the input's
    tf32: bool = False

    def function(self, library=causal_conv):
        convolve = getattr(library, f"conv{len(self.taps)}d")
        options = (self.stride, self.padding, self.dilation, self.groups)
        return lambda x, weight, bias: convolve(x, weight, bias, *options)

    def weight_shape(self):
        return self.filters, self.input[1] // self.groups, *self.taps

    def rounds_twice(self):
        return False

    def tensors(self, device):
        """((x, weight, bias), dy)"""
        x = randn(*self.input, dtype=self.dtype)
        weight = randn(*self.weight_shape(), dtype=self.dtype)
        bias = randn(self.filters, 2, dtype=self.dtype, device=device)[:, 1] if self.bias else None
        dy = randn(*self.function(F)(x.float(), weight.float(), None).shape, dtype=self.dtype)
        inputs = arrange(x, self.layout, device), arrange(weight, self.weight_layout, device), bias
        return inputs, arrange(dy, self.dy_layout or self.layout, device)

    def check(self, device, functions=causal_conv):
        """Compares the output and every gradient, and returns the kernels that ran."""
        inputs, dy = self.tensors(device)
        with tf32(self.tf32), guarded_allocations(), kernels_run() as kernels:
            results = with_gradients(self.function(functions), inputs, dy)

        def exactly(change):
            *tensors, incoming = (t if t is None else change(t) for t in in_fp64(*inputs, dy))
            return map(to_numpy, with_gradients(self.function(F), tensors, incoming))

        taps, pixels = math.prod(self.taps), dy[:, 0].numel()
        terms = [taps * count // self.groups for count in (self.input[1], self.filters)]
        terms += [pixels, pixels]
        # Two operands rounded to 11 bits are worth 2^13 roundings of fp32.
        rounded = 2**13 if self.tf32 and self.dtype == torch.float32 else 0
        real = torch.float64 if self.dtype == torch.float64 else torch.float32
        for got, value, size, count, name in zip(
            results,
            exactly(torch.clone),
            exactly(torch.abs),
            terms,
            ["y", "dx", "dweight", "dbias"],
            strict=False,
        ):
            assert got.dtype == self.dtype
            expected = SimpleNamespace(value=value, size=size)
            twice = name == "y" and self.rounds_twice()
            assert_within_bound(
                got, expected, count + rounded, computed_in=real, name=name, terms_rounded=twice
            )
        return kernels


@dataclass
class TransposedConv(Conv):
    output_padding: object = 0

    def function(self, library=causal_conv):
        convolve = getattr(library, f"conv_transpose{len(self.taps)}d")
        options = (self.stride, self.padding, self.output_padding, self.groups, self.dilation)
        return lambda x, weight, bias: convolve(x, weight, bias, *options)

    def weight_shape(self):
        return self.input[1], self.filters // self.groups, *self.taps

    def rounds_twice(self):
        return self.bias
