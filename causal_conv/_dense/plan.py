"""Divides a layer's padding between the pass, which writes it out, and the convolution."""

from typing import NamedTuple

from torch import Tensor

from .arguments import DenseArguments

# Tensor cores add this many 16-bit products at a time.
_INSTRUCTION_DEPTH = 16


class Plan(NamedTuple):
    borders: list[int]  # the pass's, before each axis and then after each; states lie in the first
    padding: list[int]  # the convolution's zeros, or what a transposed one crops
    weight: Tensor


def plan(a: DenseArguments, *, symmetric: bool) -> Plan:
    """Zeros are left to the convolution. Torch's takes them only if they are `symmetric`."""
    g, weight, rank = a.geometry, a.weight, a.x.dim() - 2
    has_states = a.initial_states is not None or a.kept
    if rank == 1 and g.time_border == "zeros" and not (symmetric or has_states):
        return Plan([0, 0], list(g.padding), weight)  # a codec's short call is bound by the host
    tokens = a.x.shape[2]
    columns = 0 if a.initial_states is None else a.initial_states.shape[2]
    # This avoids `max`, whose symbolic form would nest from layer to layer and stall the compiler.
    front = a.kept - tokens if a.kept - tokens > columns else columns
    borders, padding = [0] * (2 * rank), list(g.padding)
    if g.transposed:
        borders[0] = front
        padding[0] += front * g.stride[0]
        return Plan(borders, padding, weight)

    for side in range(2 * rank):
        if (g.space_border if side % rank else g.time_border) != "zeros":
            borders[side], padding[side] = padding[side], 0
    if g.time_border == "zeros":
        borders[0] = front
        padding[0] -= front
    # Taps that meet only the zeros before the first frame are two thirds of an image's work.
    # Whole instructions of zeros add nothing, so leaving them out keeps the bits of a longer call.
    if rank > 1 and weight.shape[1] % _INSTRUCTION_DEPTH == 0:
        length = front + tokens + padding[rank]
        idle = min(weight.shape[2] - 1 - (length - 1) // g.dilation[0], padding[0] // g.dilation[0])
        if idle > 0:
            weight = weight[:, :, idle:]
            padding[0] -= idle * g.dilation[0]
    if symmetric:
        for side in range(2 * rank):
            excess = max(padding[side] - padding[side - rank], 0)
            borders[side] += excess
            padding[side] -= excess
    return Plan(borders, padding, weight)
