"""The short convolutions of transformers' language models, and their packed batches."""

from . import delta_net, inkling, lfm2, qwen4, stack, unknown

__all__ = ["delta_net", "inkling", "lfm2", "qwen4", "stack", "unknown"]
