// A causal convolution whose channels are cut into parts, each with a dense output of its own:
//
//   y = the result of `conv`, unrounded
//   part = y, or y / sqrt(y . y + eps) with the product taken over each head of each token
#pragma once

#include <initializer_list>

#include "core/depthwise_params.h"

namespace causal_conv {

inline constexpr int kMaxParts = 4;

struct Part {
  int first = 0, size = 0;  // channels [first, first + size) of the convolution
  int head_size = 0;        // divides `size`; 0 where the part has no norm
  View y;                   // (row, channel of the part, token), stored as (row, token, channel)
};

struct SplitParams {
  DepthwiseParams conv;  // causal, with a filter a channel; it has no `y`, gates or residual
  int parts = 0;
  Part part[kMaxParts];
  double eps = 0;  // a positive normal float, so that a head of zeros stays zeros
};

struct SplitGrads {
  DepthwiseGrads conv;  // it has no `dy`
  View dy[kMaxParts];   // in x's dtype, of any strides; an absent one stands for zeros
};

// `view` from `channel` on.
inline View from_channel(View view, int channel) {
  if (view) view.data = view.at<char>(0, int64_t{channel} * size_of(view.dtype), 0);
  return view;
}

// The convolution of `count` channels alone, from `first` on.
inline DepthwiseParams conv_of_channels(DepthwiseParams conv, int first, int count) {
  for (View* view : {&conv.x, &conv.weight, &conv.bias, &conv.states.initial, &conv.states.final}) {
    *view = from_channel(*view, first);
  }
  conv.dim = count;
  return conv;
}

// That of part `i`, with the part's output as its `y`.
inline DepthwiseParams conv_of_part(const SplitParams& p, int i) {
  DepthwiseParams conv = conv_of_channels(p.conv, p.part[i].first, p.part[i].size);
  conv.y = p.part[i].y;
  return conv;
}

inline DepthwiseGrads grads_of_part(const SplitParams& p, const SplitGrads& g, int i) {
  DepthwiseGrads grads = g.conv;
  for (View* view : {&grads.dfinal, &grads.dx, &grads.dweight, &grads.dbias, &grads.dinitial}) {
    *view = from_channel(*view, p.part[i].first);
  }
  grads.dy = g.dy[i];
  return grads;
}

}  // namespace causal_conv
