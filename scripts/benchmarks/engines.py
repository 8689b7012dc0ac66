"""Loads the convolution of vLLM or SGLang without the rest of its engine.

Each is one file of Triton kernels, in the first of the folders of unpacked wheels that
CAUSAL_CONV_ENGINE_SOURCES lists, or else in the installed package. With TRITON_INTERPRET=1 the
kernels run on the CPU.
"""

import builtins
import importlib.metadata
import importlib.util
import os
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

FILES = {
    "vllm": "vllm/model_executor/layers/mamba/ops/causal_conv1d.py",
    "sglang": "sglang/kernels/ops/mamba/causal_conv1d_triton.py",
}


def listed_folders() -> list[Path]:
    listed = os.environ.get("CAUSAL_CONV_ENGINE_SOURCES", "")
    return [Path(folder) for folder in listed.split(os.pathsep) if folder]


def folder(engine: str) -> Path | None:
    """The folder that holds the engine's package. Without Triton, it is as good as absent."""
    if importlib.util.find_spec("triton") is None:
        return None
    folders = [*listed_folders(), *map(Path, sys.path)]
    return next((path.resolve() for path in folders if (path / FILES[engine]).is_file()), None)


def version(engine: str) -> str:
    found = importlib.metadata.distributions(name=engine, path=[str(folder(engine))])
    return next((distribution.version for distribution in found), "")


def has_dependent_launch() -> bool:
    """Both engines let a kernel start before the last one has ended, from Hopper on."""
    if os.environ.get("TRITON_INTERPRET") == "1" or torch.version.hip:
        return False
    return torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0)


class TritonOp:
    """In place of SGLang's dispatcher, which picks another back end only on one AMD card."""

    forward_triton: Any

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.forward_triton(*arguments, **options)


def stubs() -> SimpleNamespace:
    """Every name that the two files import from their engines."""
    triton = importlib.import_module("triton")
    return SimpleNamespace(
        # vLLM
        triton=triton,
        tl=triton.language,
        current_platform=SimpleNamespace(
            is_arch_support_pdl=cache(has_dependent_launch), is_cpu=lambda: False
        ),
        NULL_BLOCK_ID=0,
        PAD_SLOT_ID=-1,
        # SGLang
        BaseFusedOp=TritonOp,
        is_arch_support_pdl=cache(has_dependent_launch),
        is_batch_invariant_mode_enabled=lambda: False,
        CapabilityRequirement=SimpleNamespace(HIP="hip"),
        KernelBackend=SimpleNamespace(FLYDSL="flydsl", TRITON="triton"),
    )


@cache
def load(engine: str) -> Any:
    """The module with the `causal_conv1d_fn` and `causal_conv1d_update` of "vllm" or "sglang".

    It is None if that engine is absent.
    """
    if (root := folder(engine)) is None:
        return None

    def import_or_stub(name: str, *arguments: Any) -> Any:
        return stubs() if name.partition(".")[0] == engine else __import__(name, *arguments)

    spec: Any = importlib.util.spec_from_file_location(f"{engine}_conv", root / FILES[engine])
    module = importlib.util.module_from_spec(spec)
    # The module gets an import statement of its own, so no stub ever enters sys.modules.
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": import_or_stub}
    spec.loader.exec_module(module)
    return module


def vllm_metadata(lengths: list[int], device: torch.device | str) -> SimpleNamespace:
    """The sequence and the chunk that each block of vLLM's prefill takes.

    The engine works this out once a step. A call without it waits for the GPU.
    """
    chunk = 8
    blocks = [(i, j) for i, length in enumerate(lengths) for j in range(-(-length // chunk))]
    table = torch.tensor(blocks, dtype=torch.int32, device=device).reshape(-1, 2)
    pointers = {"batch_ptr": table[:, 0].clone(), "token_chunk_offset_ptr": table[:, 1].clone()}
    # The kernel's launch looks the lists up, but uses them only where the pointers are missing.
    lists = {"mlist": None, "offsetlist": None, "mlist_len": len(blocks)}
    return SimpleNamespace(nums_dict={chunk: {"tot": len(blocks), **lists, **pointers}}, **pointers)
