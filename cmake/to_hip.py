"""Usage: to_hip.py TORCH SOURCES DESTINATION. Writes SOURCES, in HIP, as DESTINATION/gpu."""

import filecmp
import importlib
import shutil
import sys
import tempfile
from pathlib import Path


def main(torch: Path, sources: Path, destination: Path) -> None:
    # An isolated build cannot import torch, and its hipify needs none of the rest.
    sys.path.append(str(torch / "utils"))
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(shutil.copytree(sources, Path(scratch, "gpu")))
        importlib.import_module("hipify.hipify_python").hipify(
            project_directory=scratch,
            output_directory=scratch,
            header_include_dirs=[scratch],
            includes=[str(copy / "*")],
            extra_files=[str(path) for path in copy.rglob("*.cu*")],
            show_progress=False,
            is_pytorch_extension=True,
            hipify_extra_files_only=True,
        )
        shutil.copytree(copy, destination / "gpu", copy_function=copy_if_new, dirs_exist_ok=True)


def copy_if_new(source: str, destination: str) -> None:
    if not Path(destination).exists() or not filecmp.cmp(source, destination, shallow=False):
        shutil.copyfile(source, destination)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
