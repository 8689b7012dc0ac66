// One thread an item, for counts of any size.
#pragma once

#include "gpu/device/platform.cuh"

namespace causal_conv::gpu {

inline constexpr int kItemThreads = 128;

inline Grid grid_for_items(int64_t count) {
  return {lesser<int64_t>(ceil_div(count, kItemThreads), 1 << 20), kItemThreads};
}

template <class F>
CC_DEVICE void for_each_item(int64_t count, F body) {
  await_prior_kernels();
  const int64_t stride = int64_t{gridDim.x} * kItemThreads;
  for (int64_t i = int64_t{blockIdx.x} * kItemThreads + threadIdx.x; i < count; i += stride)
    body(i);
}

// A (row, channel, position) index space, walked so that neighbouring threads touch neighbours.
struct Box {
  int64_t rows, channels, positions;
  bool channels_adjacent = true;

  CC_INLINE int64_t count() const { return rows * channels * positions; }

  template <class F>
  CC_DEVICE void for_each(F body) const {
    for_each_item(count(), [&](int64_t i) {
      const int64_t inner_size = channels_adjacent ? channels : positions;
      const int64_t outer_size = channels_adjacent ? positions : channels;
      const int64_t line = i / inner_size, row = line / outer_size;
      const int64_t inner = i - line * inner_size, outer = line - row * outer_size;
      body(static_cast<int>(row), static_cast<int>(channels_adjacent ? inner : outer),
           channels_adjacent ? outer : inner);
    });
  }
};

}  // namespace causal_conv::gpu
