"""Chooses a GPU compiler that suits the driver and torch, and what it is to compile for."""

import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from . import CannotBuild, architectures, machine
from .machine import Nvcc, Torch, dotted

Settings = dict[str, str | Path | list[str]]  # variables for CMakeLists.txt

OLDEST_NVCC = (12, 3)
# NVIDIA's wheels hold nvcc from CUDA 13 on, and every driver for CUDA 13 runs 13.0's code.
NVCC_WHEELS = "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*"
_WHEELS_VERSION, _WHEELS_NVCC = (13, 0), "nvidia/cu13/bin/nvcc"
KEPT_TOOLKIT = machine.PROJECT / "build/cuda-13.0"


class Missing(CannotBuild):
    """An installer that isolates the build can fetch `requirement`. Otherwise the user must."""

    def __init__(self, reason: str, requirement: str) -> None:
        super().__init__(f'{reason}. Run `pip install "{requirement}"`, and install again.')
        self.requirement = requirement


def listed_nvidia_gpus() -> str:
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    return "" if listed == "native" else listed


def listed_amd_gpus() -> list[str]:
    return re.findall(r"[^\s;,]+", os.environ.get("PYTORCH_ROCM_ARCH", ""))


def cuda(torch: Torch | None, note: Callable[[str], None]) -> Settings:
    present = [architectures.Architecture(version) for version in machine.nvidia_gpus()]
    wanted = architectures.parse(listed_nvidia_gpus()) or present
    nvcc = _choose_nvcc(torch, note)
    chosen = architectures.within_reach(wanted or architectures.portable(nvcc), nvcc, note)
    return {
        "GPU_COMPILER": nvcc.path,
        "GPU_ARCHITECTURES": [str(architecture) for architecture in chosen],
        "GPU_CODE_FLAGS": [flag for architecture in chosen for flag in architecture.flags()],
    }


def _choose_nvcc(torch: Torch | None, note: Callable[[str], None]) -> Nvcc:
    nvcc, driver = machine.nvcc(), machine.nvidia_driver()
    if nvcc is None:
        reason = "there is no nvcc on PATH or in CUDA_HOME"
    elif nvcc.version < OLDEST_NVCC:
        reason = f"{nvcc.path} is {dotted(nvcc.version)}, and {dotted(OLDEST_NVCC)} is the oldest"
    elif driver and nvcc.version[0] > driver[0]:
        reason = f"{nvcc.path} is for CUDA {dotted(nvcc.version)}, too new for the driver"
    else:
        return nvcc

    # Without a driver to ask, torch's own CUDA tells what the driver will be able to run.
    limit = driver or (torch and torch.cuda)
    if limit and limit < _WHEELS_VERSION:
        raise CannotBuild(
            f"{reason}. NVIDIA's nvcc on PyPI needs a driver for CUDA 13 (580 or newer), and "
            f"{'the driver' if driver else 'torch'} is for CUDA {dotted(limit)}. Point CUDA_HOME "
            f"at an nvcc from {dotted(OLDEST_NVCC)} to 12.9, such as that of `conda install -c "
            "conda-forge cuda-nvcc=12.9`, or set CAUSAL_CONV_BACKEND=cpu."
        )
    fetched = _nvcc_from_wheels()
    if fetched is None:
        raise Missing(reason, NVCC_WHEELS)
    note(f"{reason}, so NVIDIA's from PyPI is used")
    return fetched


def _nvcc_from_wheels() -> Nvcc | None:
    """Keeps a copy, since an isolated build's packages move, which would recompile everything."""
    if not KEPT_TOOLKIT.exists() and (found := machine.installed(_WHEELS_NVCC)):
        partial = KEPT_TOOLKIT.with_name("cuda-partial")
        shutil.rmtree(partial, ignore_errors=True)
        # The folder may hold torch's gigabytes of libraries too.
        unneeded = shutil.ignore_patterns("libcu[bfrsp]*", "libnv[rJjps]*.so*")
        shutil.copytree(found.parents[1], partial, ignore=unneeded)
        (partial / "lib64").symlink_to("lib")  # where nvcc and CMake look
        partial.rename(KEPT_TOOLKIT)
    return machine.nvcc_at(KEPT_TOOLKIT / "bin/nvcc")


def hip(torch: Torch) -> Settings:
    compiler = machine.hip_compiler()
    if compiler is None:
        raise CannotBuild(
            "there is no hipcc or amdclang++ on PATH, in ROCM_PATH or among Python's packages. "
            "Install ROCm in the release that torch was built for, or set CAUSAL_CONV_BACKEND=cpu."
        )
    chosen = list(dict.fromkeys(listed_amd_gpus() or machine.amd_gpus(compiler)))
    if not chosen:
        raise CannotBuild(
            "no AMD GPU was found to build for. Name one in PYTORCH_ROCM_ARCH, such as gfx90a or "
            "gfx942, or set CAUSAL_CONV_BACKEND=cpu."
        )
    version = machine.hip_version(compiler, chosen[0])
    runtime = machine.hip_runtime(compiler, torch.folder)
    if version is None or runtime is None:
        fault = (
            "fails to run, or lacks HIP's headers"
            if version is None
            else "has no libamdhip64 beside it"
        )
        raise CannotBuild(f"{compiler} {fault}. Point ROCM_PATH at a whole installation of ROCm.")
    if torch.hip and torch.hip[0] != version[0]:
        raise CannotBuild(
            f"{compiler} is for ROCm {dotted(version)} and torch for {dotted(torch.hip)}, and a "
            f"process cannot hold both runtimes. Point ROCM_PATH at ROCm {torch.hip[0]}, or "
            f"install torch for ROCm {version[0]}."
        )
    return {
        "GPU_COMPILER": compiler,
        "GPU_COMPILER_VERSION": dotted(version),
        "GPU_ARCHITECTURES": chosen,
        "GPU_CODE_FLAGS": [f"--offload-arch={name}" for name in chosen] + _hip_paths(compiler),
        "HIP_RUNTIME": runtime,
    }


def _hip_paths(compiler: Path) -> list[str]:
    """hipcc finds ROCm's headers and device libraries itself, and amdclang++ must be told."""
    if compiler.name == "hipcc":
        return []
    home = machine.rocm_home(compiler)
    libraries = [f"--hip-device-lib-path={path}" for path in home.glob("lib/*/amdgcn/bitcode")]
    return ["-D__HIP_PLATFORM_AMD__", f"--hip-path={home}", *libraries]
