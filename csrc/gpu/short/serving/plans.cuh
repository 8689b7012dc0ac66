// What the plans of an update and of a tree share.
#pragma once

#include "gpu/short/filter.cuh"
#include "gpu/short/serving/columns.cuh"

namespace causal_conv::gpu::short_filter {

// Making a Filter waits for its loads and takes registers, so a kernel with a chain of dependent
// loads prefetches it first, and makes it last.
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

// A call, overwritten with what engines usually pass, for states that are `kPacks` or `kStaged`. If
// that `held` already, a kernel may read this copy, whose constants spare it most of its code. The
// usual gated call is LFM's.
template <class Plan>
struct Usual {
  DepthwiseParams p;
  Plan plan;
  bool held = true;

  CC_INLINE Usual(const DepthwiseParams& call, const Plan& given, ColumnAccess states,
                  bool gated = false)
      : p(call), plan(given) {
    set(p.width, gated ? 3 : 4), set(p.dilation, 1), set(p.weight.dtype, DType::kBFloat16);
    set(p.activation, gated ? Activation::kNone : Activation::kSilu);
    set(p.states.ring_counts.data, nullptr);
    if (gated)
      set(p.bias.data, nullptr), set(p.channels_per_filter, 1), set(p.weight.time_stride, 1),
          set(p.weight.channel_stride, 3);
    set(plan.filter.dense, !gated), plan.make_usual(*this, states);
  }

  CC_INLINE void set(auto& field, auto value) { held &= field == value, field = value; }
  CC_INLINE void set(ColumnLayout& layout, ColumnAccess access) {
    set(layout.dtype, DType::kBFloat16), set(layout.access, access);
  }
};

}  // namespace causal_conv::gpu::short_filter
