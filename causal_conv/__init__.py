"""Fast causal convolution for PyTorch."""

from . import _flops, _stored, engines, reference  # noqa: F401
from . import distributed as distributed
from . import nn as nn
from ._causal.functions import (
    causal_conv1d_fn,
    causal_conv1d_update,
    gated_conv1d_fn,
    gated_conv1d_update,
)
from ._dense.arguments import Prologue
from ._dense.functions import (
    causal_conv3d_fn,
    dense_conv1d_fn,
    dense_conv1d_update,
    transposed_conv1d_fn,
    transposed_conv1d_update,
)
from ._explain import Explanation, explain
from ._general.functions import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from ._general.modules import pinned_conv
from ._light.functions import dynamicconv1d, lightconv1d
from ._patch import patch, unpatch
from ._split.functions import split_conv1d_fn, split_conv1d_update
from ._stream import Stream
from ._tree.functions import tree_conv1d
from .reference._causal import causal_conv1d_ref, causal_conv1d_update_ref

_flops.register_formulas()

__version__ = "0.3.0"

# `nn` and `distributed` are public too, but a star import of them would replace torch's.
__all__ = [
    "Explanation",
    "Prologue",
    "Stream",
    "causal_conv1d_fn",
    "causal_conv1d_ref",
    "causal_conv1d_update",
    "causal_conv1d_update_ref",
    "causal_conv3d_fn",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "dense_conv1d_fn",
    "dense_conv1d_update",
    "dynamicconv1d",
    "engines",
    "explain",
    "gated_conv1d_fn",
    "gated_conv1d_update",
    "lightconv1d",
    "patch",
    "pinned_conv",
    "reference",
    "split_conv1d_fn",
    "split_conv1d_update",
    "transposed_conv1d_fn",
    "transposed_conv1d_update",
    "tree_conv1d",
    "unpatch",
]
