"""The self-check, and what a user sees when the build and the machine do not match."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import kernels_run, randn

import causal_conv
from causal_conv import __main__ as self_check
from causal_conv._runtime import extension

pytestmark = pytest.mark.not_emulated


def test_the_self_check_passes(device, capsys):
    assert self_check.main(["--device", device]) == 0
    assert capsys.readouterr().out.count(" ok ") == 5


def test_the_self_check_sees_one_wrong_element(monkeypatch, capsys):
    update = causal_conv.causal_conv1d_update

    def faulty(*arguments, **keywords):
        y = update(*arguments, **keywords)
        y[-1, -1] += 1
        return y

    monkeypatch.setattr(causal_conv, "causal_conv1d_update", faulty)
    assert self_check.main(["--device", "cpu"]) == 1
    assert capsys.readouterr().out.count("MISMATCH") == 1


def test_an_unbuilt_checkout_says_what_to_do(tmp_path):
    package = Path(causal_conv.__file__).parent
    shutil.copytree(package, tmp_path / "causal_conv", ignore=shutil.ignore_patterns("*.so"))
    # An editable install's import hook would find the real binary.
    script = (
        "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'ditable' not in str(f)];"
        "import causal_conv"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert "ImportError: causal_conv has no compiled module" in result.stderr
    assert "pip install -e ." in result.stderr


def test_a_cpu_build_warns_once_and_runs_the_reference(gpu, monkeypatch, recwarn):
    x, weight, state = (
        randn(2, 8, 9, device=gpu),
        randn(8, 4, device=gpu),
        torch.zeros(2, 8, 3, device=gpu),
    )
    expected = causal_conv.causal_conv1d_fn(x, weight)
    monkeypatch.setattr(extension, "HAS_GPU_KERNELS", False)
    monkeypatch.setattr(extension, "_warned_of_cpu_build", False)
    with kernels_run() as kernels:
        torch.testing.assert_close(causal_conv.causal_conv1d_fn(x, weight), expected)
        torch.testing.assert_close(causal_conv.causal_conv1d_update(x, state, weight), expected)
    assert kernels == []
    assert ["nvcc" in str(warning.message) for warning in recwarn] == [True]
