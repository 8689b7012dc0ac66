"""The causal and light functions in plain PyTorch. They run on any device, and are slow.

They also stand for our ops in TorchScript and ONNX graphs. Torch's older ONNX exporter lacks `mT`,
and mistranslates `movedim` and `unflatten`.
"""

from ._causal import causal_conv1d_fn, causal_conv1d_update, gated_conv1d_fn, gated_conv1d_update
from ._dense import (
    causal_conv3d_fn,
    dense_conv1d_fn,
    dense_conv1d_update,
    transposed_conv1d_fn,
    transposed_conv1d_update,
)
from ._light import dynamicconv1d, lightconv1d
from ._split import split_conv1d_fn, split_conv1d_update
from ._tree import tree_conv1d

__all__ = [
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "causal_conv3d_fn",
    "dense_conv1d_fn",
    "dense_conv1d_update",
    "dynamicconv1d",
    "gated_conv1d_fn",
    "gated_conv1d_update",
    "lightconv1d",
    "split_conv1d_fn",
    "split_conv1d_update",
    "transposed_conv1d_fn",
    "transposed_conv1d_update",
    "tree_conv1d",
]
