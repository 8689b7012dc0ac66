// Two ways to multiply a run's band by its window. Each holds its taps and its sums in registers.
// `update(f)` replaces each pack of a thread's sums by `f(pack, row, channel)`, and `kWindow` is
// the rows of the window that a block reads.
#pragma once

#include "gpu/device/tf32.cuh"
#include "gpu/dynamic/run.cuh"

namespace causal_conv::gpu::dynamic {

template <class T, class W>
class TensorProduct {
 public:
  static constexpr int kWindow = kWindowRows;

  template <class F>
  CC_DEVICE void update(F f) {
    const Thread me;
#pragma unroll
    for (int i = 0; i < 2 * kPacks; ++i) {
      const int half = i / kPacks, n = i % kPacks;
      float &left = sums_[n][2 * half], &right = sums_[n][2 * half + 1];
      const Floats<2> pair = f(Floats<2>{{left, right}}, me.band_row(half), 8 * n + me.pair());
      left = pair[0], right = pair[1];
    }
  }

  CC_DEVICE void load_taps(const Run<T>& run, int tap) {
    const Thread me;
#pragma unroll
    for (int half = 0; half < 2; ++half) run.gather(taps_[half], me.band_row(half), tap, me.tap(0));
  }

  CC_DEVICE void multiply(const Run<T>& run, int shift, int taps) {
    const Thread me;
    if (run.p.seq_idx) mask_taps(run, me);
    const T* inputs =
        run.shared.window.at(shift + me.warp_row() + me.lane() % 16, me.lane() / 16 * 8);
#pragma unroll
    for (int step = 0; step < kSteps; step += 2) {
      if (8 * step >= kWarpTokens + taps - 1) break;
      const Operand band = operand(step);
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
  struct Operand {
    FragmentA parts[kIsNative ? 1 : 4];
  };

  CC_DEVICE W entry(int half, int step, int column) const {
    const int i = 2 * (step - half) + column;
    return 0 <= i && i < Thread::kEntries ? taps_[half][i][0] : W{};
  }

  CC_DEVICE Operand operand(int step) const {
    Operand band;
    if constexpr (kIsNative) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto column = [&](int c) { return entry(i % 2, step + i / 2, c); };
        band.parts[0].words[i] = Pack<W, 2>::gather(column).words[0];
      }
    } else {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        // The columns `k` and `k + 4` of a TF32 fragment stand for two adjacent tokens.
        const Floats<4> exact{{entry(0, step + i, 0), entry(1, step + i, 0), entry(0, step + i, 1),
                               entry(1, step + i, 1)}};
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

  static CC_DEVICE void add(FragmentC& sums, const Operand& band, const FragmentB& x) {
    if constexpr (kIsNative) {
      mma<T>(sums, band.parts[0], x);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        mma_tf32(sums, band.parts[i], bit_cast<FragmentB>(Pack<T, 2>{{x.words[i / 2]}}.widen()));
    }
  }

  CC_DEVICE void mask_taps(const Run<T>& run, Thread me) {
#pragma unroll
    for (int i = 0; i < 2 * Thread::kEntries; ++i) {
      const int half = i / Thread::kEntries, entry = i % Thread::kEntries;
      Pack<W, 1>& tap = taps_[half][entry];
      tap = tap.narrow({run.masked(tap.widen()[0], me.band_row(half), me.tap(entry))});
    }
  }

  Pack<W, 1> taps_[2][Thread::kEntries];
  FragmentC sums_[kPacks] = {};
};

// A short filter's outputs, by FMA. Tensor cores would add its taps in an order that depends on the
// token's place in its tile, and a short filter promises the same bits in any chunk.
//
// 8 lanes have 4 tokens. Each takes 8 of their channels, and loads one of their taps for all.
template <class T, class W>
class ShortProduct {
 public:
  static constexpr int kWindow = kWindowRows - kTaps + kMaxShortWidth;

  template <class F>
  CC_DEVICE void update(F f) {
    const Thread me;
#pragma unroll
    for (int i = 0; i < kRows; ++i) sums_[i] = f(sums_[i], row(me, i), channel(me));
  }

  CC_DEVICE void load_taps(const Run<T>& run, int) {
    const Thread me;
#pragma unroll
    for (int i = 0; i < kRows; ++i) run.gather(taps_[i], row(me, i), 0, me.index % 8);
  }

  CC_DEVICE void multiply(const Run<T>& run, int shift, int taps) {
    const Thread me;
    const auto input = [&](int i) CC_INLINE_LAMBDA {
      return Pack<T, 8>::load(run.shared.window.at(shift + row(me, i), channel(me))).widen();
    };
    Floats<kRows> own;
    Floats<8> inputs[kRows - 1 + kMaxShortWidth];
#pragma unroll
    for (int i = 0; i < kRows; ++i) own[i] = taps_[i][0].widen()[0];
    if (run.p.seq_idx) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) own[i] = run.masked(own[i], row(me, i), me.index % 8);
    }
#pragma unroll
    for (int i = 0; i < kRows - 1; ++i) inputs[i] = input(i);
#pragma unroll
    for (int k = 0; k < kMaxShortWidth; ++k) {
      if (k >= taps) break;
      inputs[k + kRows - 1] = input(k + kRows - 1);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const float tap = shuffle(own[i], me.lane() / 8 * 8 + k);
        sums_[i] = Math::fma(splat<8>(tap), inputs[k + i], sums_[i]);
      }
    }
  }

  // Only a tap that `seq_idx` has zeroed can meet what it should not.
  CC_DEVICE bool may_have_spread(const Run<T>& run) const {
    if (!run.p.seq_idx) return false;
    float zero = 0;
#pragma unroll
    for (int i = 0; i < 8 * kRows; ++i) zero = Math::fma(sums_[i / 8][i % 8], 0.f, zero);
    return zero != 0;
  }

 private:
  static constexpr int kRows = 4;
  static CC_DEVICE int row(Thread me, int i) { return me.index / 8 * kRows + i; }
  static CC_DEVICE int channel(Thread me) { return me.index % 8 * 8; }

  Pack<W, 1> taps_[kRows][1];
  Floats<8> sums_[kRows] = {};
};

}  // namespace causal_conv::gpu::dynamic
