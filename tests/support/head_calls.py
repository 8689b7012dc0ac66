"""Builds calls of lightconv1d and dynamicconv1d, and holds their results to fp64 numpy."""

from dataclasses import dataclass

import numpy as np
import torch

import causal_conv
from support import assert_within_bound, kernels_run, randn, to_numpy
from support.guards import guarded_allocations
from support.oracle import Sum

# The axes of per-token filters (batch, heads, width, seqlen), from the outermost in memory.
FILTER_ORDERS = {"contiguous": (0, 1, 2, 3), "fairseq": (3, 0, 1, 2), "batch_first": (0, 3, 1, 2)}


@np.errstate(invalid="ignore", over="ignore")
def oracle(x, weight, bias, dy, padding_l):
    """y and the three gradients. `weight` is (batch or 1, heads, width, seqlen or 1)."""
    batch, dim, seqlen = x.shape
    _, heads, width, _ = weight.shape
    padded = np.pad(x, [(0, 0), (0, 0), (padding_l, width - 1 - padding_l)])
    y, dpadded, dweight = Sum.zeros(x.shape), Sum.zeros(padded.shape), Sum.zeros(weight.shape)
    if bias is not None:
        y.add(..., bias[:, None], abs(bias[:, None]))
    shared_axes = tuple(axis for axis in (0, 2) if weight.shape[axis + axis // 2] == 1)

    def by_head(terms):
        summed = terms.reshape(batch, heads, dim // heads, seqlen).sum(2)
        return summed.sum(shared_axes, keepdims=True)

    for k in range(width):
        window, taps = np.s_[..., k : k + seqlen], weight[:, :, k].repeat(dim // heads, axis=1)
        y.add(..., taps * padded[window], abs(taps * padded[window]))
        dpadded.add(window, taps * dy, abs(taps * dy))
        dweight.add(np.s_[:, :, k], by_head(dy * padded[window]), by_head(abs(dy * padded[window])))
    dx = Sum(*(part[..., padding_l : padding_l + seqlen] for part in dpadded))
    return y, dx, dweight, Sum(dy.sum((0, 2)), abs(dy).sum((0, 2)))


@dataclass(kw_only=True)
class HeadCall:
    batch: int = 2
    dim: int = 16
    seqlen: int = 37
    heads: int = 2
    width: int = 7
    padding_l: int | None = None
    layout: str = "megatron"
    filter_order: str | None = None  # makes the call dynamic
    dtype: torch.dtype = torch.bfloat16
    weight_dtype: torch.dtype | None = None
    bias: bool = True

    def inputs(self, device):
        """x, weight, bias and the incoming gradient."""
        shape, dtype = (self.batch, self.dim, self.seqlen), self.weight_dtype or self.dtype
        x, dy = (randn(*shape, dtype=self.dtype, device=device, layout=self.layout) for _ in "xy")
        bias = randn(self.dim, dtype=dtype, device=device) if self.bias else None
        if self.filter_order is None:
            return x, randn(self.heads, self.width, dtype=dtype, device=device), bias, dy
        order = FILTER_ORDERS[self.filter_order]
        sizes = (self.batch, self.heads, self.width, self.seqlen)
        memory = randn(*(sizes[axis] for axis in order), dtype=dtype, device=device)
        return x, memory.permute([order.index(axis) for axis in range(4)]), bias, dy

    def check(self, device, functions=causal_conv, inputs=None):
        """Returns the names of the kernels that ran."""
        x, weight, bias, dy = inputs or self.inputs(device)
        leaves = [tensor.requires_grad_() for tensor in (x, weight, bias) if tensor is not None]
        function = functions.dynamicconv1d if self.filter_order else functions.lightconv1d
        with guarded_allocations(), kernels_run() as kernels:
            y = function(x, weight, bias, padding_l=self.padding_l)
            gradients = torch.autograd.grad(y, leaves, dy)
        assert y.dtype == x.dtype

        filters = weight if self.filter_order else weight[None, :, :, None]
        padding_l = self.width - 1 if self.padding_l is None else self.padding_l
        expected = oracle(*map(to_numpy, (x, filters, bias, dy)), padding_l)
        real = torch.promote_types(self.dtype, torch.float32)
        names = ("y", "dx", "dweight", "dbias")
        for name, got, exact in zip(names, (y, *gradients), expected, strict=False):
            shaped = got.reshape(exact.value.shape)
            assert_within_bound(shaped, exact, self.width, computed_in=real, name=name)
        return kernels
