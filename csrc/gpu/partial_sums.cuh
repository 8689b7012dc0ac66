// Filter gradients in two passes and a fixed order, so that they repeat bit for bit: each part of
// a call leaves its own sums, and one kernel adds those up.
#pragma once

#include "core/conv1d_params.h"
#include "gpu/platform.cuh"

namespace causal_conv::gpu {

// (part, tap, channel); tap `width` stands for the bias.
template <class Real>
struct PartialSums {
  Real* data;
  int64_t parts;
  int taps, dim;

  static PartialSums allocate(const Conv1dParams& p, int64_t parts, Context& context) {
    return {context.scratch<Real>(parts * (p.width + 1) * p.dim), parts, p.width + 1, p.dim};
  }

  CC_INLINE Real& at(int64_t part, int tap, int channel) const {
    return data[(part * taps + tap) * dim + channel];
  }

  // For kernels that count taps by lag, and keep the bias at `lag == lags`.
  CC_DEVICE void store_by_lag(int64_t part, int lag, int lags, int channel, Real sum) const {
    const int width = taps - 1;
    if (lag == lags || lag < width) at(part, lag == lags ? width : width - 1 - lag, channel) = sum;
  }
};

// Adds the parts into dweight and dbias.
template <class Real>
void reduce_partial_sums(const Conv1dParams& p, const Conv1dGrads& g, const PartialSums<Real>& sums,
                         Context& context);

}  // namespace causal_conv::gpu
