// The shape of a thread block, and of its shared memory, as the compiler knows them.
#pragma once

#include "gpu/device/pack.cuh"
#include "gpu/wide/timeline.cuh"

namespace causal_conv::gpu::wide {

// A block with one channel is one warp, which reads *along time*. A block that reads across
// channels has enough of them to fill 32-byte sectors.
template <class Element, int kBlockChannels, int kWarps, int kResident, bool kHasSections>
struct BlockConfig {
  using E = Element;  // of the inputs in shared memory; results are float
  static constexpr bool kTensorCores = sizeof(E) == 2, kAlongTime = kBlockChannels == 1;
  static constexpr bool kLong = kHasSections;
  static constexpr int kChannels = kBlockChannels, kWarpChannels = kChannels / kWarps;
  static constexpr int kThreads = kWarps * kWarp, kResidentBlocks = kResident;
  static constexpr int kTokens = kAlongTime ? 512 : 256;  // positions in a tile
  // An fp32 tap is the sum of three bf16 *pieces*, so its filter is the sum of three filters.
  static constexpr int kMaxPieces = std::is_same_v<E, BFloat16> ? 3 : 1;
  static_assert(kChannels % kWarps == 0 && (kAlongTime || kChannels % 8 == 0));

  // Where the buffer of the block's channel `c` starts. Each pack of 8 channels is moved on to
  // banks of its own, because adjacent lanes write adjacent packs.
  static CC_INLINE constexpr int buffer_offset(int c, int pitch) {
    return c * pitch + (kChannels > 8 ? (c >> 3) * (1024 / kChannels) : 0);
  }

  static CC_DEVICE void sync() { kAlongTime ? sync_warp() : __syncthreads(); }
};

// The index at which a buffer of `T` keeps `position`. Buffers have 16 bytes of padding at regular
// intervals, which spread the lanes of each access pattern over all banks.
template <class Config, class T>
CC_INLINE constexpr int padded(int position) {
  constexpr unsigned kInterval = sizeof(T) == 4 ? 32 : Config::kTokens / 8;
  return position + static_cast<int>(position / kInterval * (16 / sizeof(T)));
}

}  // namespace causal_conv::gpu::wide
