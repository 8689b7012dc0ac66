#!/usr/bin/env bash
# Runs tests on a GPU under compute-sanitizer's memcheck, racecheck and initcheck, side by side.
# Arguments go to pytest; by default it runs a few calls that reach every kernel.
set -euo pipefail
cd "$(dirname "$0")/.."
python -c 'import torch; assert torch.cuda.is_available(), "compute-sanitizer needs a GPU"'
[ $# -gt 0 ] || set -- tests/kernels/test_every_kernel.py
logs=${SANITIZER_LOGS:-build/sanitizer}
mkdir -p "$logs"

# Within the caching allocator's blocks, a stray access would go unseen.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1
declare -A running
for tool in memcheck racecheck initcheck; do
  # initcheck must see torch's kernels too: they write our inputs.
  [ $tool = initcheck ] && only_ours=() || only_ours=(--kernel-name kns=causal_conv)
  compute-sanitizer --tool $tool "${only_ours[@]}" --error-exitcode 1 --print-limit 30 \
    python -m pytest -q -k "not cpu" "$@" >"$logs/$tool.log" 2>&1 &
  running[$tool]=$!
done

status=0
for tool in "${!running[@]}"; do
  wait "${running[$tool]}" || status=1
  echo "$logs/$tool.log:"
  tail -n 2 "$logs/$tool.log"
done
exit $status
