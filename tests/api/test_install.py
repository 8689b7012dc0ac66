"""The self-check, and what a user sees when the build and the machine do not match."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import kernels_run, randn
from support.machines import Machine, tool, write

import causal_conv
from causal_conv import __main__ as self_check
from causal_conv import _diagnosis
from causal_conv._causal import steps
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
    for module in (extension, steps):  # a step reads a copy, to save time
        monkeypatch.setattr(module, "HAS_GPU_KERNELS", False)
    monkeypatch.setattr(extension, "_warned_of_cpu_build", False)
    with kernels_run() as kernels:
        torch.testing.assert_close(causal_conv.causal_conv1d_fn(x, weight), expected)
        torch.testing.assert_close(causal_conv.causal_conv1d_update(x, state, weight), expected)
    assert kernels == []
    assert ["nvcc" in str(warning.message) for warning in recwarn] == [True]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """One on which torch sees no GPU."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(_diagnosis, "AMD_DEVICE", tmp_path / "kfd")
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(self_check, "microseconds", lambda *_: 0.0)
    return Machine(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("torch_cuda", "driver", "advice"),
    [
        ("13.0", "12.4", "download.pytorch.org/whl/cu126"),
        (None, "13.0", "download.pytorch.org/whl/cu130"),
        ("12.8", "13.0", "torch.cuda.init()"),
    ],
)
def test_a_gpu_that_torch_cannot_use_fails_the_self_check(
    machine, monkeypatch, capsys, torch_cuda, driver, advice
):
    machine.nvidia("9.0", cuda=driver)
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    assert self_check.main([]) == 1
    assert advice in capsys.readouterr().out
    assert self_check.main(["--device", "cpu"]) == 0
    machine.set("CUDA_VISIBLE_DEVICES", "")
    assert self_check.main([]) == 0


@pytest.mark.parametrize(
    ("gpu", "driver", "torch_cuda", "upgrades", "index"),
    [
        ("10.0", "12.8", "13.0", True, None),
        ("12.0", "12.9", None, True, "cu130"),
        ("12.0", "13.0", None, False, "cu130"),
        ("8.0", "12.8", None, False, "cu126"),
        ("8.0", "11.8", "13.0", True, None),
        ("7.0", "13.0", None, False, "cu126"),
    ],
)
def test_the_torch_that_is_advised_has_code_for_the_gpu(
    machine, monkeypatch, gpu, driver, torch_cuda, upgrades, index
):
    machine.nvidia(gpu, cuda=driver)
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    advice = _diagnosis.why_the_gpu_is_unusable(None)
    assert ("driver to 580" in advice) == upgrades
    assert (advice.partition("/whl/")[2] or None) == index


def test_an_amd_gpu_needs_torch_for_rocm(machine, capsys):
    write(_diagnosis.AMD_DEVICE)
    assert self_check.main([]) == 1
    assert "built without ROCm" in capsys.readouterr().out


def test_a_drivers_tool_alone_is_no_gpu(machine, capsys):
    tool(machine.bin / "nvidia-smi", "echo No devices were found; exit 6")
    assert self_check.main([]) == 0
    assert self_check.main(["--device", "cuda"]) == 1
    tool(machine.bin / "nvidia-smi", "echo Driver/library version mismatch; exit 18")
    assert self_check.main([]) == 1
    assert "Restart the machine" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("built", "hip", "wanted"), [("cpu", None, "cuda"), ("cuda", "7.1", "hip")]
)
def test_a_build_without_this_gpus_kernels_fails_the_self_check(
    monkeypatch, capsys, built, hip, wanted
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(extension._C, "backend", built)
    assert self_check.main([]) == 1
    assert f"CAUSAL_CONV_BACKEND={wanted} pip install" in capsys.readouterr().out


def test_a_second_hip_runtime_is_refused(monkeypatch):
    monkeypatch.setattr(extension._C, "backend", "hip")
    monkeypatch.setattr(extension._C, "compiler", "GNU 12.2.0 hipcc 6.4")
    monkeypatch.setattr(torch.version, "hip", "6.2.41133")
    extension._expect_one_hip_runtime()
    monkeypatch.setattr(torch.version, "hip", "7.0.51831")
    with pytest.raises(ImportError, match=r"ROCm 6\.4, and this torch with ROCm 7\.0"):
        extension._expect_one_hip_runtime()
