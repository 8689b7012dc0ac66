// How the channel-first backward gets its inputs.
#pragma once

#include "gpu/device/async_copy.cuh"
#include "gpu/short/rows/row.cuh"

namespace causal_conv::gpu::short_filter {

// A warp's packs in flight, in shared memory rather than in registers. A stage has, for each
// tensor, the pack before the warp's first and then the 32 of its lanes; then their positions
// and skews.
//
// In a skewed call a lane copies from the start of the vector that its pack starts in. The rest of
// the pack is in the next lane's copy, or in a spill where that lane is not on this row.
template <class T, int kTaps, bool kGated, bool kSkewed>
class PackRing {
 public:
  // The kernels that need more registers have fewer warps, each with more in flight.
  static constexpr int kStages = kTaps == 4 && !kGated ? 2 : 3;
  using Aligned = PackWindow<T, kTaps, kGated>;
  using Window = std::conditional_t<kSkewed, SkewedWindow<T, kTaps>, Aligned>;
  static constexpr int kTokens = Window::kTokens, kVector = kVectorElements<T>;
  static constexpr int kTensorTokens = (kWarp + 1) * kTokens, kTensors = kGated || kSkewed ? 4 : 2;
  static constexpr int kStageTokens = (kTensors + 1) * kTensorTokens;
  static constexpr int kWarpBytes = kStages * kStageTokens * sizeof(T);
  using Tokens = Pack<T, kTokens>;
  using Position = PackGrid::Position;

  CC_DEVICE PackRing(const DepthwiseParams& p, const DepthwiseGrads& g, const PackGrid& packs,
                     int channel)
      : p_(p), g_(g), packing_(packs), channel_(channel) {}

  CC_DEVICE void request(const Position& position) {
    if constexpr (kSkewed) {
      const T* x = ChannelRows<T>(p_.x, channel_).at(position);
      const T* dy = ChannelRows<T>(g_.dy, channel_).at(position) - p_.lead();
      const uint32_t x_skew = skew_of(x), dy_skew = skew_of(dy);
      request_vectors(position, x, dy);
      store_vector(slot(kTensors) + kVector / 2, uint2{x_skew, dy_skew});
    } else {
      request_packs(position);
    }
    commit_copies();
    store_vector(slot(kTensors), bit_cast<uint2>(position));
    filling_ = filling_ + 1 == kStages ? 0 : filling_ + 1;
  }

  // Reads the oldest stage, which the next request will fill again.
  CC_DEVICE Position take(Window& window, Tokens& dy, Tokens& out_gate) const {
    const auto position = bit_cast<Position>(load_vector<uint2>(slot(kTensors)));
    await_copies<kStages - 1>();
    sync_warp();
    if constexpr (kSkewed) {
      const uint2 skews = load_vector<uint2>(slot(kTensors) + kVector / 2);
      window.inputs = take_vectors<2 * kTokens>(kX, position, skews.x);
      dy = take_vectors<kTokens>(kDy, position, skews.y).get();
    } else {
      const auto own = [&](Tensor tensor) { return Tokens::load(slot(tensor)); };
      const auto before = [&](Tensor tensor) {
        return Pack<T, kTaps>::load_branching(position.token > 0, slot(tensor) - kTaps);
      };
      window.own.x = own(kX), window.before[0].x = before(kX), dy = own(kDy);
      if constexpr (kGated) {
        window.own.gate = own(kInGate), window.before[0].gate = before(kInGate);
        out_gate = own(kOutGate);
      }
    }
    sync_warp();
    return position;
  }

 private:
  enum Tensor { kX, kDy, kInGate, kOutGate };
  // A skewed call has no gates, so the spills of x and dy take the gates' slots.
  static CC_DEVICE int spill_of(Tensor tensor) { return tensor == kX ? kInGate : kOutGate; }

  CC_DEVICE void request_packs(const Position& position) const {
    const bool inside = position.token < packing_.length;
    const auto copy = [&](Tensor tensor, const View& view, int offset, bool wanted) {
#pragma unroll
      for (int i = offset; i < offset + kTokens; i += kVector)
        copy_cached_async<16>(slot(tensor) + i, ChannelRows<T>(view, channel_).at(position) + i,
                              wanted);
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
  }

  // `x` and `dy` point at the position's first input and output.
  CC_DEVICE void request_vectors(const Position& position, const T* x, const T* dy) const {
    const T *x_end = end_of<T>(p_, p_.x, p_.seqlen), *dy_end = end_of<T>(p_, g_.dy, p_.out_len);
    const bool inside = position.token < packing_.length;
    const auto for_each_vector = [&](auto copy) CC_INLINE_LAMBDA {
      const auto vector = [&](Tensor tensor, T* to, int i, bool wanted) CC_INLINE_LAMBDA {
        const T* address = tensor == kX ? x : dy;
        const int offset = i - skew_of(address), length = tensor == kX ? p_.seqlen : p_.out_len;
        const int last = position.token - (tensor == kX ? 0 : p_.lead()) + offset + kVector - 1;
        const bool in_row =
            static_cast<unsigned>(last) < static_cast<unsigned>(length + kVector - 1);
        copy(to, address + offset, wanted & in_row, tensor == kX ? x_end : dy_end);
      };
#pragma unroll
      for (int i = 0; i < kTokens; i += kVector) {
        vector(kX, slot(kX) + i, i, inside);
        vector(kDy, slot(kDy) + i, i, inside);
        if (lane_index() == 0) vector(kX, slot(kX) + i - kTokens, i - kTokens, inside);
      }
      vector(kX, slot(spill_of(kX)), kTokens, inside & spills(position));
      vector(kDy, slot(spill_of(kDy)), kTokens, inside & spills(position));
    };
    if (!inside || (x + kTokens + kVector <= x_end && dy + kTokens + kVector <= dy_end)) {
      return for_each_vector([](T* to, const T* from, bool wanted, const T*) {
        copy_cached_async<16>(to, from, wanted);
      });
    }
    // A tensor may end within its last vector, so that one is copied element by element.
    for_each_vector([](T* to, const T* from, bool wanted, const T* end) {
#pragma unroll 1
      for (int i = 0; i < kVector; ++i) to[i] = wanted && from + i < end ? from[i] : T{};
    });
  }

  // The `N` tokens that end with the lane's pack.
  template <int N>
  CC_DEVICE UnalignedPack<T, N> take_vectors(Tensor tensor, const Position& position,
                                             int skew) const {
    UnalignedPack<T, N> pack;
    pack.skew = skew;
#pragma unroll
    for (int i = 0; i < pack.kVectors; ++i) {
      const bool spilled = i + 1 == pack.kVectors && spills(position);
      pack.vectors[i] = Pack<T, kVector>::load(spilled ? slot(spill_of(tensor))
                                                       : slot(tensor) + kTokens - N + i * kVector);
    }
    return pack;
  }

  CC_DEVICE bool spills(const Position& position) const {
    return lane_index() == kWarp - 1 || position.token + kTokens >= packing_.length;
  }

  CC_DEVICE T* slot(int tensor) const {
    return ours_ + filling_ * kStageTokens + tensor * kTensorTokens;
  }

  const DepthwiseParams& p_;
  const DepthwiseGrads& g_;
  const PackGrid& packing_;
  int channel_;
  T* ours_ = shared_memory<T>() + threadIdx.x / kWarp * kStages * kStageTokens +
             (lane_index() + 1) * kTokens;
  int filling_ = 0;
};

}  // namespace causal_conv::gpu::short_filter
