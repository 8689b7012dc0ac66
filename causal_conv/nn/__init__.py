"""Modules that run on our kernels."""

from ._causal import CausalConv1d
from ._conv import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from ._dense import DenseConv1d, TransposedConv1d
from ._light import DynamicConv, LightweightConv

__all__ = [
    "CausalConv1d",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "DenseConv1d",
    "DynamicConv",
    "LightweightConv",
    "TransposedConv1d",
]
