// Shows that the emulator can fail: each kernel here has a fault, and it must come to light.
#include <cstdio>
#include <cstdlib>
#include <set>
#include <stdexcept>
#include <string>

#include "emulator/runtime.h"

namespace {

int failures = 0;

void expect(bool holds, const char* what) {
  std::printf("%s: %s\n", holds ? "ok" : "FAILED", what);
  failures += !holds;
}

void expect_refusal(
    const char* what, int64_t blocks, int threads, int shared_bytes,
    const std::function<void()>& kernel = [] {}) {
  std::string message;
  try {
    emulator::launch("faulty", blocks, threads, shared_bytes, kernel);
  } catch (const std::runtime_error& error) {
    message = error.what();
  }
  expect(message.find(what) != std::string::npos, what);
}

// How many different values `kernel` leaves in its argument, over the three orders.
size_t outcomes(int blocks, int threads, const std::function<void(int&)>& kernel) {
  std::set<int> seen;
  for (const char* order : {"forward", "backward", "shuffled"}) {
    setenv("CAUSAL_CONV_EMULATOR_ORDER", order, 1);
    int result = 0;
    emulator::launch("racy", blocks, threads, sizeof(int), [&] {
      emulator::await_prior_kernels();
      kernel(result);
    });
    seen.insert(result);
  }
  return seen.size();
}

// The last thread hands a value to the first.
size_t hand_over(int threads, void (*barrier)()) {
  return outcomes(1, threads, [&](int& result) {
    int* shared = static_cast<int*>(emulator::shared_memory());
    if (threadIdx.x == blockDim.x - 1) *shared = 7;
    barrier();
    if (threadIdx.x == 0) result = *shared;
  });
}

}  // namespace

int main() {
  for (const char* wave : {"32", "64"}) {
    setenv("CAUSAL_CONV_EMULATOR_WAVE", wave, 1);
    alignas(16) static char memory[32];
    expect_refusal("misaligned", 1, 1, 0, [] { emulator::load_aligned<uint4>(memory + 8); });
    expect_refusal("misaligned", 1, 1, 0, [] { emulator::store_aligned(memory + 4, uint2{}); });
    expect_refusal("a block of", 1, 1025, 0);
    expect_refusal("a grid of", int64_t{1} << 31, 1, 0);
    expect_refusal("a grid of", 1 << 24, 256, 0);
    expect_refusal("shared memory", 1, 1, ((emulator::wave_size() == 32 ? 99 : 64) << 10) + 1);
    expect_refusal("left before a barrier", 1, 64, 0, [] {
      if (threadIdx.x != 5) __syncthreads();
    });
    expect_refusal("takes no part", 1, 32, 0, [] {
      if (threadIdx.x != 5) __shfl(1, 5, 32);
    });

    expect(hand_over(128, __syncthreads) == 1, "a barrier orders a block");
    expect(hand_over(32, __syncwarp) == 1, "a wave barrier orders a warp");
    expect(hand_over(128, __syncwarp) > 1, "a missing barrier shows");
    expect(hand_over(32, [] {}) > 1, "a missing wave barrier shows");
    expect(outcomes(4, 1, [](int& result) { result = blockIdx.x; }) > 1,
           "a race between blocks shows");

    int fetched[64];
    emulator::launch("shuffle", 1, 64, 0, [&] {
      emulator::await_prior_kernels();
      fetched[threadIdx.x] = __shfl(threadIdx.x, 3, 32);
    });
    expect(fetched[31] == 3 && fetched[32] == 35, "a shuffle stays within its 32 lanes");
    // That launch awaited its predecessors, which must not count for this one.
    expect_refusal("await_prior_kernels", 2, 32, 0);
  }
  return failures != 0;
}
