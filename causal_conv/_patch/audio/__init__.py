"""Audio codecs: stacks of dense, dilated and transposed 1-D convolutions."""

from . import seanet, snake  # noqa: F401
