"""The entry points that vLLM and SGLang call in each of their processes.

They lie outside `causal_conv`, so that a server that has not asked for it never loads it.
"""

import importlib
import os


def _install_if_asked(engine: str) -> None:
    if os.environ.get("CAUSAL_CONV_ENGINES") == "1":
        importlib.import_module(f"causal_conv.engines.{engine}").install()


def vllm() -> None:
    _install_if_asked("vllm")


def sglang() -> None:
    _install_if_asked("sglang")
