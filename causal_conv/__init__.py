"""Causal convolutions for PyTorch, at the memory's limit."""

from . import distributed, nn, reference
from ._causal import causal_conv1d_fn, causal_conv1d_update, gated_conv1d_fn, gated_conv1d_update
from ._conv import conv1d, conv2d, conv3d, pinned_conv
from ._explain import Explanation, explain
from ._light import dynamicconv1d, lightconv1d
from ._patch import patch
from .reference._causal import causal_conv1d_ref, causal_conv1d_update_ref

__version__ = "0.1.0"

__all__ = [
    "Explanation",
    "causal_conv1d_fn",
    "causal_conv1d_ref",
    "causal_conv1d_update",
    "causal_conv1d_update_ref",
    "conv1d",
    "conv2d",
    "conv3d",
    "distributed",
    "dynamicconv1d",
    "explain",
    "gated_conv1d_fn",
    "gated_conv1d_update",
    "lightconv1d",
    "nn",
    "patch",
    "pinned_conv",
    "reference",
]
