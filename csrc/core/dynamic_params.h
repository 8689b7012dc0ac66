// Dynamic convolution, in which every token of every head has a filter of its own:
//
//   y[b, c, t] = bias[c] + sum_k weight[b, c / channels_per_head, k, t] * x[b, c, t + k - pad_left]
#pragma once

#include "core/view.h"

namespace causal_conv {

// (batch, head, tap, token)
struct TokenFilters {
  View first_tap;  // (batch, head, token)
  int64_t tap_stride = 0;

  CC_INLINE View tap(int index) const {
    View view = first_tap;
    view.data = static_cast<char*>(view.data) + index * tap_stride * size_of(view.dtype);
    return view;
  }
};

struct DynamicParams {
  // `out_len` is under `seqlen` in decoding, where x starts with tokens that are only context.
  int batch = 0, dim = 0, seqlen = 0, out_len = 0;
  int width = 0, pad_left = 0;  // 0 <= pad_left < width
  int heads = 0, channels_per_head = 0;

  View x, y;
  TokenFilters weight;  // `out_len` tokens
  View bias;            // (-, channel, -); optional
};

// Each has the shape of its namesake. Backward does not read `y`.
struct DynamicGrads {
  View dy, dx;
  TokenFilters dweight;
  View dbias;  // optional
};

}  // namespace causal_conv
