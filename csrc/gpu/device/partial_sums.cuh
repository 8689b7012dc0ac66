// Filter gradients in two passes and a fixed order, so that they repeat bit for bit: each part of
// a call leaves its own sums, and one kernel adds those up.
#pragma once

#include "core/view.h"
#include "gpu/device/pack.cuh"

namespace causal_conv::gpu {

// (part, tap, channel); tap `width` stands for the bias.
template <class Real>
struct PartialSums {
  Real* data;
  int64_t parts;
  int taps, dim;

  // `width` counts a filter's taps along all its axes, and is 0 where there is only a bias.
  static PartialSums allocate(int64_t parts, int width, int dim, Context& context) {
    return {context.scratch<Real>(parts * (width + 1) * dim), parts, width + 1, dim};
  }

  // Adds the parts, and the channels that share a filter. `dbias` may be absent.
  void reduce(const View& dweight, const View& dbias, int channels_per_filter,
              Context& context) const;

  CC_INLINE Real& at(int64_t part, int tap, int channel) const {
    return data[(part * taps + tap) * dim + channel];
  }

  // For kernels that count taps by lag, and keep the bias at `lag == lags`.
  CC_DEVICE void store_by_lag(int64_t part, int lag, int lags, int channel, Real sum) const {
    const int width = taps - 1;
    if (lag == lags || lag < width) at(part, lag == lags ? width : width - 1 - lag, channel) = sum;
  }

  // The same for a warp on one channel, whose lanes each hold a share of every sum.
  template <int N>
  CC_DEVICE void store_warp_sums(int64_t part, int channel, const Floats<N>& shares) const {
    float ours = 0;
#pragma unroll
    for (int lag = 0; lag < N; ++lag) {
      const float sum = warp_sum(shares[lag]);
      if (lane_index() == lag) ours = sum;
    }
    store_by_lag(part, lane_index(), N - 1, channel, ours);
  }
};

}  // namespace causal_conv::gpu
