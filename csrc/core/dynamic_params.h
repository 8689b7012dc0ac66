// Dynamic convolution, in which every token of every head has a filter of its own:
//
//   y[b, c, t] = bias[c] + sum_k weight[b, c / channels_per_head, k, t] * x[b, c, t + k - pad_left]
#pragma once

#include "core/sequence_params.h"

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

struct DynamicOperands {
  int heads = 0, channels_per_head = 0;
  View x, y;
  TokenFilters weight;
  View bias;  // (-, channel, -); optional
};

// There is no dilation, and an output for each input. States have no indices. The kernels read the
// initial ones, and leave the final ones to `store_final_states`.
struct DynamicParams : Sequences, DynamicOperands {};

// Each has the shape of its namesake. Backward does not read `y`.
struct DynamicGrads {
  View dy, dfinal;
  View dx, dbias, dinitial;  // the last two are optional
  TokenFilters dweight;
};

}  // namespace causal_conv
