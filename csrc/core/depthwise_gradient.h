// The gradients of depthwise_formula.h, for one element.
#pragma once

#include "core/depthwise_formula.h"

namespace causal_conv {

template <class Math, class Real>
struct GradientFormula {
  using Forward = Formula<Math, Real>;

  const DepthwiseParams& p;
  const DepthwiseGrads& g;
  View saved_dz = {};  // optional: `compute_dz` of every output, which spares a factor of `width`

  // The gradient of the pre-activation at `t`.
  CC_INLINE Real compute_dz(const Sequence& s, int c, int64_t t) const {
    if (token_kind(p, s, t) != Sequence::kLive) return 0;
    const Real z = p.activation == Activation::kNone ? 0 : Forward{p}.preactivation(s, c, t);
    const Real gate = p.gated() ? Forward::load(p.out_gate, s.row, c, t) : 0;
    return epilogue_gradient<Math>(fusion_of(p), p.activation, z, gate,
                                   Forward::load(g.dy, s.row, c, t));
  }

  CC_INLINE Real dz(const Sequence& s, int c, int64_t t) const {
    return saved_dz ? *saved_dz.at<Real>(s.row, c, t) : compute_dz(s, c, t);
  }

  // The gradient of u at `from`, a token or, before `s.begin`, a column of the initial state.
  CC_INLINE Real du(const Sequence& s, int c, int64_t from) const {
    const Forward forward{p};
    const int out_end = p.cu_seqlens ? s.end : p.out_len;
    Real sum = 0;
    for (int tap = 0; tap < p.width; ++tap) {
      const int64_t t = from + p.pad_left - tap * p.dilation;
      if (s.begin <= t && t < out_end && same_document(p, s, from, t)) {
        sum = Math::fma(forward.weight(c, tap), dz(s, c, t), sum);
      }
    }
    const int column = g.dfinal ? kept_column(p, s, from) : -1;
    return column < 0 ? sum : sum + Forward::load(g.dfinal, s.index, c, column);
  }

  // Writes the gradient of token `t` of `row`: of x, and of both gates where there are gates.
  CC_INLINE void store_token(const Sequence& s, int row, int c, int64_t t) const {
    const bool live = token_kind(p, s, t) == Sequence::kLive;
    const Real sum = live ? du(s, c, t) : 0;
    if (!p.gated()) return Forward::store(g.dx, row, c, t, sum);
    // Padding may hold NaN, which a gradient of 0 would not hide.
    const auto load = [&](const View& view) { return live ? Forward::load(view, row, c, t) : 0; };
    Forward::store(g.dx, row, c, t, prologue_gradient(sum, load(p.in_gate)));
    Forward::store(g.din_gate, row, c, t, prologue_gradient(sum, load(p.x)));
    const Real z = live ? Forward{p}.preactivation(s, c, t) : 0;
    Forward::store(g.dout_gate, row, c, t, out_gate_gradient(z, load(g.dy)));
  }

  CC_INLINE void store_initial(const Sequence& s, int c, int column) const {
    const int64_t from = int64_t{s.begin} - p.states.initial_len + column;
    Forward::store(g.dinitial, s.index, c, column, du(s, c, from));
  }

  // Adds output `t`'s share to the gradient of one tap; tap `width` stands for the bias.
  CC_INLINE Real add_filter_share(Real sum, const Sequence& s, int c, int64_t t, int tap) const {
    if (token_kind(p, s, t) != Sequence::kLive) return sum;
    if (tap == p.width) return sum + dz(s, c, t);
    const Forward forward{p};
    const int64_t from = forward.source(t, tap);
    if (!same_document(p, s, from, t)) return sum;
    return Math::fma(dz(s, c, t), forward.input(s, c, from), sum);
  }
};

}  // namespace causal_conv
