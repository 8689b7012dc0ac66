"""Runs Python where pyproject.toml's entry points are found, as they are once installed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run_with_entry_points(script, folder, switch):
    """Returns all that the script printed."""
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    info = folder / "causal_conv-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: causal_conv\nVersion: 0\n")
    sections = [
        f"[{group}]\n{name} = {target}\n"
        for group, points in project["entry-points"].items()
        for name, target in points.items()
    ]
    (info / "entry_points.txt").write_text("".join(sections))
    path = os.pathsep.join([str(folder), str(ROOT), *sys.path])
    environment = os.environ | {"PYTHONPATH": path, "CAUSAL_CONV_ENGINES": switch}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr
