"""What will be built, with what, and against which torch. Every refusal comes before compiling.

`python -m builder.plan` prints it for a CMake that was started by hand.
"""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

from . import CannotBuild, installer, machine, toolchains
from .machine import Torch, dotted
from .toolchains import Missing, Settings

OLDEST_TORCH = (2, 11)
_TORCH = f"torch>={dotted(OLDEST_TORCH)}"


@dataclass
class Plan:
    settings: Settings = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # what a user would not have expected
    missing: list[Missing] = field(default_factory=list)  # while any is, the settings are partial

    def complete(self) -> "Plan":
        if self.missing:
            raise self.missing[0]
        return self

    def summary(self) -> str:
        target = [self.settings["BACKEND"], *self.settings.get("GPU_ARCHITECTURES", [])]  # type: ignore[misc]
        lines = [*self.notes, f"building for {' '.join(map(str, target))}"]
        return "\n".join(f"causal_conv: {line}" for line in lines)

    def as_cmake(self) -> str:
        lists = {k: v if isinstance(v, list) else [str(v)] for k, v in self.settings.items()}
        return "".join(f"set({name} [[{';'.join(values)}]])\n" for name, values in lists.items())


def make_plan(editable: bool, torch_folder: Path | None = None) -> Plan:
    if sys.platform == "win32":
        raise CannotBuild("Windows is not supported. Install it under WSL 2, where GPUs work too.")
    plan = Plan()
    torch = machine.torch(torch_folder)
    if torch and _is_too_old(torch) and not installer.target().keeps_torch:
        torch = machine.torch(torch_folder, only_the_builds=True)
    if torch is None:
        plan.missing.append(Missing("the build needs torch's headers", _TORCH))
    else:
        plan.settings |= {"TORCH_ROOT": torch.folder, "TORCH_INCLUDE": _headers_of(torch)}
    backend = os.environ.get("CAUSAL_CONV_BACKEND") or _default_backend(editable, torch, plan.notes)
    plan.settings["BACKEND"] = backend
    if backend == "cuda":
        try:
            plan.settings |= toolchains.cuda(torch, plan.notes.append)
        except Missing as missing:
            plan.missing.append(missing)
    elif backend == "hip":
        plan.settings |= toolchains.hip(torch) if torch else {}
    elif backend not in ("cpu", "emulator"):
        raise CannotBuild(f"CAUSAL_CONV_BACKEND must be cuda, hip or cpu, got {backend!r}.")
    return plan


def _is_too_old(torch: Torch) -> bool:
    return (machine.version_in(torch.release) or OLDEST_TORCH) < OLDEST_TORCH


def _headers_of(torch: Torch) -> Path:
    # Left to itself, pip would now replace this torch by one that may not run on the user's GPU.
    if _is_too_old(torch):
        raise CannotBuild(
            f"it needs {_TORCH}, and {torch.folder} is {torch.release}. Nothing was changed. "
            "Upgrade torch to a build for your GPU and driver first, with the command from "
            "https://pytorch.org/get-started/locally, and install again."
        )
    headers = machine.torch_headers(torch.folder)
    if headers is None:
        raise CannotBuild(f"{torch.folder} lacks its C++ headers. Install torch again, whole.")
    return headers


def _default_backend(editable: bool, torch: Torch | None, notes: list[str]) -> str:
    """An editable install serves this machine. Any other may be an image for another one."""
    amd = machine.hip_compiler()
    is_rocm = bool(torch and torch.hip)
    if not is_rocm and (toolchains.listed_nvidia_gpus() or machine.nvidia_gpus()):
        return "cuda"
    has_amd_gpu = machine.amd_gpus(amd) if amd else is_rocm and machine.AMD_DEVICE.exists()
    if toolchains.listed_amd_gpus() or has_amd_gpu:
        return "hip"
    if not editable and not is_rocm and machine.nvcc():
        return "cuda"
    if not editable and amd:
        return "hip"
    notes.append(
        f"no GPU {'' if editable else 'and no GPU compiler '}was found. For GPU kernels all the "
        "same, name the GPUs in TORCH_CUDA_ARCH_LIST or PYTORCH_ROCM_ARCH"
    )
    return "cpu"


if __name__ == "__main__":
    _plan = make_plan(False, Path(sys.argv[1]) if sys.argv[1:] else None).complete()
    print(_plan.summary(), file=sys.stderr)
    print(_plan.as_cmake())
