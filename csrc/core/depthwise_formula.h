// The 1-D operation for one element, with every option, for any strides and dtypes.
//
// This is also the recipe that gives a token the same bits on every path: start from the bias or
// +0, add taps by FMA from the oldest, take a masked input as +0, activate, then gate or add.
// The build forbids the compiler to contract or reorder any of it.
#pragma once

#include "core/depthwise_params.h"
#include "core/fusion.h"
#include "core/sequence.h"

namespace causal_conv {

// `Math` brings a back end's conversions, `fma` and `sigmoid`. `Real` is float, or double for fp64.
template <class Math, class Real>
struct Formula {
  const DepthwiseParams& p;

  CC_INLINE static Real load(const View& view, int64_t row, int64_t c, int64_t t) {
    return load_any<Math, Real>(view, row, c, t);
  }

  CC_INLINE static void store(const View& view, int64_t row, int64_t c, int64_t t, Real value) {
    store_any<Math>(view, row, c, t, value);
  }

  CC_INLINE Real weight(int c, int tap) const {
    return load(p.weight, 0, p.channels_per_filter == 1 ? c : c / p.channels_per_filter, tap);
  }

  // Where tap `tap` of output `t` reads.
  CC_INLINE int64_t source(int64_t t, int tap) const { return t + tap * p.dilation - p.pad_left; }

  // u at `t`, which may lie before or after the sequence. State columns come as `Value`.
  template <class Value = Real>
  CC_INLINE Value input(const Sequence& s, int c, int64_t t) const {
    if (t >= s.end) return 0;
    if (t < s.begin) {
      const int column = past_column(p.states, s, s.begin - t);
      return column < 0 ? 0 : load_any<Math, Value>(p.states.initial, s.read_slot, c, column);
    }
    const Real x = load(p.x, s.row, c, t);
    if (!p.gated()) return x;
    return prologue(x, load(p.in_gate, s.row, c, t), [&](Real u) -> Real {
      const float single = static_cast<float>(u);
      if (p.x.dtype == DType::kHalf) return Math::widen(Math::to_half(single));
      return p.x.dtype == DType::kBFloat16 ? Math::widen(Math::to_bfloat16(single)) : u;
    });
  }

  CC_INLINE Real preactivation(const Sequence& s, int c, int64_t t) const {
    Real z = p.bias ? load(p.bias, 0, c, 0) : 0;
    for (int tap = 0; tap < p.width; ++tap) {
      const int64_t from = source(t, tap);
      z = Math::fma(weight(c, tap), same_document(p, s, from, t) ? input(s, c, from) : Real{0}, z);
    }
    return z;
  }

  // The output of a live token, from its pre-activation.
  CC_INLINE Real finish(const Sequence& s, int c, int64_t t, Real z) const {
    const View& side = side_input(p, fusion_of(p));
    return epilogue<Math>(fusion_of(p), p.activation, z, side ? load(side, s.row, c, t) : 0);
  }

  CC_INLINE Real output(const Sequence& s, int c, int64_t t) const {
    const Sequence::Kind kind = token_kind(p, s, t);
    if (kind != Sequence::kLive) return filler(kind);
    return finish(s, c, t, preactivation(s, c, t));
  }

  // Writes one channel of the final state, which may be the very columns that it reads.
  CC_INLINE void store_state(const Sequence& s, int c) const {
    const States& states = p.states;
    const int count = columns_to_store(states, s);
    const bool newest_first = columns_move_right(s);
    for (int i = 0; i < count; ++i) {
      const int age = newest_first ? i + 1 : count - i;
      const int64_t t = int64_t{s.end} - age;
      // As a double, an old column of any dtype moves unchanged.
      const double value = survives(p, s, t) ? input<double>(s, c, t) : 0;
      store_any<Math>(states.final, s.write_slot, c, final_column(states, s, age), value);
    }
  }
};

}  // namespace causal_conv
