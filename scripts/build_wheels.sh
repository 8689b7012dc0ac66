#!/usr/bin/env bash
# Builds, into dist/, one manylinux_2_28 wheel for every Python from 3.10 on and every NVIDIA GPU
# from sm_75 on, and the stand-in's wheel. Needs micromamba, and neither a GPU nor a compiler.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=$PWD/build/wheel-tools

# CUDA 12's code runs on the drivers of CUDA 12 and 13, and the sysroot sets the oldest glibc.
if [ ! -e "$tools/ready" ]; then
  rm -rf "$tools"
  micromamba create --quiet --yes --prefix "$tools" --channel conda-forge --override-channels \
    cuda-nvcc=12.9 gxx_linux-64=12 sysroot_linux-64=2.28 python=3.10 pip
  "$tools/bin/python" -m pip install --quiet auditwheel build cmake ninja patchelf setuptools wheel
  "$tools/bin/python" -m pip install --quiet --no-deps --no-compile torch==2.11.0
  touch "$tools/ready"
fi

export PATH=$tools/bin:$PATH CUDA_HOME=$tools CAUSAL_CONV_BACKEND=cuda
export CXX=$tools/bin/x86_64-conda-linux-gnu-g++
export CUDAHOSTCXX=$CXX
# A GPU runs the code of an earlier one with its major version: 8.0 serves 8.6 and 8.9 too.
export TORCH_CUDA_ARCH_LIST=${TORCH_CUDA_ARCH_LIST:-7.5 8.0 9.0 10.0+PTX 12.0}
# The libstdc++ of the oldest systems lacks what a C++20 compiler calls.
export LDFLAGS="-static-libstdc++ -Wl,--strip-all"

unchecked=$(mktemp -d)
trap 'rm -rf "$unchecked"' EXIT
python -m build --wheel --no-isolation --outdir "$unchecked" .
# conda's compiler points the module at its own libraries, in a folder that only this machine has.
wheel unpack --dest "$unchecked/files" "$unchecked"/*.whl
patchelf --remove-rpath "$unchecked"/files/*/causal_conv/_C.abi3.so
wheel pack --dest-dir "$unchecked" "$unchecked"/files/*
auditwheel repair --plat manylinux_2_28_x86_64 --only-plat --exclude libtorch_cpu.so \
  --wheel-dir dist "$unchecked"/*.whl
python -m build --wheel --no-isolation --outdir dist compat
