"""Our kernels behind the signatures and slot rules of vLLM and SGLang."""

from . import sglang, vllm

__all__ = ["sglang", "vllm"]
