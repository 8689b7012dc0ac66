"""Runs a stack of causal convolutions chunk by chunk, for many sequences at once."""

from .stream import Stream

__all__ = ["Stream"]
