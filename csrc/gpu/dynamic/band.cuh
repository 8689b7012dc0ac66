// Dynamic convolution as a product with a banded matrix:
//
//   out[t] = sum_j filter(t, j) * in[t - back + j]
//
// The input gradient has this form too: its filter is a diagonal through those of the outputs that
// read the input.
#pragma once

#include "core/dynamic_params.h"

namespace causal_conv::gpu::dynamic {

struct Band {
  View in, out, bias;
  int in_length, out_length, back;
  TokenFilters filters;
  bool transposed;
};

inline Band forward_band(const DynamicParams& p) {
  return {p.x, p.y, p.bias, p.seqlen, p.out_len, p.pad_left, p.weight, false};
}

inline Band backward_band(const DynamicParams& p, const DynamicGrads& g) {
  return {g.dy, g.dx, {}, p.out_len, p.seqlen, p.width - 1 - p.pad_left, p.weight, true};
}

}  // namespace causal_conv::gpu::dynamic
