// How the channel-first backward gets its inputs.
#pragma once

#include "gpu/device/async_copy.cuh"
#include "gpu/short/channel_first.cuh"

namespace causal_conv::gpu::short_filter {

// A warp's packs in flight, in shared memory rather than in registers. A stage has, for each
// tensor, the pack before the warp's first and then the 32 of its lanes; then their places
// and skews.
//
// In a skewed call a lane copies from the start of the line that its pack starts in. The rest of
// the pack is in the next lane's copy, or in a spill where that lane is not on this row.
template <class T, int kTaps, bool kGated, bool kSkewed>
class PackRing {
 public:
  // The kernels that need more registers have fewer warps, each with more in flight.
  static constexpr int kStages = kTaps == 4 && !kGated ? 2 : 3;
  using Aligned = PackWindow<T, kTaps, kGated>;
  using Window = std::conditional_t<kSkewed, SkewedWindow<T, kTaps>, Aligned>;
  static constexpr int kTokens = Window::kTokens, kLine = kVectorElements<T>;
  static constexpr int kRunTokens = (kWarp + 1) * kTokens, kRuns = kGated || kSkewed ? 4 : 2;
  static constexpr int kStageTokens = (kRuns + 1) * kRunTokens;
  static constexpr int kWarpBytes = kStages * kStageTokens * sizeof(T);
  using Tokens = Pack<T, kTokens>;
  using Place = RowPacking::Place;

  CC_DEVICE PackRing(const DepthwiseParams& p, const DepthwiseGrads& g, const RowPacking& packing,
                     int channel)
      : p_(p), g_(g), packing_(packing), channel_(channel) {}

  CC_DEVICE void request(const Place& place) {
    if constexpr (kSkewed) {
      const T* x = token_address<T>(p_.x, channel_, place);
      const T* dy = token_address<T>(g_.dy, channel_, place) - p_.lead();
      const uint32_t x_skew = skew_of(x), dy_skew = skew_of(dy);
      request_lines(place, x, dy);
      store_vector(slot(kRuns) + kLine / 2, uint2{x_skew, dy_skew});
    } else {
      request_packs(place);
    }
    commit_copies();
    store_vector(slot(kRuns), bit_cast<uint2>(place));
    filling_ = filling_ + 1 == kStages ? 0 : filling_ + 1;
  }

  // The oldest stage, which the next request will fill again.
  CC_DEVICE Place take(Window& window, Tokens& dy, Tokens& out_gate) const {
    const auto place = bit_cast<Place>(load_vector<uint2>(slot(kRuns)));
    await_copies<kStages - 1>();
    sync_warp();
    if constexpr (kSkewed) {
      const uint2 skews = load_vector<uint2>(slot(kRuns) + kLine / 2);
      window.inputs = take_lines<2 * kTokens>(kX, place, skews.x);
      dy = take_lines<kTokens>(kDy, place, skews.y).get();
    } else {
      const auto own = [&](Run run) { return Tokens::load(slot(run)); };
      const auto before = [&](Run run) {
        return Pack<T, kTaps>::load_branching(place.token > 0, slot(run) - kTaps);
      };
      window.own.x = own(kX), window.before[0].x = before(kX), dy = own(kDy);
      if constexpr (kGated) {
        window.own.gate = own(kInGate), window.before[0].gate = before(kInGate);
        out_gate = own(kOutGate);
      }
    }
    sync_warp();
    return place;
  }

 private:
  enum Run { kX, kDy, kInGate, kOutGate };
  static CC_DEVICE int spill_of(Run run) { return kInGate + run; }  // a skewed call has no gates

  CC_DEVICE void request_packs(const Place& place) const {
    const bool inside = place.token < packing_.length;
    const auto copy = [&](Run run, const View& view, int offset, bool wanted) {
#pragma unroll
      for (int i = offset; i < offset + kTokens; i += kLine)
        copy_cached_async<16>(slot(run) + i, token_address<T>(view, channel_, place) + i, wanted);
    };
    copy(kX, p_.x, 0, inside);
    copy(kDy, g_.dy, 0, inside);
    if constexpr (kGated) {
      copy(kInGate, p_.in_gate, 0, inside);
      copy(kOutGate, p_.out_gate, 0, inside);
    }
    if (lane_index() == 0) {
      copy(kX, p_.x, -kTokens, inside && place.token > 0);
      if constexpr (kGated) copy(kInGate, p_.in_gate, -kTokens, inside && place.token > 0);
    }
  }

  // `x` and `dy` point at the place's first input and output.
  CC_DEVICE void request_lines(const Place& place, const T* x, const T* dy) const {
    const T *x_end = end_of<T>(p_, p_.x, p_.seqlen), *dy_end = end_of<T>(p_, g_.dy, p_.out_len);
    const bool inside = place.token < packing_.length;
    const auto for_each_line = [&](auto copy) CC_INLINE_LAMBDA {
      const auto line = [&](Run run, T* to, int i, bool wanted) CC_INLINE_LAMBDA {
        const T* address = run == kX ? x : dy;
        const int offset = i - skew_of(address), length = run == kX ? p_.seqlen : p_.out_len;
        const int last = place.token - (run == kX ? 0 : p_.lead()) + offset + kLine - 1;
        const bool in_row = static_cast<unsigned>(last) < static_cast<unsigned>(length + kLine - 1);
        copy(to, address + offset, wanted & in_row, run == kX ? x_end : dy_end);
      };
#pragma unroll
      for (int i = 0; i < kTokens; i += kLine) {
        line(kX, slot(kX) + i, i, inside);
        line(kDy, slot(kDy) + i, i, inside);
        if (lane_index() == 0) line(kX, slot(kX) + i - kTokens, i - kTokens, inside);
      }
      line(kX, slot(spill_of(kX)), kTokens, inside & spills(place));
      line(kDy, slot(spill_of(kDy)), kTokens, inside & spills(place));
    };
    if (!inside || (x + kTokens + kLine <= x_end && dy + kTokens + kLine <= dy_end)) {
      return for_each_line([](T* to, const T* from, bool wanted, const T*) {
        copy_cached_async<16>(to, from, wanted);
      });
    }
    // A tensor's last line may be no whole one.
    for_each_line([](T* to, const T* from, bool wanted, const T* end) {
#pragma unroll 1
      for (int i = 0; i < kLine; ++i) to[i] = wanted && from + i < end ? from[i] : T{};
    });
  }

  // The `N` tokens that end with the lane's pack.
  template <int N>
  CC_DEVICE UnalignedPack<T, N> take_lines(Run run, const Place& place, int skew) const {
    UnalignedPack<T, N> pack;
    pack.skew = skew;
#pragma unroll
    for (int i = 0; i < pack.kLines; ++i) {
      const bool spilled = i + 1 == pack.kLines && spills(place);
      pack.lines[i] =
          Pack<T, kLine>::load(spilled ? slot(spill_of(run)) : slot(run) + kTokens - N + i * kLine);
    }
    return pack;
  }

  CC_DEVICE bool spills(const Place& place) const {
    return lane_index() == kWarp - 1 || place.token + kTokens >= packing_.length;
  }

  CC_DEVICE T* slot(int run) const { return ours_ + filling_ * kStageTokens + run * kRunTokens; }

  const DepthwiseParams& p_;
  const DepthwiseGrads& g_;
  const RowPacking& packing_;
  int channel_;
  T* ours_ = shared_memory<T>() + threadIdx.x / kWarp * kStages * kStageTokens +
             (lane_index() + 1) * kTokens;
  int filling_ = 0;
};

}  // namespace causal_conv::gpu::short_filter
