"""Finds a GPU that torch or this build cannot use, and says why and what to type."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import torch

from ._causal.functions import causal_conv1d_fn
from ._runtime.extension import _C, REINSTALL_FLAGS

AMD_DEVICE = Path("/dev/kfd")
_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def why_the_gpu_is_unusable(device: torch.device | None) -> str | None:
    """None if the GPU works, or if there is none and no `device` was asked for."""
    if torch.cuda.is_available():
        return _fault_of_the_build(device or torch.device("cuda"))
    is_hidden = any(os.environ.get(name) in ("", "-1") for name in _VISIBILITY)
    reason = None if is_hidden else _fault_of_torch_on_nvidia() or _fault_of_torch_on_amd()
    return reason or (f"There is no {device}: torch sees no GPU." if device else None)


def _fault_of_the_build(device: torch.device) -> str | None:
    backend = "hip" if torch.version.hip else "cuda"
    if (device.index or 0) >= torch.cuda.device_count():
        return f"There is no {device}: torch sees {torch.cuda.device_count()} GPU(s)."
    if _C.backend != backend:
        return (
            f"This build has no {backend} kernels for the GPU that torch sees. In the clone:\n"
            f"  CAUSAL_CONV_BACKEND={backend} pip install {REINSTALL_FLAGS} -e ."
        )
    try:
        x = torch.ones(1, 1, 1, device=device)
    except RuntimeError as error:
        return f"torch itself cannot run on this GPU: {error}\n{_install_torch('this GPU')}"
    try:
        causal_conv1d_fn(x, x[0]).item()
    except RuntimeError as error:
        return str(error)  # a failed launch names its own cure
    return None


def _fault_of_torch_on_nvidia() -> str | None:
    if not shutil.which("nvidia-smi"):
        return None
    tool = subprocess.run("nvidia-smi", stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if "mismatch" in tool.stdout:
        return "NVIDIA's driver was updated while the former one was loaded. Restart the machine."
    driver = re.search(r"CUDA (?:\w+ )?Version: *(\d+)\.(\d+)", tool.stdout)
    if tool.returncode or not driver:  # login nodes and images have the tool without a GPU
        return None
    found = f"This machine has an NVIDIA GPU, with a driver for CUDA {driver[1]}.{driver[2]}"
    if torch.version.cuda and int(torch.version.cuda.partition(".")[0]) <= int(driver[1]):
        return f"{found}, but torch does not see it. {_see_why()}"
    built_for = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    return f"{found}, but torch is built {built_for}.\n{_cure_on_nvidia(int(driver[1]))}"


def _cure_on_nvidia(driver: int) -> str:
    """torch for CUDA 12 has code up to Hopper, and torch for CUDA 13 from Turing on."""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, text=True).stdout
    capabilities = [float(text) for text in re.findall(r"^\d+\.\d", listed, re.MULTILINE)]
    needs_12 = any(capability < 7.5 for capability in capabilities)
    needs_13 = any(capability >= 10 for capability in capabilities)
    wanted = 12 if (needs_12 or driver == 12) and not needs_13 else max(driver, 13)
    steps = []
    if driver < wanted:
        steps.append(
            "Upgrade NVIDIA's driver to 580 or newer: no torch for this one serves the GPU."
        )
    if not (torch.version.cuda or "").startswith(f"{wanted}."):
        steps.append(_install_torch(f"CUDA {wanted}"))
    return "\n".join(steps)


def _fault_of_torch_on_amd() -> str | None:
    if not AMD_DEVICE.exists():
        return None
    found = "This machine has an AMD GPU"
    if not torch.version.hip:
        return f"{found}, but torch is built without ROCm.\n{_install_torch('ROCm')}"
    if not os.access(AMD_DEVICE, os.R_OK | os.W_OK):
        return (
            f"{found}, but this user may not open {AMD_DEVICE}. Run this, and log in again:\n"
            "  sudo usermod -aG render,video $USER"
        )
    return f"{found}, but torch does not see it. {_see_why()}"


def _install_torch(target: str) -> str:
    index = {"CUDA 12": "cu126", "CUDA 13": "cu130"}.get(target)
    if index is None:
        return f"Install torch for {target}, by https://pytorch.org/get-started/locally"
    return (
        f"Install torch for {target}:\n"
        f"  pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/{index}"
    )


def _see_why() -> str:
    limits = "".join(
        f"{name} is {os.environ[name]!r}. " for name in _VISIBILITY if name in os.environ
    )
    return f'{limits}For its reason:\n  python -c "import torch; torch.cuda.init()"'
