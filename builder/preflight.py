"""Compiles a few lines with each compiler, so that one that cannot work is named at once."""

import os
import shlex
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from . import CannotBuild
from .plan import Plan

_CXX20 = "#include <span>\nauto first = []<class T>(std::span<T> all) { return all[0]; };\n"


def check_compilers(plan: Plan) -> None:
    headers = Path(sysconfig.get_path("include"))
    if not (headers / "Python.h").exists():
        raise CannotBuild(
            f"there is no Python.h in {headers}. Install Python's headers: python3-dev on Debian "
            "and Ubuntu, python3-devel on Fedora and RHEL."
        )
    _compile(
        shlex.split(os.environ.get("CXX") or "c++"),
        "probe.cpp",
        "Install g++ 11 or newer, or name a C++20 compiler in CXX.",
    )
    if plan.settings["BACKEND"] == "cuda":
        host = [f"-ccbin={name}"] if (name := os.environ.get("CUDAHOSTCXX")) else []
        _compile(
            [str(plan.settings["GPU_COMPILER"]), *host, *shlex.split(os.getenv("CUDAFLAGS", ""))],
            "probe.cu",
            "Name a g++ that this nvcc supports in CUDAHOSTCXX, or another nvcc in CUDA_HOME.",
        )


def _compile(compiler: list[str], name: str, cure: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_text(_CXX20)
        command = [*compiler, "-std=c++20", "-c", name]
        try:
            subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            said = getattr(error, "stderr", str(error))[:1000]
            raise CannotBuild(f"{compiler[0]} cannot compile C++20. {cure}\n{said}") from None
