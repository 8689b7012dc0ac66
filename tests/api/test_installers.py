"""Which torch the build finds under the real uv and pip. It stops there, and fetches nothing."""

import os
import shlex
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from support.machines import torch_in, write

pytestmark = pytest.mark.not_emulated

BACKEND = """
import sys
sys.path.insert(0, {root!r})
from builder.plan import make_plan

def get_requires_for_build_wheel(config_settings=None):
    raise SystemExit(f"found <{{make_plan(False).settings.get('TORCH_ROOT')}}>")

get_requires_for_build_editable = get_requires_for_build_wheel
"""
CLONE = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
[project]
name = "clone"
version = "0"
"""
PROJECT = """
[project]
name = "project"
version = "0"
requires-python = ">=3.10"
dependencies = ["clone"]
[tool.uv.sources]
clone = { path = "../clone" }
"""


def environment(folder, release):
    """Returns the folder of its torch."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "posix_prefix", vars={"base": folder}))
    return torch_in(site, release) if release else None


@pytest.fixture
def run(tmp_path):
    """Gives a function that runs a command in `work`, beside the clone, and returns its output.

    The clone's own .venv and the first Python on PATH both have a torch that is too old.
    """
    write(tmp_path / "clone/pyproject.toml", CLONE)
    write(tmp_path / "clone/backend.py", BACKEND.format(root=str(Path(__file__).parents[2])))
    (tmp_path / "work/below").mkdir(parents=True)
    for decoy in ("clone/.venv", "decoy"):
        environment(tmp_path / decoy, "2.6.0")
    variables = {
        "PATH": f"{tmp_path}/decoy/bin:{os.defpath}",
        "HOME": str(tmp_path),
        "TMPDIR": str(tmp_path),
        "CAUSAL_CONV_BACKEND": "cpu",
        "UV_OFFLINE": "1",
        "PIP_NO_INDEX": "1",
    }

    def run_in_shell(command):
        result = subprocess.run(
            command,
            shell=True,
            cwd=tmp_path / "work",
            env=variables,
            capture_output=True,
            text=True,
        )
        return " ".join((result.stdout + result.stderr).split())

    return run_in_shell


@pytest.fixture
def uv(run):
    module = pytest.importorskip("uv")
    define = f'uv() {{ {shlex.quote(module.find_uv_bin())} "$@"; }}'
    return lambda command: run(f"{define}; {command}")


@pytest.mark.parametrize(
    ("target", "command"),
    [
        ("my env", "uv pip install --python 'my env/bin/python' ../clone"),
        ("env", "uv pip install -e ../clone -p env"),
        ("env", "VIRTUAL_ENV=../decoy uv -q --color never pip install --python=env ../clone"),
        ("env", "UV_PYTHON=$PWD/env/bin/python uv pip install ../clone"),
        ("env", "VIRTUAL_ENV=$PWD/env uv pip install ../clone"),
        ("env", ". env/bin/activate; cd ../clone; uv pip install ."),
        ("env", "CONDA_PREFIX=$PWD/env CONDA_DEFAULT_ENV=env uv pip install ../clone"),
        ("env", "printf '[pip]\\npython = \"env\"' >uv.toml; uv pip install ../clone"),
        ("env", "printf '[pip]\\npython = \"env\"' >f; uv pip install --config-file f ../clone"),
        ("env", "echo ../clone >list.txt; uv pip sync -p env list.txt"),
        (".venv", "RUST_LOG=off uv pip install ../clone"),
        (".venv", "cd below; uv pip install ../../clone"),
        (".venv", "cd ..; uv --directory work pip install ../clone"),
        (".venv", "cd ..; UV_WORKING_DIR=work uv pip install ../clone"),
    ],
)
def test_uv_pip_finds_the_torch_of_its_target(uv, tmp_path, target, command):
    torch = environment(tmp_path / "work" / target, "2.13.0")
    assert f"found <{torch}>" in uv(command)


def test_python_m_uv_installs_into_that_python(uv, tmp_path):
    torch = environment(tmp_path / "work/env", "2.13.0")
    module = sys.modules["uv"]
    (torch.parent / "uv").symlink_to(Path(module.__file__).parent)
    (tmp_path / "work/env/bin/uv").symlink_to(module.find_uv_bin())
    assert f"found <{torch}>" in uv("env/bin/python -m uv pip install ../clone")


@pytest.mark.parametrize("how", ["uv pip install --system", "UV_SYSTEM_PYTHON=1 uv pip install"])
def test_uv_pip_finds_the_torch_of_the_system(uv, tmp_path, how):
    """The Python outside any environment finds this one among its user's packages."""
    environment(tmp_path / "work/.venv", "2.6.0")
    site = sysconfig.get_path("purelib", "posix_user", vars={"userbase": tmp_path / ".local"})
    torch, system = torch_in(Path(site)), Path(sys.base_prefix, "bin")
    command = f"export PATH={shlex.quote(str(system))}; {how} --break-system-packages ../clone"
    assert f"found <{torch}>" in uv(command)


@pytest.mark.parametrize(
    ("release", "outcome"), [("2.9.1", "is 2.9.1. Nothing was changed"), (None, "found <None>")]
)
def test_uv_pip_takes_no_other_torch(uv, tmp_path, release, outcome):
    environment(tmp_path / "work/.venv", release)
    assert outcome in uv("uv pip install ../clone")


@pytest.mark.parametrize(
    ("target", "release", "command"),
    [
        (".venv", "2.13.0", "VIRTUAL_ENV=../decoy uv sync"),
        (".venv", "2.13.0", "cd below; uv run pip --python ../decoy"),
        (".venv", "2.13.0", "cd ..; uv sync --project work"),
        ("env", "2.13.0", "UV_PROJECT_ENVIRONMENT=env uv sync"),
        ("env", "2.13.0", "VIRTUAL_ENV=$PWD/env uv sync --active"),
        (".venv", "2.9.1", "uv sync"),
    ],
)
def test_a_project_lends_its_torch_unless_that_is_too_old(uv, tmp_path, target, release, command):
    write(tmp_path / "work/pyproject.toml", PROJECT)
    torch = environment(tmp_path / "work" / target, release)
    assert f"found <{torch if release == '2.13.0' else None}>" in uv(command)


@pytest.mark.parametrize(
    ("command", "isolation"),
    [
        ("env/bin/python -m pip", ""),
        ("env/bin/python -m pip", "--use-feature=venv-isolation"),
        (". env/bin/activate; python -m pip", "--use-feature=venv-isolation"),
    ],
)
def test_pip_finds_the_torch_of_its_python(run, tmp_path, command, isolation):
    pip = pytest.importorskip("pip", minversion="26.3" if isolation else None)
    torch = environment(tmp_path / "work/env", "2.13.0")
    (torch.parent / "pip").symlink_to(Path(pip.__file__).parent)
    assert f"found <{torch}>" in run(f"{command} install {isolation} ../clone")
