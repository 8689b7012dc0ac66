// The one 1-D operation, and the only thing that the op layer hands to its kernels:
//
//   u = x, or in_gate * x rounded to x's dtype
//   z[b, c, t] = bias[c] + sum_k weight[f, k] * u[b, c, t + k * dilation - pad_left]
//   y = activation(z), then * out_gate or + residual
//
// Channel c has filter f = c / channels_per_filter.
#pragma once

#include "core/activation.h"
#include "core/sequence_params.h"

namespace causal_conv {

struct DepthwiseOperands {
  int channels_per_filter = 1;
  Activation activation = Activation::kNone;
  // Whether a sample must get the same bits in any batch even with a wide filter, which can cost
  // speed. Short filters always give that.
  bool batch_invariant = false;
  bool early_indices = false;  // a promise that the kernel before writes no index tensor

  View x, y;
  View weight;  // (-, filter, tap)
  View bias;    // (-, channel, -)
  View residual;
  // Both or neither, of any strides, and never with an activation or a residual.
  View in_gate, out_gate;
};

// Gates, packing and states come only with a causal filter and out_len == seqlen, where a token is
// both an input and an output. `features_of` enforces that, and the rule for the gates.
struct DepthwiseParams : Sequences, DepthwiseOperands {
  CC_INLINE bool gated() const { return static_cast<bool>(in_gate); }
  CC_INLINE int filters() const { return dim / channels_per_filter; }
};

// Each has the shape of its namesake in DepthwiseParams. Backward reads neither `y` nor `residual`.
struct DepthwiseGrads {
  View dy, dfinal;
  View dx, din_gate, dout_gate, dweight, dbias, dinitial;
};

}  // namespace causal_conv
