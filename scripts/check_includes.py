"""Checks that each C++ file includes only the layers below its own. Takes the folder csrc."""

import os
import re
import sys
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

INCLUDE = re.compile(r'\s*#\s*include\s*(["<])([^">]+)[">]')
TORCH = ("torch/*", "ATen/*", "c10/*")


def allowed(source: Path) -> tuple[str, ...]:
    """Patterns for the headers of ours, and of torch, that this file may include."""
    match source.parts:
        case ["core", *_]:
            return ("core/*",)
        case ["cpu", *_]:
            return ("core/*", "cpu/*")
        case ["ops", *_]:
            return ("core/*", "ops/*", *TORCH)
        case ["gpu", _]:  # a chooser sees only what each family declares
            return ("core/*", "gpu/device/*", "gpu/*/family.cuh")
        case ["gpu", "device", *_]:
            return ("core/*", "gpu/device/*", "emulator/runtime.h")
        case ["gpu", family, *_]:
            return ("core/*", "gpu/device/*", f"gpu/{family}/*")
        case ["module.cpp"]:
            return ("core/*", "cpu/instruction_set.h", "ops/trace.h")
    return ()


def violations(csrc: Path) -> Iterator[str]:
    sources = sorted(p for p in csrc.rglob("*") if p.suffix in (".h", ".cpp", ".cuh", ".cu"))
    if not sources:
        yield f"{csrc} has no C++ files"
    for path in sources:
        patterns = allowed(path.relative_to(csrc))
        for number, line in enumerate(path.read_text().splitlines(), 1):
            if not (include := INCLUDE.match(line)):
                continue
            quoted, header = include[1] == '"', os.path.normpath(include[2])
            if quoted and (path.parent / header).exists():  # the compiler looks there first
                header = os.path.relpath(path.parent / header, csrc)
            is_ruled = quoted or (csrc / header).exists() or any(fnmatch(header, p) for p in TORCH)
            if is_ruled and not any(fnmatch(header, pattern) for pattern in patterns):
                rule = ", ".join(patterns) or "nothing until this script names its layer"
                yield f"{path}:{number}: includes {header}, but may include {rule}"


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "csrc"
    sys.exit("\n".join(violations(folder)) or 0)
