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

from . import installer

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


def amd_gpus(compiler: Path) -> list[str]:
    home = rocm_home(compiler)
    for tool in ("bin/rocm_agent_enumerator", "bin/offload-arch", "lib/llvm/bin/offload-arch"):
        if found := re.findall(r"gfx[1-9][0-9a-f]+", ask(home / tool)):
            return found  # gfx000 is the CPU
    return []


@cache
def _search_path_of(python: Path) -> list[str]:
    # pip isolates a build through these two variables.
    outside = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    script = "import sys; print(*sys.path[1:], sep='\\n')"
    return ask(python, "-c", script, environment=outside).splitlines()


def _own_folders() -> list[Path]:
    return [Path(folder) for folder in sys.path]


def installed(file: str, only_the_builds: bool = False) -> Path | None:
    """Finds a file among the user's packages, or else the build's own, and imports nothing."""
    users = [] if only_the_builds else _search_path_of(installer.target().python)
    folders = [*map(Path, users), *_own_folders()]
    return next((f / file for f in folders if (f / file).exists()), None)


def torch(folder: Path | None = None, only_the_builds: bool = False) -> Torch | None:
    file = folder / "version.py" if folder else installed("torch/version.py", only_the_builds)
    if file is None:
        return None
    facts = runpy.run_path(str(file))
    cuda, hip = version_in(facts.get("cuda")), version_in(facts.get("hip"))
    return Torch(file.parent, facts["__version__"], cuda, hip)


def torch_headers(folder: Path) -> Path | None:
    # conda keeps them in the environment's include folder, above lib/python3.N/site-packages.
    places = [above / "include" for above in (folder, *folder.parents[3:4])]
    return next((place for place in places if (place / "torch/csrc/stable").is_dir()), None)


def _homes(*variables: str) -> list[Path]:
    return [Path(os.environ[name]) for name in variables if os.environ.get(name)]


def _first(*paths: Path | None) -> Path | None:
    return next((path for path in paths if path and path.exists()), None)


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
    named = [home / "bin/nvcc" for home in _homes("CUDA_HOME", "CUDA_PATH")]
    return nvcc_at(_first(*named, _on_path("nvcc"), USUAL_CUDA_HOME / "bin/nvcc"))


def hip_compiler() -> Path | None:
    """hipcc, or in a ROCm without it amdclang++, which AMD has named its successor."""
    files = "bin/hipcc", "bin/amdclang++", "lib/llvm/bin/amdclang++"
    # ROCm's wheels put Python scripts on PATH, which cannot run in an isolated build.
    wheels = [installed(f"_rocm_sdk_{part}") for part in ("devel", "core")]
    homes = [*_homes("ROCM_HOME", "ROCM_PATH"), *filter(None, wheels)]
    return _first(
        *(home / file for home in homes for file in files),
        *map(_on_path, ("hipcc", "amdclang++")),
        *(USUAL_ROCM_HOME / file for file in files),
    )


def rocm_home(compiler: Path) -> Path:
    home = compiler.resolve().parents[1]
    return home.parents[1] if home.match("lib/llvm") else home


def hip_version(compiler: Path, architecture: str) -> Version | None:
    command = compiler, f"--offload-arch={architecture}", "--version"
    said = ask(*command, environment={**os.environ, "HIP_PLATFORM": "amd"})
    if compiler.name == "hipcc" or not said:
        return version_in(said)
    # amdclang++ gives only clang's version.
    header = _first(rocm_home(compiler) / "include/hip/hip_version.h")
    numbers = re.findall(
        r"define HIP_VERSION_(?:MAJOR|MINOR) +(\d+)", header.read_text() if header else ""
    )
    return version_in(".".join(numbers))


def hip_runtime(compiler: Path, torch_folder: Path) -> Path | None:
    """torch's own copy comes first, since a process must hold only one."""
    home = rocm_home(compiler)
    folders = [torch_folder / "lib", home / "lib", home / "lib64", *home.glob("lib/*-linux-gnu")]
    folders.append(home.with_name("_rocm_sdk_core") / "lib")
    return next((file for f in folders for file in sorted(f.glob("libamdhip64.so*"))), None)
