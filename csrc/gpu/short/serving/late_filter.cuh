// A filter that is loaded only when it is about to be used. Making a Filter waits for its loads and
// takes registers, so a kernel with a chain of dependent loads prefetches it first, and makes it
// last.
#pragma once

#include "gpu/device/async_copy.cuh"
#include "gpu/short/filter.cuh"

namespace causal_conv::gpu::short_filter {

struct LateFilter {
  ByteView weight, bias;
  bool dense;

  explicit LateFilter(const DepthwiseParams& p)
      : weight(p.weight),
        bias(p.bias),
        dense(has_dense_filter(p, p.width <= 4 ? 4 : kMaxShortWidth)) {
    // Filters that channels share are few, and the first of them stands for all.
    if (p.channels_per_filter != 1) weight.channel_bytes = 0;
  }

  CC_DEVICE void prefetch(int channel) const {
    prefetch_if(true, offset_by(weight.data, channel, weight.channel_bytes));
    prefetch_if(bias.data, offset_by(bias.data, channel, bias.channel_bytes));
  }
};

}  // namespace causal_conv::gpu::short_filter
