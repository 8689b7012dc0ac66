"""Adapters for diffusers' video and image VAEs, which pass channels-last tensors along."""

from . import hunyuan, ltx, wan  # noqa: F401
