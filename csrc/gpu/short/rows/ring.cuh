// How the channel-first backward gets its inputs.
#pragma once

#include "gpu/device/async_copy.cuh"
#include "gpu/short/rows/row.cuh"

namespace causal_conv::gpu::short_filter {

// A warp's packs in flight, in shared memory rather than in registers. A stage has, for each
// tensor, the pack before the warp's first and then the 32 of its lanes. Their positions follow.
template <class T, int kTaps, bool kGated>
class PackRing {
 public:
  using Window = PackWindow<T, kTaps, kGated>;
  using Position = PackGrid::Position;
  // The kernels that need more registers have fewer warps, each with more in flight.
  static constexpr int kStages = kTaps == 4 && !kGated ? 2 : 3;
  static constexpr int kTokens = Window::kTokens, kTensors = kGated ? 4 : 2;
  static constexpr int kTensorTokens = (kWarp + 1) * kTokens;
  static constexpr int kStageTokens = (kTensors + 1) * kTensorTokens;
  static constexpr int kWarpBytes = kStages * kStageTokens * sizeof(T);

  // What a lane needs for one pack.
  struct Loaded {
    Position position;
    Window window;
    Pack<T, kTokens> dy, out_gate;
  };

  CC_DEVICE PackRing(const DepthwiseParams& p, const DepthwiseGrads& g, int channel)
      : p_(p), g_(g), channel_(channel) {}

  CC_DEVICE void request(const Position& position) {
    const bool inside = position.token < p_.seqlen;
    const auto copy = [&](Tensor tensor, const View& view, int offset, bool wanted) {
      const T* from = ChannelRows<T>(view, channel_).at(position);
#pragma unroll
      for (int i = offset; i < offset + kTokens; i += kVectorElements<T>)
        copy_cached_async<16>(slot(tensor) + i, from + i, wanted);
    };
    copy(kX, p_.x, 0, inside);
    copy(kDy, g_.dy, 0, inside);
    if constexpr (kGated) {
      copy(kInGate, p_.in_gate, 0, inside);
      copy(kOutGate, p_.out_gate, 0, inside);
    }
    if (lane_index() == 0) {
      copy(kX, p_.x, -kTokens, inside && position.token > 0);
      if constexpr (kGated) copy(kInGate, p_.in_gate, -kTokens, inside && position.token > 0);
    }
    commit_copies();
    store_vector(slot(kTensors), bit_cast<uint2>(position));
    filling_ = filling_ + 1 == kStages ? 0 : filling_ + 1;
  }

  // Reads the oldest stage, which the next request will fill again.
  CC_DEVICE Loaded take() const {
    Loaded loaded{bit_cast<Position>(load_vector<uint2>(slot(kTensors))), {}, {}, {}};
    const auto own = [&](Tensor tensor) { return Pack<T, kTokens>::load(slot(tensor)); };
    const auto before = [&](Tensor tensor) {
      return Pack<T, kTaps>::load_branching(loaded.position.token > 0, slot(tensor) - kTaps);
    };
    await_copies<kStages - 1>();
    sync_warp();
    loaded.window.own.x = own(kX);
    loaded.window.before.x = before(kX);
    loaded.dy = own(kDy);
    if constexpr (kGated) {
      loaded.window.own.gate = own(kInGate);
      loaded.window.before.gate = before(kInGate);
      loaded.out_gate = own(kOutGate);
    }
    sync_warp();
    return loaded;
  }

 private:
  enum Tensor { kX, kDy, kInGate, kOutGate };

  CC_DEVICE T* slot(int tensor) const {
    return ours_ + filling_ * kStageTokens + tensor * kTensorTokens;
  }

  const DepthwiseParams& p_;
  const DepthwiseGrads& g_;
  int channel_;
  T* ours_ = shared_memory<T>() + threadIdx.x / kWarp * kStages * kStageTokens +
             (lane_index() + 1) * kTokens;
  int filling_ = 0;
};

}  // namespace causal_conv::gpu::short_filter
