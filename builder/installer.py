"""Finds the environment that an isolated build is being installed into.

pip by default builds with that environment's own Python. uv, and pip's venv isolation, build in a
throwaway one and do not name the target: uv even overwrites VIRTUAL_ENV. So this looks at the
command that started the build, which Linux shows under /proc.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

_FLAGS_OF_THE_SEARCH = "system", "no-system", "managed-python", "no-managed-python", "no-config"


class Target(NamedTuple):
    python: Path
    keeps_torch: bool = True  # False where the installer may be about to bring another


class _Installer(NamedTuple):
    program: Path
    command: list[str]
    folder: Path
    environment: dict[str, str]


def target() -> Target:
    prefix = Path(sys.prefix)
    if prefix.name.startswith("pip-build-env-"):
        return _ask_installer(is_uv=False)
    if any(part.startswith("builds-v") for part in prefix.parts):
        return _ask_installer(is_uv=True)
    return Target(Path(sys.executable))


@cache
def _ask_installer(is_uv: bool) -> Target:
    try:
        found = (_target_of_uv if is_uv else _target_of_pip)(_installer())
    except (OSError, argparse.ArgumentError):  # A sandbox may hide /proc.
        found = None
    return found or Target(Path(sys.executable), keeps_torch=False)


def _installer() -> _Installer:
    process = Path("/proc", str(os.getppid()))
    command, variables = (
        os.fsdecode((process / name).read_bytes()).split("\0")[:-1]
        for name in ("cmdline", "environ")
    )
    # The installer has changed these two for the build. It has also entered UV_WORKING_DIR already.
    changed = ("PATH", "VIRTUAL_ENV")
    environment = {k: v for k, v in os.environ.items() if k not in (*changed, "UV_WORKING_DIR")}
    environment |= {k: v for k, _, v in (v.partition("=") for v in variables) if k in changed}
    return _Installer(process / "exe", command, (process / "cwd").resolve(), environment)


def _target_of_pip(pip: _Installer) -> Target | None:
    """pip is run by the target's Python, also with --python."""
    name, path = pip.command[0], pip.environment.get("PATH")
    found = pip.folder / name if "/" in name else shutil.which(name, path=path)
    return Target(Path(found)) if found else None


def _target_of_uv(uv: _Installer) -> Target | None:
    if not uv.program.resolve().name.startswith("uv"):
        return None
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for names in (("--python", "-p"), ("--project",), ("--config-file",)):
        parser.add_argument(*names, nargs="?")
    for name in (*_FLAGS_OF_THE_SEARCH, "active"):
        parser.add_argument(f"--{name}", action="store_true")
    options, others = parser.parse_known_args(uv.command[1:])

    if next((word for word in others if word in ("pip", "add", "run", "tool")), None) == "pip":
        del options.active
        root = _environment_of_uv_pip(uv, vars(options))
        return Target(_python_in(root), keeps_torch="compile" not in others) if root else None
    # `uv sync`, `add` and `run` serve a project, whose lock file decides which torch it will have.
    if options.active and "VIRTUAL_ENV" in uv.environment:
        roots = [uv.folder / uv.environment["VIRTUAL_ENV"]]
    else:
        project = (uv.folder / (options.project or os.environ.get("UV_PROJECT", ""))).resolve()
        name = os.environ.get("UV_PROJECT_ENVIRONMENT") or ".venv"
        roots = [folder / name for folder in (project, *project.parents)]
    pythons = (python for python in map(_python_in, roots) if python.exists())
    return next((Target(python, keeps_torch=False) for python in pythons), None)


def _environment_of_uv_pip(uv: _Installer, options: dict[str, str | bool | None]) -> Path | None:
    """Has uv search again, with the same options, variables and settings files."""
    command = [str(uv.program), "pip", "list", "-v", "--color=never", "--offline", "--no-cache"]
    for name, value in options.items():
        if value:
            command.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
    # RUST_LOG could hide the line that names the environment.
    environment = {k: v for k, v in uv.environment.items() if k != "RUST_LOG"}
    said = subprocess.run(command, cwd=uv.folder, env=environment, capture_output=True).stderr
    found = re.search(r"Using Python \S+ environment at: (.+)", os.fsdecode(said))
    return uv.folder / found[1] if found else None


def _python_in(root: Path) -> Path:
    """The throwaway has the target's version, of which a system's prefix may hold several."""
    versioned = root / f"bin/python{sys.version_info.major}.{sys.version_info.minor}"
    return versioned if versioned.exists() else root / "bin/python3"
