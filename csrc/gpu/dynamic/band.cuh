// Dynamic convolution as a product with a banded matrix:
//
//   out[t] = sum_j filters(j, t) * in[t - back + j]
//
// The input gradient has this form too: its filter is a diagonal through those of the outputs that
// read the input.
#pragma once

#include "core/dynamic_formula.h"
#include "core/features.h"
#include "gpu/device/pack.cuh"

namespace causal_conv::gpu::dynamic {

struct Band {
  View in, out, bias;
  TokenFilters filters;
  int back;
  bool transposed;  // if so, a tap exists only where its element of `in` does
};

inline Band forward_band(const DynamicParams& p) {
  return {p.x, p.y, p.bias, p.weight, p.pad_left, false};
}

inline Band backward_band(const DynamicParams& p, const DynamicGrads& g) {
  View oldest = p.weight.tap(p.width - 1);
  const int64_t next_token = oldest.time_stride;
  oldest.data = static_cast<char*>(oldest.data) - p.lead() * next_token * size_of(oldest.dtype);
  return {g.dy, g.dx, {}, {oldest, next_token - p.weight.tap_stride}, p.lead(), true};
}

CC_INLINE bool has_sequences(const DynamicParams& p) {
  return p.seq_idx || p.cu_seqlens || p.states.initial;
}

CC_DEVICE bool is_finite(float value) { return value - value == 0; }

template <class T>
CC_DEVICE int bytes(int64_t stride) {
  return static_cast<int>(stride * int64_t{sizeof(T)});
}

// What neither kernel of this family takes.
inline Refusal refuse_any(const DynamicParams& p, const DynamicGrads& g) {
  if (!p.x) return "an empty tensor";
  const View& filters = p.weight.first_tap;
  if (filters.dtype != p.x.dtype && filters.dtype != DType::kFloat)
    return "a weight that is neither fp32 nor like x";
  int64_t stride = greater(p.weight.tap_stride, g.dweight.tap_stride);
  for (const View* view : {&p.x, &g.dy, &filters, &g.dweight.first_tap})
    stride = greater(stride, view->time_stride);
  const bool fits = stride <= kMaxStride && greater(p.seqlen, p.dim) <= kMaxLength;
  return fits ? nullptr : "a stride or a length this large";
}

}  // namespace causal_conv::gpu::dynamic
