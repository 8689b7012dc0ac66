"""What the build decides on a machine, whose tools are stand-ins."""

import shutil
import sys
from pathlib import Path

import pytest
from support.machines import Machine, tool, write

# The checkout stays off the path, where it would hide an installed causal_conv.
with pytest.MonkeyPatch.context() as _patch:
    _patch.syspath_prepend(Path(__file__).parents[2])
    from builder import CannotBuild, backend, extension, preflight, toolchains
    from builder import machine as facts
    from builder.plan import make_plan

pytestmark = pytest.mark.not_emulated


@pytest.fixture
def bare(tmp_path, monkeypatch):
    """A machine without torch, GPUs or compilers, and an isolated build on it."""
    machine = Machine(tmp_path, monkeypatch)
    monkeypatch.setattr(sys, "executable", str(machine.python()))
    monkeypatch.setattr(facts, "_own_folders", lambda: [tmp_path / "isolated"])
    for name in ("USUAL_CUDA_HOME", "USUAL_ROCM_HOME", "AMD_DEVICE", "PROJECT"):
        monkeypatch.setattr(facts, name, tmp_path / name)
    monkeypatch.setattr(toolchains, "KEPT_TOOLKIT", tmp_path / "build/cuda")
    return machine


@pytest.fixture
def machine(bare):
    bare.torch(cuda="13.0")
    return bare


def target(editable=True):
    return make_plan(editable).complete().summary().rpartition("building for ")[2]


def refusal():
    with pytest.raises(CannotBuild) as error:
        make_plan(True).complete()
    return str(error.value)


def test_torch_is_fetched_only_where_there_is_none(bare):
    assert backend.get_requires_for_build_editable() == ["torch>=2.11"]
    assert 'pip install "torch>=2.11"' in refusal()
    fetched = bare.torch(site=bare.root / "isolated")
    assert make_plan(True).settings["TORCH_ROOT"] == fetched
    installed = bare.torch()
    assert make_plan(True).settings["TORCH_ROOT"] == installed
    assert backend.get_requires_for_build_wheel() == []


def test_an_old_torch_is_not_replaced(bare):
    bare.torch("2.9.1+cu126", cuda="12.6")
    with pytest.raises(CannotBuild, match=r"is 2\.9\.1\+cu126\. Nothing was changed"):
        backend.get_requires_for_build_editable()


def test_conda_keeps_torchs_headers_in_its_prefix(bare):
    bare.site = bare.root / "conda/lib/python3.12/site-packages"
    bare.python()
    bare.torch(headers=bare.root / "conda/include")
    assert make_plan(True).settings["TORCH_INCLUDE"] == bare.root / "conda/include"
    shutil.rmtree(bare.root / "conda/include")
    assert "lacks its C++ headers" in refusal()


@pytest.mark.parametrize(
    ("release", "portable"), [("12.4", "8.0 9.0+PTX"), ("13.0", "8.0 9.0+PTX 10.0 12.0")]
)
def test_without_a_gpu_only_an_editable_install_leaves_out_its_kernels(machine, release, portable):
    assert target(editable=False) == "cpu"
    machine.nvcc(release)
    assert target(editable=True) == "cpu"
    assert "TORCH_CUDA_ARCH_LIST" in make_plan(True).summary()
    assert target(editable=False) == f"cuda {portable}"
    machine.set("CAUSAL_CONV_BACKEND", "cuda")
    assert target(editable=True) == f"cuda {portable}"


