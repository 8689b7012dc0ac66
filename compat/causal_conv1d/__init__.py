"""The interface of causal-conv1d, served by causal_conv."""

from causal_conv import causal_conv1d_fn, causal_conv1d_update

from . import causal_conv1d_interface, cpp_functions

__version__ = "1.7.0+causal.conv"  # clients enable features by the level of the interface

__all__ = ["causal_conv1d_fn", "causal_conv1d_interface", "causal_conv1d_update", "cpp_functions"]
