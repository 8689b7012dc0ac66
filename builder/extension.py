"""setuptools' `build_ext`, as a run of CMake in a folder that outlives the install."""

import os
import re
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

from setuptools import Extension
from setuptools.command.build_ext import build_ext

from . import CannotBuild, tell
from .machine import PROJECT
from .plan import Plan, make_plan
from .preflight import check_compilers

# CMake reads these once for a build folder.
_READ_ONCE = ("CXX", "CXXFLAGS", "CUDAHOSTCXX", "CUDAFLAGS", "LDFLAGS")


class CMakeBuild(build_ext):
    def run(self) -> None:
        self.plan = make_plan(editable=self.editable_mode or bool(self.inplace)).complete()
        super().run()

    def build_extension(self, ext: Extension) -> None:
        tell(self.plan.summary())
        destination = Path(self.get_ext_fullpath(ext.name))
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(build(self.plan), destination)


def build(plan: Plan) -> Path:
    """Compiles what has changed since the last build with these compilers. Returns the module."""
    # An environment that was never activated still has its tools beside its Python.
    path = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
    cmake, ninja = shutil.which("cmake", path=path), shutil.which("ninja", path=path)
    if not cmake or not ninja:
        raise CannotBuild("the build needs CMake and ninja. Run `pip install cmake ninja`.")
    jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count() or 1)
    if not jobs.isdecimal():
        raise CannotBuild(f"MAX_JOBS must be a count of compilers to run at once, got {jobs!r}.")
    check_compilers(plan)

    identity = [PROJECT, plan.settings.get("GPU_COMPILER"), *map(os.environ.get, _READ_ONCE)]
    folder = PROJECT / f"build/{plan.settings['BACKEND']}-{zlib.crc32(str(identity).encode()):08x}"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "plan.cmake").write_text(plan.as_cmake())
    _run(
        *(cmake, "-S", str(PROJECT), "-B", str(folder), "-G", "Ninja"),
        "-U*Python*",  # an isolated build's Python is gone by the next one
        f"-DCAUSAL_CONV_PLAN={folder / 'plan.cmake'}",
        f"-DCAUSAL_CONV_WERROR={os.environ.get('CAUSAL_CONV_WERROR', 'OFF')}",
        f"-DCMAKE_MAKE_PROGRAM={ninja}",
        f"-DPython_EXECUTABLE={sys.executable}",
    )
    _run(cmake, "--build", str(folder), "--parallel", jobs)
    return folder / "_C.abi3.so"


def _run(*command: str) -> None:
    environment = {**os.environ, "NINJA_STATUS": "[%f/%t, %e s] "}
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in process.stdout or ():
            if step := re.match(r"\[(\d+/\d+), (\d+)\.\d+ s\] .*?([^/ ]*/?[^/ ]+)$", line.strip()):
                tell(f"causal_conv: {step[1]} after {step[2]} s, {step[3]}", end=" ")
            else:
                print(line, end="", file=sys.stderr, flush=True)
    if process.returncode:
        raise CannotBuild(
            "the build failed; the first error above says why. If a compiler was killed, memory "
            "ran out: set MAX_JOBS lower. What was compiled is kept for the next try."
        )
