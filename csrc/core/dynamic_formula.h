// Dynamic convolution and its gradients for one element, for any strides and dtypes.
#pragma once

#include "core/dynamic_params.h"
#include "core/sequence.h"

namespace causal_conv {

// `Math` and `Real` are those of depthwise_formula.h.
template <class Math, class Real>
struct DynamicFormula {
  const DynamicParams& p;

  CC_INLINE static Real load(const View& view, int64_t row, int64_t c, int64_t t) {
    return load_any<Math, Real>(view, row, c, t);
  }

  // What tap `tap` of output `t` reads: a token of its document, a column of its state, or zero.
  CC_INLINE Real input(const Sequence& s, int c, int64_t t, int tap) const {
    const int64_t from = t + tap - p.pad_left;
    if (from >= s.end || !same_document(p, s, from, t)) return 0;
    if (from >= s.begin) return load(p.x, s.row, c, from);
    const int column = past_column(p.states, s, s.begin - from);
    return column < 0 ? 0 : load(p.states.initial, s.read_slot, c, column);
  }

  // The GPU's recipe for a short filter: add the taps by FMA from the oldest, and then the bias.
  CC_INLINE Real output(const Sequence& s, int c, int64_t t) const {
    if (token_kind(p, s, t) != Sequence::kLive) return 0;
    const int head = c / p.channels_per_head;
    Real sum = 0;
    for (int tap = 0; tap < p.width; ++tap)
      sum = Math::fma(load(p.weight.tap(tap), s.row, head, t), input(s, c, t, tap), sum);
    return p.bias ? sum + load(p.bias, 0, c, 0) : sum;
  }

  // The gradient of the input at `from`: a token or, before `s.begin`, a column of the state.
  CC_INLINE Real input_gradient(const DynamicGrads& g, const Sequence& s, int c,
                                int64_t from) const {
    const int head = c / p.channels_per_head;
    const int column = g.dfinal ? kept_column(p, s, from) : -1;
    Real sum = column < 0 ? 0 : load(g.dfinal, s.index, c, column);
    for (int tap = 0; tap < p.width; ++tap) {
      const int64_t t = from + p.pad_left - tap;
      if (t < s.begin || t >= s.end || !same_document(p, s, from, t)) continue;
      sum = Math::fma(load(p.weight.tap(tap), s.row, head, t), load(g.dy, s.row, c, t), sum);
    }
    return sum;
  }

  CC_INLINE Real dx(const DynamicGrads& g, const Sequence& s, int c, int64_t t) const {
    return token_kind(p, s, t) == Sequence::kLive ? input_gradient(g, s, c, t) : 0;
  }

  CC_INLINE Real dweight(const DynamicGrads& g, const Sequence& s, int head, int tap,
                         int64_t t) const {
    if (token_kind(p, s, t) != Sequence::kLive) return 0;
    Real sum = 0;
    for (int c = head * p.channels_per_head; c < (head + 1) * p.channels_per_head; ++c)
      sum = Math::fma(load(g.dy, s.row, c, t), input(s, c, t, tap), sum);
    return sum;
  }
};

}  // namespace causal_conv
