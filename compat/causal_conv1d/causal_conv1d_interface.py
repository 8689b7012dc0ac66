"""The differentiable functions, and their references in plain PyTorch."""

import causal_conv1d_cuda

from causal_conv import (
    causal_conv1d_fn,
    causal_conv1d_ref,
    causal_conv1d_update,
    causal_conv1d_update_ref,
)

__all__ = [
    "CausalConv1dFn",
    "causal_conv1d_cuda",
    "causal_conv1d_fn",
    "causal_conv1d_ref",
    "causal_conv1d_update",
    "causal_conv1d_update_ref",
]


class CausalConv1dFn:
    """Clients use only the `apply` of this autograd function."""

    apply = staticmethod(causal_conv1d_fn)