@pytest.mark.parametrize(
    ("release", "gpus", "listed", "expected", "note"),
    [
        ("13.0", "9.0 8.9 9.0", "", "8.9 9.0", ""),
        ("13.0", "8.6", "native", "8.6", ""),
        ("13.0", "8.6", "8.0;9.0a, 9.0+PTX 9.0", "8.0 9.0+PTX 9.0a", ""),
        ("13.0", "", "Ampere+Tegra;Hopper", "8.7 9.0+PTX", ""),
        ("13.0", "", "Blackwell+Tegra Ada+PTX", "8.9+PTX 11.0", ""),
        ("13.0", "", "Rubin", "10.3+PTX", "does not know architecture 10.7"),
        ("12.4", "12.0 9.0", "", "9.0+PTX", "does not know architecture 12.0"),
        ("13.0", "7.0 8.0", "", "8.0", "7.0 is left out"),
        ("12.9", "", "Pascal;Volta", "7.0+PTX", "6.1 is left out"),
    ],
)
def test_architectures(machine, release, gpus, listed, expected, note):
    machine.nvcc(release)
    machine.set("TORCH_CUDA_ARCH_LIST", listed)
    if gpus:
        machine.nvidia(*gpus.split())
    assert target() == f"cuda {expected}"
    notes = " ".join(make_plan(True).notes)
    assert note in notes if note else not notes


def test_hopper_gets_wgmma_and_portable_ptx(machine):
    machine.nvcc("13.0")
    machine.set("TORCH_CUDA_ARCH_LIST", "9.0+PTX")
    assert make_plan(True).settings["GPU_CODE_FLAGS"] == [
        "-gencode=arch=compute_90a,code=sm_90a",
        "-gencode=arch=compute_90,code=compute_90",
    ]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("TORCH_CUDA_ARCH_LIST", "sm_90", "got 'sm_90'"),
        ("TORCH_CUDA_ARCH_LIST", "6.1", "none of 6.1"),
        ("CAUSAL_CONV_BACKEND", "metal", "got 'metal'"),
        ("CAUSAL_CONV_BACKEND", "hip", "no hipcc"),
    ],
)
def test_a_bad_variable_is_named(machine, name, value, message):
    machine.nvcc("13.0")
    machine.set(name, value)
    assert message in refusal()


@pytest.mark.parametrize("present", [None, "12.1"])
def test_a_driver_is_enough(machine, present):
    machine.nvidia("9.0")
    if present:
        machine.nvcc(present)
    assert backend.get_requires_for_build_wheel() == [toolchains.NVCC_WHEELS]
    assert f'pip install "{toolchains.NVCC_WHEELS}"' in refusal()

    wheels = machine.root / "isolated/nvidia/cu13"
    machine.nvcc("13.0", wheels / "bin")
    write(wheels / "lib/libcudart_static.a")
    write(wheels / "lib/libcublas.so.13")
    first = make_plan(True).complete().settings
    assert [file.name for file in (first["GPU_COMPILER"].parents[1] / "lib64").iterdir()] == [
        "libcudart_static.a"
    ]
    shutil.rmtree(wheels)  # the next install has another isolated environment
    assert backend.get_requires_for_build_editable() == []
    assert make_plan(True).settings == first


@pytest.mark.parametrize(("present", "cause"), [(None, "no nvcc"), ("13.0", "too new")])
def test_a_cuda_12_driver_gets_no_cuda_13_code(machine, present, cause):
    machine.nvidia("8.0", cuda="12.4")
    if present:
        machine.nvcc(present)
    assert cause in refusal()
    assert "cuda-nvcc=12.9" in refusal()
    nvcc = machine.nvcc("12.9", machine.root / "cuda/bin")
    machine.set("CUDA_HOME", str(machine.root / "cuda"))
    assert make_plan(True).settings["GPU_COMPILER"] == nvcc


def test_without_a_driver_torch_tells_its_version(bare):
    bare.torch(cuda="12.8")
    bare.set("TORCH_CUDA_ARCH_LIST", "9.0")
    assert "torch is for CUDA 12.8" in refusal()


def test_rocm_from_wheels(bare):
    bare.torch(hip="7.1.25424")
    bare.nvcc("13.0")
    tool(bare.bin / "hipcc", "exit 1")  # the wheels' Python script, in an isolated build
    home = bare.site / "_rocm_sdk_core"
    hipcc = bare.rocm(home, "gfx942", "gfx942", runtime="libamdhip64.so.7")
    settings = make_plan(False).settings
    assert target() == "hip gfx942"
    assert settings["GPU_COMPILER"] == hipcc
    assert settings["HIP_RUNTIME"] == home / "lib/libamdhip64.so.7"


