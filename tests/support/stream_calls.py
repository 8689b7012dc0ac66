"""The life of a `Stream` as data, and its comparison with long calls in fp64 on the CPU."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from causal_conv import Stream, nn
from support.conv_calls import in_fp64, tf32
from support.guards import guarded_allocations

ACTIVATIONS = {"": torch.nn.Identity, "elu": torch.nn.ELU, "silu": torch.nn.SiLU}


def module_of(layer):
    channels, taps, stride = layer.input[1], layer.taps[0], layer.stride[0]
    if layer.transposed:
        return nn.TransposedConv1d(channels, layer.filters, taps, stride)
    if layer.groups > 1:
        return nn.CausalConv1d(channels, taps, dilation=layer.dilation[0])
    options = {"dilation": layer.dilation[0], "start": layer.start}
    return nn.DenseConv1d(channels, layer.filters, taps, stride, **options)


@dataclass
class Streaming:
    layers: list  # of `Dense`
    slots: int
    steps: list  # of (hops, the rows' slots or their count, the slots that are then reset)

    def check(self, device):
        pairs = [(ACTIVATIONS[layer.prologue](), module_of(layer)) for layer in self.layers]
        stack = torch.nn.Sequential(*(module for pair in pairs for module in pair))
        stream = Stream(stack.to(device), self.slots)
        running, sequences = {}, []
        for hops, rows, ended in self.steps:
            slots = range(rows) if isinstance(rows, int) else rows
            x = torch.randn(len(slots), stream.channels, hops * stream.hop, device=device)
            with tf32(False), guarded_allocations():
                y = stream(x, None if isinstance(rows, int) else rows)
            for row, slot in enumerate(slots):
                if slot < 0:
                    assert not y[row].any()
                elif hops:
                    if slot not in running:
                        sequences.append(running.setdefault(slot, []))
                    running[slot].append(in_fp64(x[row, None], y[row, None]))
            stream.reset(ended)
            running = {slot: chunks for slot, chunks in running.items() if slot not in ended}

        for chunks in sequences:
            x, y = (torch.cat(parts, 2) for parts in zip(*chunks, strict=True))
            for layer, (_, conv) in zip(self.layers, pairs, strict=True):
                u = getattr(F, layer.prologue)(x) if layer.prologue else x
                x, _ = layer.define(u, *in_fp64(conv.weight, conv.bias), None)
            torch.testing.assert_close(y, x, rtol=1e-5, atol=1e-5)
