#!/usr/bin/env bash
# Runs tests on a GPU under compute-sanitizer's memcheck, racecheck and initcheck, side by side.
# Arguments go to pytest; by default it runs calls that reach every kernel, random layers, and bad
# indices.
set -euo pipefail
cd "$(dirname "$0")/.."
python -c 'import torch; assert torch.cuda.is_available(), "compute-sanitizer needs a GPU"'
[ $# -gt 0 ] || set -- tests/kernels/test_{every_kernel,random_layers}.py tests/promises/test_bad_indices.py
logs=${SANITIZER_LOGS:-build/sanitizer}
mkdir -p "$logs"

# Within the caching allocator's blocks, a stray access would go unseen.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1
declare -A running
for tool in memcheck racecheck initcheck; do
  only_ours=(--kernel-name kns=causal_conv) tests="not cpu"
  if [ $tool = initcheck ]; then
    only_ours=()             # It must see torch's kernels too, since they write our inputs.
    tests+=" and not wild"   # Boundaries out of order may leave results unwritten.
    tests+=" and not by_tma" # It misses those stores. A plain run sees them, by its guard values.
    tests+=" and not random_layers and not dense_updates" # Many of these store by TMA.
  fi
  compute-sanitizer --tool $tool "${only_ours[@]}" --error-exitcode 1 --print-limit 30 \
    python -m pytest -q -k "$tests" "$@" >"$logs/$tool.log" 2>&1 &
  running[$tool]=$!
done

status=0
for tool in "${!running[@]}"; do
  wait "${running[$tool]}" || status=1
  echo "$logs/$tool.log:"
  tail -n 2 "$logs/$tool.log"
done
exit $status
