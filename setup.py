"""Runs CMake. The build itself is defined in CMakeLists.txt."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        # An environment that was never activated still has its tools beside its Python.
        path = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
        cmake, ninja = shutil.which("cmake", path=path), shutil.which("ninja", path=path)
        if not cmake or not ninja:
            raise SystemExit("causal_conv needs CMake and ninja to build: pip install cmake ninja")

        folder = Path(self.build_temp).resolve()
        destination = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        configure = [
            *("-S", str(Path(__file__).resolve().parent), "-B", str(folder), "-G", "Ninja"),
            "--fresh",  # the environment chooses the back end anew at each install
            f"-DCMAKE_MAKE_PROGRAM={ninja}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={destination}",
        ]
        subprocess.run([cmake, *configure], check=True)
        jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count() or 1)
        subprocess.run([cmake, "--build", str(folder), "--parallel", jobs], check=True)


setup(ext_modules=[Extension("causal_conv._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
