"""Usage: hipify.py SOURCES DESTINATION. Writes SOURCES, translated to HIP, as DESTINATION/gpu."""

import shutil
import sys
from pathlib import Path

from torch.utils.hipify import hipify_python


def main(sources: Path, destination: Path) -> None:
    shutil.rmtree(destination, ignore_errors=True)
    copy = Path(shutil.copytree(sources, destination / "gpu"))
    hipify_python.hipify(
        project_directory=str(destination),
        output_directory=str(destination),
        header_include_dirs=[str(destination)],
        includes=[str(copy / "*")],
        extra_files=[str(path) for path in copy.rglob("*.cu*")],
        show_progress=False,
        is_pytorch_extension=True,
        hipify_extra_files_only=True,
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
