// Two ways to multiply a run's band by its window. Each holds its sums in registers.
// `for_each(f)` calls `f(pack, row, channel)` with each pack of a thread's sums, and `kWindow` is
// the rows of the window that a block reads. `kWidest` is the most taps that a product takes.
#pragma once

#include "gpu/device/tf32.cuh"
#include "gpu/dynamic/taps.cuh"

namespace causal_conv::gpu::dynamic {

template <class T, class W, class Taps>
class TensorProduct {
 public:
  static constexpr int kWindow = kWindowRows, kWidest = kMaxWidth;

  template <class F>
  CC_DEVICE void for_each(F f) const {
    const Thread me;
#pragma unroll
    for (int i = 0; i < 2 * kPacks; ++i) {
      const int half = i / kPacks, n = i % kPacks;
      f(Floats<2>{{sums_[n][2 * half], sums_[n][2 * half + 1]}}, me.band_row(half),
        8 * n + me.pair());
    }
  }

  CC_DEVICE void load_taps(const Run<T>& run, int tap) { taps_.load(run, tap); }
  CC_DEVICE void keep_taps() const { taps_.keep(); }

  CC_DEVICE void multiply(const Run<T>& run, int shift, int taps) {
    const Thread me;
    if (run.is_masked) taps_.mask(run, me);
    const T* inputs =
        run.shared.window.at(shift + me.warp_row() + me.lane() % 16, me.lane() / 16 * 8);
#pragma unroll
    for (int step = 0; step < kSteps; step += 2) {
      if (step > 0 && !reaches(step, taps)) break;
      const Columns band = columns(run, me, step);
#pragma unroll
      for (int n = 0; n < kPacks; n += 2) {
        const auto x = load_matrices<4, true>(inputs + run.shared.window.offset(8 * step) + 8 * n);
        add(sums_[n], band, {{x.words[0], x.words[1]}});
        add(sums_[n + 1], band, {{x.words[2], x.words[3]}});
      }
    }
  }

  // A NaN or an Inf in the window reaches every row of its channel, so one row tells.
  CC_DEVICE bool may_have_spread(const Run<T>&) const {
    float zero = 0;
#pragma unroll
    for (const FragmentC& sums : sums_)
      zero = Math::fma(sums[0], 0.f, Math::fma(sums[1], 0.f, zero));
    return zero != 0;
  }

 private:
  static constexpr int kPacks = kChannels / 8;

  // 16 columns of the band. fp32 taps take TF32, which holds either 16-bit format exactly. There
  // they are two steps of 8 columns, each as its low bits and then its high ones.
  static constexpr bool kIsNative = sizeof(W) == 2;
  struct Columns {
    FragmentA parts[kIsNative ? 1 : 4];
  };

  CC_DEVICE Columns columns(const Run<T>& run, Thread me, int step) const {
    Columns band;
    if constexpr (kIsNative) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        band.parts[0].words[i] = taps_.pair(run, me, step + i / 2, i % 2).words[0];
    } else {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        // The columns `k` and `k + 4` of a TF32 fragment stand for two adjacent tokens.
        const Pack<W, 2> upper = taps_.pair(run, me, step + i, 0);
        const Pack<W, 2> lower = taps_.pair(run, me, step + i, 1);
        const Floats<4> exact{{upper[0], lower[0], upper[1], lower[1]}};
        // Rounding could turn the largest taps into Inf, and an Inf must leave no rest.
        const auto cut = [](float a) {
          return bit_cast<float>(bit_cast<uint32_t>(a) & 0xffffe000);
        };
        const auto rest = [](float a, float high) { return a == high ? 0 : a - high; };
        const Floats<4> high = Math::map(cut, exact);
        band.parts[2 * i] = round_to_tf32(bit_cast<FragmentA>(Math::map(rest, exact, high)));
        band.parts[2 * i + 1] = bit_cast<FragmentA>(high);
      }
    }
    return band;
  }

  static CC_DEVICE void add(FragmentC& sums, const Columns& band, const FragmentB& x) {
    if constexpr (kIsNative) {
      mma<T>(sums, band.parts[0], x);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        mma_tf32(sums, band.parts[i], bit_cast<FragmentB>(Pack<T, 2>{{x.words[i / 2]}}.widen()));
    }
  }

  Taps taps_;
  FragmentC sums_[kPacks] = {};
};

// A short filter's outputs, by FMA. Tensor cores would add its taps in an order that depends on the
// token's place in its tile, and a short filter promises the same bits in any chunk.
//
// 8 lanes have 4 tokens. Each takes 8 of their channels, and loads one of their taps for all.
template <class T, class W>
class ShortProduct {
 public:
  static constexpr int kWindow = kTokens + 16, kWidest = kMaxShortWidth;

  template <class F>
  CC_DEVICE void for_each(F f) const {
    const Thread me;
#pragma unroll
    for (int i = 0; i < kRows; ++i) f(sums_[i], row(me, i), channel(me));
  }

  CC_DEVICE void load_taps(const Run<T>& run, int) {
    const Thread me;
    const Region band = run.filters(kBand, 0);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int r = row(me, i), j = me.index % 8;
      taps_[i] = Pack<W, 1>::load_if(band.holds(r, j), band.at(r, j));
    }
  }
  CC_DEVICE void keep_taps() const {}

  CC_DEVICE void multiply(const Run<T>& run, int shift, int taps) {
    const Thread me;
    const auto input = [&](int i) CC_INLINE_LAMBDA {
      return Pack<T, 8>::load(run.shared.window.at(shift + row(me, i), channel(me))).widen();
    };
    Floats<kRows> own;
    Floats<8> inputs[kRows - 1 + kMaxShortWidth];
#pragma unroll
    for (int i = 0; i < kRows; ++i) own[i] = taps_[i].widen()[0];
    if (run.is_masked) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) own[i] = run.masked(own[i], row(me, i), me.index % 8);
    }
    // The lanes swap their taps in the own tile, which is free until the results come.
    float* swapped = reinterpret_cast<float*>(run.shared.own.at(row(me, 0)));
    Pack<float, kRows>::narrow(own).store(swapped + me.index % 8 * kRows);
    sync_warp();
#pragma unroll
    for (int i = 0; i < kRows - 1; ++i) inputs[i] = input(i);
#pragma unroll
    for (int k = 0; k < kMaxShortWidth; ++k) {
      if (k >= taps) break;
      inputs[k + kRows - 1] = input(k + kRows - 1);
      const Floats<kRows> tap = Pack<float, kRows>::load(swapped + k * kRows).widen();
#pragma unroll
      for (int i = 0; i < kRows; ++i)
        sums_[i] = Math::fma(splat<8>(tap[i]), inputs[k + i], sums_[i]);
    }
    sync_warp();
  }

  // Only a tap that `seq_idx` has zeroed can meet what it should not.
  CC_DEVICE bool may_have_spread(const Run<T>& run) const {
    if (!run.is_masked) return false;
    float zero = 0;
#pragma unroll
    for (int i = 0; i < 8 * kRows; ++i) zero = Math::fma(sums_[i / 8][i % 8], 0.f, zero);
    return zero != 0;
  }

 private:
  static constexpr int kRows = 4;
  static CC_DEVICE int row(Thread me, int i) { return me.index / 8 * kRows + i; }
  static CC_DEVICE int channel(Thread me) { return me.index % 8 * 8; }

  Pack<W, 1> taps_[kRows];
  Floats<8> sums_[kRows] = {};
};

}  // namespace causal_conv::gpu::dynamic
