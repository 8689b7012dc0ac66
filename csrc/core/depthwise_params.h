// The one 1-D operation, and the only thing that the op layer hands to its kernels:
//
//   u = x, or in_gate * x rounded to x's dtype
//   z[b, c, t] = bias[c] + sum_k weight[f, k] * u[b, c, t + k * dilation - pad_left]
//   y = activation(z), then * out_gate or + residual
//
// Channel c has filter f = c / channels_per_filter.
#pragma once

#include "core/activation.h"
#include "core/view.h"

namespace causal_conv {

// Where sequences find the inputs before their first token, and leave their last ones.
// An update is a forward call whose `initial` and `final` are the same pool.
struct States {
  View initial, final;  // (slot, channel, column), newest column last
  int initial_len = 0, final_len = 0;
  int slots = 0;
  // One value a sequence; each is optional, and a call has at most one of the last three.
  View read_slots, write_slots, has_initial, rollback, ring_counts, accepted;

  // The rule of vLLM and SGLang, for a pool that is updated in place. A slot is filled from its
  // first column, and the columns that it does not need stay as they are. The history starts at
  // column `accepted - 1`, or else 0, and a count of 0 stands for 1. With `accepted`, the slot
  // keeps all the new tokens, and all but the oldest input of that history. An empty sequence is
  // padding.
  bool aligned_left = false;
  int64_t null_slot = -1;  // this slot is padding, as the negative ones are

  // With `seq_idx`, states skip the padding at either end of a row. These are two counts for each
  // row, from `count_padding`: the padding tokens at its start, and at its end.
  const int* padding = nullptr;
};

inline constexpr int kMaxWidth = 4096;
// Up to this width a filter is short, and a token has the same bits on every path.
inline constexpr int kMaxShortWidth = 8;

struct DepthwiseParams {
  int batch = 0, dim = 0, seqlen = 0, out_len = 0;
  int width = 0, dilation = 1, pad_left = 0, channels_per_filter = 1;
  Activation activation = Activation::kNone;
  // Whether a sample must get the same bits in any batch even with a wide filter, which can cost
  // speed. Short filters always give that.
  bool batch_invariant = false;
  bool early_indices = false;  // a promise that the kernel before writes no index tensor

  View x, y;
  View weight;  // (-, filter, tap)
  View bias;    // (-, channel, -)
  View residual;

  // Gates, packing and states come only with a causal filter and out_len == seqlen, where a token
  // is both an input and an output. `features_of` enforces that, and the rule for the gates.
  View in_gate,
      out_gate;       // both or neither, of any strides; never with an activation or a residual
  int sequences = 0;  // `batch`, or the count that `cu_seqlens` bounds
  View seq_idx;       // (row, -, token)
  View cu_seqlens;    // (boundary, -, -)
  States states;

  CC_INLINE int history() const { return (width - 1) * dilation; }
  // How far the newest tap lies ahead of its output: 0 for a causal filter.
  CC_INLINE int lead() const { return history() - pad_left; }
  CC_INLINE bool gated() const { return static_cast<bool>(in_gate); }
  CC_INLINE int filters() const { return dim / channels_per_filter; }
};

// Each has the shape of its namesake in DepthwiseParams. Backward reads neither `y` nor `residual`.
struct DepthwiseGrads {
  View dy, dfinal;
  View dx, din_gate, dout_gate, dweight, dbias, dinitial;
};

}  // namespace causal_conv
