#!/usr/bin/env bash
# Runs the tests on the GPU kernels without a GPU, under AddressSanitizer: once as NVIDIA's 32-lane
# machine, and once as AMD's 64-lane one in the opposite order. Arguments go to pytest.
# Needs g++, Boost.Context, CMake and ninja.
set -euo pipefail
cd "$(dirname "$0")/.."
build=$PWD/build/emulator

cmake -S . -B "$build" -G Ninja -DCAUSAL_CONV_BACKEND=emulator -DCAUSAL_CONV_ASAN=ON \
  -DPython_EXECUTABLE="$(command -v python)" -DCMAKE_LIBRARY_OUTPUT_DIRECTORY="$build"
cmake --build "$build" --parallel "$(nproc)"
"$build/emulator_self_test"

# The sanitizer must be loaded before Python, and must find libstdc++ to follow exceptions.
preload="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)"
for machine in "32 forward" "64 backward"; do
  read -r wave order <<<"$machine"
  LD_PRELOAD=$preload ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0:abort_on_error=1 \
    CAUSAL_CONV_EMULATOR_WAVE=$wave CAUSAL_CONV_EMULATOR_ORDER=$order CUDA_VISIBLE_DEVICES= \
    python -m pytest --emulator="$build" --capture=sys "$@"
done
