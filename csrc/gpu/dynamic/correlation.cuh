// The gradients of a run's filters and of the bias, from windows of dy and x that are staged.
#pragma once

#include "gpu/device/mma.cuh"
#include "gpu/device/partial_sums.cuh"
#include "gpu/dynamic/taps.cuh"

namespace causal_conv::gpu::dynamic {

// Each block adds to its own part of these. Only a filter that all tokens share has a total.
struct Totals {
  PartialSums<float> bias, filter;
};

// Adds the run's `value(r, column)` to the block's `total(part, column)`, for 32 packs of `N`
// columns. Four threads share a pack.
template <int N, class T, class Value, class Total>
CC_DEVICE void add_up_rows(const Run<T>& run, int columns, Value value, Total total) {
  const Thread me;
  const int quarter = me.index % 4, first = me.index / 4 * N;
  Floats<N> sum{};
#pragma unroll 4
  for (int r = quarter; r < kTokens; r += 4) sum = sum + keep_if(run.holds(r), value(r, first));
#pragma unroll
  for (int apart = 1; apart < 4; apart *= 2)
    sum = sum + Math::map([&](float part) { return shuffle_xor(part, apart); }, sum);
  if (quarter >= N || first + quarter >= columns) return;
  float& so_far = total(run.plan.groups.divide(blockIdx.x).quotient, first + quarter);
  so_far =
      (run.shared.tokens.begin == run.shared.origin ? 0 : so_far) + (quarter ? sum[N - 1] : sum[0]);
}

// The block's own tokens of dy start at row `own` of the window.
template <class T>
CC_DEVICE void add_bias_gradient(const Run<T>& run, const Totals& totals, int own, int c) {
  const auto gradients = [&](int r, int i) {
    return keep_if(run.is_live(r), Pack<T, 2>::load(run.shared.window.at(own + r, i)).widen());
  };
  add_up_rows<2>(run, run.channels_from(c), gradients, [&](int part, int i) -> float& {
    return totals.bias.at(part, 0, run.channel(c + i));
  });
}

// dy @ x^T for a warp's tokens and the 48 rows of x that 32 of their taps reach.
template <class T>
class Correlation {
 public:
  CC_DEVICE void add(const Run<T>& run, int own, int taps) {
    const Thread me;
    const unsigned lane = me.lane();
    const T* gradients = run.shared.window.at(own + me.warp_row() + lane % 16, lane / 16 * 8);
    const T* inputs = run.shared.inputs.at(run.shift(kX) + me.warp_row() + lane / 16 * 8 + lane % 8,
                                           lane / 8 % 2 * 8);
    FragmentA dy[kChannels / 16];
#pragma unroll
    for (int c = 0; c < kChannels; c += 16) dy[c / 16] = load_matrices<4>(gradients + c);
#pragma unroll
    for (int step = 0; step < kSteps; step += 2) {
      if (step > 0 && !reaches(step, taps)) break;
#pragma unroll
      for (int c = 0; c < kChannels; c += 16) {
        const auto x = load_matrices<4>(inputs + Window<T>::offset(8 * step) + c);
        mma<T>(sums_[step], dy[c / 16], {{x.words[0], x.words[1]}});
        mma<T>(sums_[step + 1], dy[c / 16], {{x.words[2], x.words[3]}});
      }
    }
  }

  // The band of the sums is the gradient of the taps from `tap` on. It passes through shared
  // memory, so that neighbours store neighbours.
  template <class W>
  CC_DEVICE void finish(const Run<T>& run, const Totals& totals, int tap) const {
    if (run.is_masked) run.load_ids(kX, tap);
    __syncthreads();
    put(run);
    if (!run.is_plain()) clear_hidden(run);
    if (!totals.filter.data) return store<W>(run, run.filters(kDweight, tap));
    __syncthreads();
    add_up_rows<1>(
        run, run.taps_from(tap), [&](int r, int j) { return Floats<1>{{*gradient(run, r, j)}}; },
        [&](int part, int j) -> float& { return totals.filter.at(part, tap + j, run.head); });
  }

 private:
  static CC_DEVICE float* gradient(const Run<T>& run, int r, int j) {
    return BandMatrix<float>(run.shared).tap(r, j);
  }

  CC_DEVICE void put(const Run<T>& run) const {
    const Thread me;
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const int step = i / 2, half = i % 2;
      Pack<float, 2>::narrow({{sums_[step][2 * half], sums_[step][2 * half + 1]}})
          .store(BandMatrix<float>(run.shared).pair(me, step, half));
    }
    sync_warp();
  }

  static CC_DEVICE void clear_hidden(const Run<T>& run) {
    const Thread me;
#pragma unroll 1
    for (unsigned r = me.warp_row(); r < me.warp_row() + kWarpTokens; ++r) {
      if (!run.is_live(r) || (run.is_masked && run.hides(r, me.lane())))
        *gradient(run, r, me.lane()) = 0;
    }
    sync_warp();
  }

  template <class W>
  static CC_DEVICE void store(const Run<T>& run, const Region& to) {
    FilterWalk walk(to, greater(ceil_log2(to.channels), 3));
    const float* from = gradient(run, walk.r, walk.j);
    const int end = walk.position + (to.is_along_time() ? to.channels : kWarpTokens);
#pragma unroll 1
    while (walk.position < end) {
#pragma unroll
      for (int pass = 0; pass < 4; ++pass, walk.advance(), from += walk.pitch)
        Pack<W, 1>::narrow({*from}).store_if(walk.exists(), walk.address());
    }
  }

  FragmentC sums_[kSteps] = {};
};

}  // namespace causal_conv::gpu::dynamic
