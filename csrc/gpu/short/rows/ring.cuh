// How the channel-first backward gets its inputs.
#pragma once

#include "gpu/device/async_copy.cuh"
#include "gpu/short/rows/row.cuh"

namespace causal_conv::gpu::short_filter {

// A warp's packs in flight, in shared memory rather than in registers. A stage has, for x and for
// dy, the pack before the warp's first and then the 32 of its lanes. Their positions follow.
template <class T, int kTaps>
class PackRing {
  enum Slot { kX, kDy, kPosition, kSlots };

 public:
  using Window = PackWindow<T, kTaps>;
  using Position = PackGrid::Position;
  // The kernel that needs more registers has fewer warps, each with more in flight.
  static constexpr int kStages = kTaps == 4 ? 2 : 3;
  static constexpr int kTokens = Window::kTokens, kSlotTokens = (kWarp + 1) * kTokens;
  static constexpr int kStageTokens = kSlots * kSlotTokens;
  static constexpr int kWarpBytes = kStages * kStageTokens * sizeof(T);

  // What a lane needs for one pack.
  struct Loaded {
    Position position;
    Window window;
    Pack<T, kTokens> dy;
  };

  CC_DEVICE PackRing(const DepthwiseParams& p, const DepthwiseGrads& g, int channel)
      : p_(p), g_(g), channel_(channel) {}

  CC_DEVICE void request(const Position& position) {
    const bool inside = position.token < p_.seqlen;
    const auto copy = [&](Slot to, const View& view, int offset, bool wanted) {
      const T* from = ChannelRows<T>(view, channel_).at(position);
#pragma unroll
      for (int i = offset; i < offset + kTokens; i += kVectorElements<T>)
        copy_cached_async<16>(slot(to) + i, from + i, wanted);
    };
    copy(kX, p_.x, 0, inside);
    copy(kDy, g_.dy, 0, inside);
    if (lane_index() == 0) copy(kX, p_.x, -kTokens, inside && position.token > 0);
    commit_copies();
    store_vector(slot(kPosition), bit_cast<uint2>(position));
    filling_ = filling_ + 1 == kStages ? 0 : filling_ + 1;
  }

  // Reads the oldest stage, which the next request will fill again.
  CC_DEVICE Loaded take() const {
    Loaded loaded;
    loaded.position = bit_cast<Position>(load_vector<uint2>(slot(kPosition)));
    await_copies<kStages - 1>();
    sync_warp();
    loaded.window.own = Pack<T, kTokens>::load(slot(kX));
    loaded.window.before =
        Pack<T, kTaps>::load_branching(loaded.position.token > 0, slot(kX) - kTaps);
    loaded.dy = Pack<T, kTokens>::load(slot(kDy));
    sync_warp();
    return loaded;
  }

 private:
  CC_DEVICE T* slot(Slot which) const {
    return ours_ + filling_ * kStageTokens + which * kSlotTokens;
  }

  const DepthwiseParams& p_;
  const DepthwiseGrads& g_;
  int channel_;
  T* ours_ = shared_memory<T>() + threadIdx.x / kWarp * kStages * kStageTokens +
             (lane_index() + 1) * kTokens;
  int filling_ = 0;
};

}  // namespace causal_conv::gpu::short_filter