@pytest.mark.parametrize("place", ["wheels", "ROCM_PATH", "PATH", "USUAL_ROCM_HOME"])
def test_a_rocm_without_hipcc(bare, place):
    bare.torch(hip="8.0.1")
    home = bare.site / "_rocm_sdk_core" if place == "wheels" else bare.root / place
    compiler = tool(home / "lib/llvm/bin/amdclang++", "echo AMD clang version 23.0.0git")
    tool(compiler.with_name("offload-arch"), "echo gfx950")
    write(home / "lib/libamdhip64.so.8")
    bitcode = write(home / "lib/llvm/amdgcn/bitcode/ocml.bc").parent
    if place.endswith("PATH"):
        bare.set(place, str(compiler.parent if place == "PATH" else home))
    assert "lacks HIP's headers" in refusal()
    version = "#define HIP_VERSION_MAJOR 8\n#define HIP_VERSION_MINOR 1\n"
    write(home / "include/hip/hip_version.h", version)
    settings = make_plan(True).settings
    assert (settings["GPU_COMPILER"], settings["GPU_COMPILER_VERSION"]) == (compiler, "8.1")
    flags = "--offload-arch=gfx950", f"--hip-path={home}", f"--hip-device-lib-path={bitcode}"
    assert set(flags) <= set(settings["GPU_CODE_FLAGS"])


def test_one_hip_runtime(bare):
    bundled = write(bare.torch(hip="7.0.1") / "lib/libamdhip64.so")
    bare.rocm(facts.USUAL_ROCM_HOME, "gfx90a")
    assert make_plan(True).settings["HIP_RUNTIME"] == bundled
    bare.rocm(facts.USUAL_ROCM_HOME, "gfx90a", release="6.4")
    assert "is for ROCm 6.4 and torch for 7.0" in refusal()


def test_rocm_needs_a_gpu_or_its_name(bare):
    bare.torch(hip="7.1.0")
    bare.rocm(facts.USUAL_ROCM_HOME)
    assert target() == "cpu"
    with pytest.raises(CannotBuild, match="PYTORCH_ROCM_ARCH"):
        make_plan(False)
    bare.set("PYTORCH_ROCM_ARCH", "gfx90a;gfx1100")
    assert target() == "hip gfx90a gfx1100"


def test_windows_is_refused_before_anything_is_fetched(bare, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(CannotBuild, match="WSL"):
        backend.get_requires_for_build_wheel()


def test_a_compiler_that_cannot_work_is_named(machine, monkeypatch):
    machine.nvidia("9.0")
    machine.nvcc("13.0")
    plan = make_plan(True)
    with pytest.raises(CannotBuild, match=r"c\+\+ cannot compile C\+\+20\. Install g\+\+"):
        preflight.check_compilers(plan)
    tool(machine.bin / "c++", "true")
    with pytest.raises(CannotBuild, match=r"nvcc cannot compile.*CUDAHOSTCXX"):
        preflight.check_compilers(plan)
    monkeypatch.setattr(preflight.sysconfig, "get_path", lambda _: str(machine.root))
    with pytest.raises(CannotBuild, match="python3-dev"):
        preflight.check_compilers(plan)


def test_builds_share_a_folder_and_show_their_progress(machine, monkeypatch, capsys):
    monkeypatch.setattr(extension, "PROJECT", machine.root)
    with pytest.raises(CannotBuild, match="pip install cmake ninja"):
        extension.build(make_plan(True))
    for name in ("c++", "ninja"):
        tool(machine.bin / name, "true")
    tool(machine.bin / "cmake", "echo '[3/49, 12.345 s] Building CXX object a/cpu/pool.cpp.o'")
    module = extension.build(make_plan(True))
    assert "3/49 after 12 s, cpu/pool.cpp.o" in capsys.readouterr().err
    assert extension.build(make_plan(False)) == module
    machine.set("CXX", str(tool(machine.bin / "clang++", "true")))
    assert extension.build(make_plan(True)) != module
    tool(machine.bin / "cmake", "exit 1")
    with pytest.raises(CannotBuild, match="MAX_JOBS"):
        extension.build(make_plan(True))
