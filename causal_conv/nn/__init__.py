"""Modules that run on our kernels."""

from ._causal import CausalConv1d

__all__ = ["CausalConv1d"]
