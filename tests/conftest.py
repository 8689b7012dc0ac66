import gc
import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--emulator",
        metavar="FOLDER",
        help="run the GPU kernels on the CPU, with the emulator build in FOLDER",
    )
    parser.addoption("--rounds", type=int, default=1, help="thousands of seeded random calls")


def pytest_generate_tests(metafunc):
    if "round_number" in metafunc.fixturenames:
        metafunc.parametrize("round_number", range(metafunc.config.getoption("--rounds")))


def pytest_configure(config):
    if folder := config.getoption("--emulator"):
        (path,) = Path(folder).glob("_C.*.so")
        spec = importlib.util.spec_from_file_location("causal_conv._C", path)
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    # xdist's workers would fight over the cores. Threads that spin nearly double the suite's time.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if hasattr(config, "workerinput"):
        torch.set_num_threads(2)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would search all the libraries that the tests import


def pytest_collection_modifyitems(config, items):
    if config.getoption("--emulator"):
        left_out = [item for item in items if item.get_closest_marker("not_emulated")]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if not item.get_closest_marker("not_emulated")]


DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@pytest.fixture(scope="session", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="session")
def gpu():
    if "cuda" not in DEVICES:
        pytest.skip("needs a GPU")
    return "cuda"


@pytest.fixture(scope="session")
def gpu_kernels(request):
    """The device whose tensors run the GPU kernels: a GPU, or the CPU under the emulator."""
    return "cpu" if request.config.getoption("--emulator") else request.getfixturevalue("gpu")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def without_tf32(monkeypatch):
    # torch.export raises once the newer switch has been set.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
