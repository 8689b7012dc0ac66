"""What the machine has: GPUs, compilers and torch. Nothing here decides anything."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path
from typing import NamedTuple

Version = tuple[int, int]

PROJECT = Path(__file__).resolve().parents[1]
USUAL_CUDA_HOME, USUAL_ROCM_HOME = Path("/usr/local/cuda"), Path("/opt/rocm")
AMD_DEVICE = Path("/dev/kfd")
HAS_STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")


class Torch(NamedTuple):
    folder: Path
    release: str
    cuda: Version | None
    hip: Version | None


class Nvcc(NamedTuple):
    path: Path
    version: Version
    architectures: list[Version]


def version_in(text: str | None, after: str = "") -> Version | None:
    found = re.search(after + r"(\d+)\.(\d+)", text or "")
    return (int(found[1]), int(found[2])) if found else None


def dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def ask(*command: str | Path, environment: dict[str, str] | None = None) -> str:
    """What a tool prints, or nothing if it is missing or fails."""
    try:
        return subprocess.run(
            command, env=environment, capture_output=True, text=True, check=True
        ).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


def nvidia_gpus() -> list[Version]:
    lines = ask("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader").splitlines()
    return [version for line in lines if (version := version_in(line, "^"))]


def nvidia_driver() -> Version | None:
    """The newest CUDA that the driver runs."""
    return version_in(ask("nvidia-smi"), r"CUDA (?:\w+ )?Version: *")


def amd_gpus(hipcc: Path) -> list[str]:
    for tool in ("rocm_agent_enumerator", "offload-arch"):
        if found := re.findall(r"gfx[1-9][0-9a-f]+", ask(hipcc.resolve().with_name(tool))):
            return found  # gfx000 is the CPU
    return []


@cache
def _search_path_of(python: Path) -> list[str]:
    # pip isolates a build through these two variables.
    outside = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    script = "import sys; print(*sys.path[1:], sep='\\n')"
    return ask(python, "-c", script, environment=outside).splitlines()


def _target_python() -> Path:
    """The Python to install into. pip builds with that one, and uv with a throwaway."""
    own = Path(sys.executable)
    if not any(part.startswith("builds-v") for part in Path(sys.prefix).parts):
        return own
    # uv does not say which it is, so this follows its rule: the active environment, then .venv.
    pythons = [Path(folder, "python3") for folder in os.get_exec_path()]
    first = next((p for p in pythons if p.parent != own.parent and p.exists()), own)
    local = PROJECT / ".venv/bin/python3"
    is_active = (first.parents[1] / "pyvenv.cfg").exists() or os.environ.get("CONDA_PREFIX")
    return first if is_active or not local.exists() else local


def _own_folders() -> list[Path]:
    return [Path(folder) for folder in sys.path]


def installed(file: str) -> Path | None:
    """Finds a file among the user's packages, or else the build's own, and imports nothing."""
    folders = [*map(Path, _search_path_of(_target_python())), *_own_folders()]
    return next((f / file for f in folders if (f / file).exists()), None)


def torch(folder: Path | None = None) -> Torch | None:
    file = folder / "version.py" if folder else installed("torch/version.py")
    if file is None:
        return None
    facts = runpy.run_path(str(file))
    cuda, hip = version_in(facts.get("cuda")), version_in(facts.get("hip"))
    return Torch(file.parent, facts["__version__"], cuda, hip)


def torch_headers(folder: Path) -> Path | None:
    # conda keeps them in the environment's include folder, above lib/python3.N/site-packages.
    places = [above / "include" for above in (folder, *folder.parents[3:4])]
    return next((place for place in places if (place / "torch/csrc/stable").is_dir()), None)


def _tool(name: str, homes: tuple[str, ...], *others: Path | None) -> Path | None:
    named = [Path(os.environ[home], "bin", name) for home in homes if os.environ.get(home)]
    return next((path for path in (*named, *others) if path and path.exists()), None)


def _on_path(name: str) -> Path | None:
    found = shutil.which(name)
    return Path(found) if found else None


def nvcc_at(path: Path | None) -> Nvcc | None:
    version = path and version_in(ask(path, "--version"), "release ")
    if not path or not version:
        return None
    codes = re.findall(r"sm_(\d+)(\d)\b", ask(path, "--list-gpu-code"))
    return Nvcc(path, version, sorted({(int(major), int(minor)) for major, minor in codes}))


def nvcc() -> Nvcc | None:
    others = _on_path("nvcc"), USUAL_CUDA_HOME / "bin/nvcc"
    return nvcc_at(_tool("nvcc", ("CUDA_HOME", "CUDA_PATH"), *others))


def hipcc() -> Path | None:
    # ROCm's wheels put a Python script of this name on PATH, which cannot run in an isolated build.
    wheels = (installed(f"_rocm_sdk_{part}/bin/hipcc") for part in ("devel", "core"))
    others = *wheels, _on_path("hipcc"), USUAL_ROCM_HOME / "bin/hipcc"
    return _tool("hipcc", ("ROCM_HOME", "ROCM_PATH"), *others)


def hip_version(hipcc: Path, architecture: str) -> Version | None:
    command = hipcc, f"--offload-arch={architecture}", "--version"
    return version_in(ask(*command, environment={**os.environ, "HIP_PLATFORM": "amd"}))


def hip_runtime(hipcc: Path, torch_folder: Path) -> Path | None:
    """torch's own copy comes first, since a process must hold only one."""
    home = hipcc.resolve().parents[1]
    folders = [torch_folder / "lib", home / "lib", home / "lib64", *home.glob("lib/*-linux-gnu")]
    folders.append(home.with_name("_rocm_sdk_core") / "lib")
    return next((file for f in folders for file in sorted(f.glob("libamdhip64.so*"))), None)
