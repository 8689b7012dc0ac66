// Dynamic convolution and its gradients for one element, for any strides and dtypes.
#pragma once

#include "core/dynamic_params.h"

namespace causal_conv {

// `Math` and `Real` are those of depthwise_formula.h.
template <class Math, class Real>
struct DynamicFormula {
  const DynamicParams& p;

  CC_INLINE static Real load(const View& view, int64_t row, int64_t c, int64_t t) {
    return load_any<Math, Real>(view, row, c, t);
  }

  // Beyond its ends, x is zeros.
  CC_INLINE Real input(int row, int c, int64_t t) const {
    return 0 <= t && t < p.seqlen ? load(p.x, row, c, t) : 0;
  }

  CC_INLINE Real output(int row, int c, int64_t t) const {
    const int head = c / p.channels_per_head;
    Real sum = p.bias ? load(p.bias, 0, c, 0) : 0;
    for (int tap = 0; tap < p.width; ++tap) {
      const Real weight = load(p.weight.tap(tap), row, head, t);
      sum = Math::fma(weight, input(row, c, t + tap - p.pad_left), sum);
    }
    return sum;
  }

  CC_INLINE Real dx(const View& dy, int row, int c, int64_t from) const {
    const int head = c / p.channels_per_head;
    Real sum = 0;
    for (int tap = 0; tap < p.width; ++tap) {
      const int64_t t = from + p.pad_left - tap;
      if (t < 0 || t >= p.out_len) continue;
      sum = Math::fma(load(p.weight.tap(tap), row, head, t), load(dy, row, c, t), sum);
    }
    return sum;
  }

  CC_INLINE Real dweight(const View& dy, int row, int head, int tap, int64_t t) const {
    Real sum = 0;
    for (int c = head * p.channels_per_head; c < (head + 1) * p.channels_per_head; ++c) {
      sum = Math::fma(load(dy, row, c, t), input(row, c, t + tap - p.pad_left), sum);
    }
    return sum;
  }
};

}  // namespace causal_conv
