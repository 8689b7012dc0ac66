// Convolution over trees of draft tokens: each token is convolved along its ancestors.
//
//   y[b, c, t] = activation(bias[c] + sum_lag weight[c, width - 1 - lag] * x[b, c, ancestor(t,
//   lag)])
//
// Above a root come the columns of its sequence's state, the newest first.
#pragma once

#include "core/depthwise_params.h"

namespace causal_conv {

struct TreeParams {
  // The same call with the tokens in a row: an update without packing, gates or dilation. Where it
  // has final states, which must be aligned left, the slots advance as they would for it.
  DepthwiseParams chain;

  // Each is (row, -, token), and negative for none. With neither form, the tree is a chain.
  View parents;
  View first_child, next_sibling;
  View parents_out;  // optional, with the links: it gets each token's parent, or 0 for the root

  // Optional: the state after each token. The windows of a chain may overlap.
  View windows;  // (row, channel, column), of the first token
  int64_t window_token_stride = 0;
  View window_rows;  // optional: each sequence's row, of `window_count`
  int window_count = 0;

  CC_INLINE View window(int64_t t) const {
    View view = windows;
    view.data = static_cast<char*>(view.data) + t * window_token_stride * size_of(view.dtype);
    return view;
  }
};

}  // namespace causal_conv
