"""A made-up machine, whose tools are shell scripts and whose packages are a few files."""

import sys
from pathlib import Path

KNOWN = {
    "12.1": "50 60 70 75 80 86 89 90",
    "12.4": "50 60 70 75 80 86 87 89 90",
    "12.9": "50 60 70 75 80 86 87 89 90 100 103 120 121",
    "13.0": "75 80 86 87 89 90 100 103 110 120 121",
}
_VARIABLES = """CAUSAL_CONV_BACKEND TORCH_CUDA_ARCH_LIST PYTORCH_ROCM_ARCH CUDA_HOME CUDA_PATH
    ROCM_HOME ROCM_PATH CXX CUDAHOSTCXX
    CUDA_VISIBLE_DEVICES HIP_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES"""


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def tool(path, script):
    write(path, f"#!/bin/sh\n{script}\n").chmod(0o755)
    return path


def torch_in(site, release="2.13.0", cuda=None, hip=None, headers=None):
    folder = site / "torch"
    write(folder / "version.py", f"__version__ = {release!r}\ncuda = {cuda!r}\nhip = {hip!r}")
    write((headers or folder / "include") / "torch/csrc/stable/tensor.h")
    return folder


class Machine:
    def __init__(self, root, monkeypatch):
        self.root, self.bin, self.site = Path(root), root / "bin", root / "site"
        self.set = monkeypatch.setenv
        self.set("PATH", str(self.bin))
        for name in _VARIABLES.split():
            monkeypatch.delenv(name, raising=False)

    def python(self, path=None):
        """A Python whose packages are those of `site`."""
        return tool(path or self.bin / Path(sys.executable).name, f"echo {self.site}")

    def nvidia(self, *gpus, cuda="13.0"):
        banner = f"| NVIDIA-SMI 580.1  Driver Version: 580.1  CUDA Version: {cuda} |"
        listing = "; ".join(f"echo {gpu}" for gpu in gpus)
        tool(
            self.bin / "nvidia-smi", f'case "$1" in --query*) {listing};; *) echo "{banner}";; esac'
        )

    def nvcc(self, release, folder=None):
        codes = "; ".join(f"echo sm_{code}" for code in KNOWN[release].split())
        version = f"echo 'Cuda compilation tools, release {release}, V{release}.88'"
        script = f'case "$1" in --version) {version};; --list-gpu-code) {codes};; *) exit 1;; esac'
        return tool((folder or self.bin) / "nvcc", script)

    def rocm(self, home, *gpus, release="7.1", runtime="libamdhip64.so"):
        tool(home / "bin/rocm_agent_enumerator", f"echo gfx000 {' '.join(gpus)}")
        write(home / "lib" / runtime)
        return tool(home / "bin/hipcc", f"echo 'HIP version: {release}.25424-4179531dcd'")

    def torch(self, release="2.13.0", cuda=None, hip=None, site=None, headers=None):
        return torch_in(site or self.site, release, cuda, hip, headers)
