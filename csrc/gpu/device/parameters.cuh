// A kernel's parameters reach the constant cache a line at a time, each at its first use. In a
// call of a few microseconds, those misses in a row are a tenth of the time.
#pragma once

#include "gpu/device/platform.cuh"

namespace causal_conv::gpu {

// Returns `job`, which the warp agrees on, through a shuffle that tells the compiler so. Meanwhile
// each lane reads one line of each parameter, while the kernel before is still running.
template <class... Params>
CC_DEVICE int prefetch_parameters(int job, const Params&... parameters) {
  constexpr int kLineWords = 16, kFirstBlocks = 256;  // later blocks find the cache warm
  if (CC_SM >= 90 && blockIdx.x < kFirstBlocks) {
    const int words =
        (reinterpret_cast<const int*>(
             &parameters)[lesser<int>(lane_index() * kLineWords, sizeof(Params) / 4 - 1)] ^
         ...);
    // The other lanes offer what they read to the shuffle, or the reads would be dropped.
    if (lane_index() != 0) job = words;
  }
  return shuffle(job, 0);
}

}  // namespace causal_conv::gpu
