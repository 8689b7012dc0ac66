// The shape of a thread block, and of its shared memory, as the compiler knows them.
#pragma once

#include "gpu/device/pack.cuh"
#include "gpu/wide/timeline.cuh"

namespace causal_conv::gpu::wide {

// A block with one channel reads *along time*. It is one warp, or for a long filter several, which
// share its buffer. A block that reads across channels has enough of them to fill 32-byte sectors.
template <class Element, int kBlockChannels, int kWarps, int kResident, bool kHasSections>
struct BlockConfig {
  using E = Element;  // in shared memory; results are float
  // The pieces of an fp32 tap would leave fp16's range, so their filter is scaled by a power of 2.
  static constexpr bool kScales = std::is_same_v<E, Half>;
  static constexpr bool kTensorCores = sizeof(E) == 2, kAlongTime = kBlockChannels == 1;
  static constexpr bool kLong = kHasSections;
  static constexpr int kChannels = kBlockChannels, kWarpChannels = ceil_div(kChannels, kWarps);
  static constexpr int kThreads = kWarps * kWarp, kResidentBlocks = kResident;
  static constexpr int kChannelWarps = kAlongTime ? kWarps : 1;
  static constexpr int kChannelThreads = kChannelWarps * kWarp;
  static constexpr int kWarpTokens = kAlongTime ? 512 : 256;   // positions that a core takes
  static constexpr int kTokens = kChannelWarps * kWarpTokens;  // positions in a tile
  // An fp32 tap is the sum of 16-bit *pieces*, so its filter is the sum of that many filters.
  static constexpr int kMaxPieces = std::is_same_v<E, BFloat16> ? 3 : kScales ? 2 : 1;
  static_assert(kAlongTime || (kChannels % kWarps == 0 && kChannels % 8 == 0));

  // Where the buffer of the block's channel `c` starts. Each pack of 8 channels is moved on to
  // banks of its own, because adjacent lanes write adjacent packs.
  static CC_INLINE constexpr int buffer_offset(int c, int pitch) {
    return c * pitch + (kChannels > 8 ? (c >> 3) * (1024 / kChannels) : 0);
  }

  static CC_DEVICE void sync() { kWarps == 1 ? sync_warp() : __syncthreads(); }

  // ---- Among the threads that share a channel ----

  static CC_DEVICE int channel_thread() { return threadIdx.x % kChannelThreads; }
  static CC_DEVICE int channel_warp() { return kChannelWarps > 1 ? threadIdx.x / kWarp : 0; }
  static CC_DEVICE void sync_channel() { kChannelWarps > 1 ? __syncthreads() : sync_warp(); }

  // It also waits for them.
  static CC_DEVICE bool in_any_thread(bool condition) {
    if (kChannelWarps > 1) return __syncthreads_or(condition);
    condition = in_any_lane(condition);
    sync_warp();
    return condition;
  }
};

// The index at which a buffer of `T` keeps `position`. Buffers have 16 bytes of padding at regular
// intervals, which spread the lanes of each access pattern over all banks.
template <class Config, class T>
CC_INLINE constexpr int padded(int position) {
  constexpr unsigned kInterval = sizeof(T) == 4 ? 32 : Config::kWarpTokens / 8;
  return position + static_cast<int>(position / kInterval * (16 / sizeof(T)));
}

}  // namespace causal_conv::gpu::wide
