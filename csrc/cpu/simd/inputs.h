// Stages what both passes read: the filters of a block, and the inputs u of a tile.
#pragma once

#include "core/fusion.h"
#include "cpu/simd/sums.h"
#include "cpu/simd/walk.h"

namespace causal_conv::cpu::CC_ISA {

// The filters of a block of channels: a row for each tap, and then one for the bias.
class Filters {
 public:
  Filters(const DepthwiseParams& p, Real* rows) : p_(p), rows_(rows) {}

  void load(const Strip& block) {
    block_ = block;
    if (p_.bias) block.load(rows_ + block.size(p_.width), p_.bias, 0, 0, 1);
    if (p_.channels_per_filter == 1) return block.load(rows_, p_.weight, 0, 0, p_.width);
    for (int c = 0; c < block.channels;) {
      const int filter = (block.channel + c) / p_.channels_per_filter;
      const int end = lesser((filter + 1) * p_.channels_per_filter - block.channel, block.channels);
      for (int tap = 0; tap < p_.width; ++tap) {
        const Real weight = load_any<Scalar, Real>(p_.weight, 0, filter, tap);
        for (int i = c; i < end; ++i) rows_[block.size(tap) + i] = weight;
      }
      c = end;
    }
  }

  Factors taps(const Strip& strip) const {
    return {rows_ + (strip.channel - block_.channel), block_.pitch, p_.width};
  }

  // The pre-activation z of the outputs that `window` was staged for.
  void apply(const Strip& strip, Real* z, int tokens, Window window) const {
    const Real* bias = p_.bias ? taps(strip).first + block_.size(p_.width) : nullptr;
    apply_filter(strip, z, tokens, bias, taps(strip), window);
  }

 private:
  const DepthwiseParams& p_;
  Real* rows_;
  Strip block_ = {};
};

// u of tokens that exist: x, or its product with the gate, rounded to their dtype.
inline void load_tokens(const DepthwiseParams& p, const Strip& strip, Real* tile, int row,
                        int64_t t, int tokens, Real* spare) {
  strip.load(tile, p.x, row, t, tokens);
  if (!p.gated()) return;
  strip.load(spare, p.in_gate, row, t, tokens);
  dispatch_packed(p.x.dtype, [&](auto tag) {
    const auto round = [&](Vector u) { return widen(narrow(u, tag), tag); };
    strip.map(
        tile, tokens, [&](Vector x, Vector gate) { return prologue(x, gate, round); }, tile, spare);
  });
}

// The `tokens` inputs from `age` before a sequence's first token on: its state, or zeros.
inline void load_past(const States& states, const Sequence& s, const Strip& strip, Real* tile,
                      int64_t age, int tokens) {
  const int held = past_columns(states, s);
  fill_within(strip, tile, -age, tokens, -held, 0, [&](Real* to, int64_t from, int count) {
    const int column = past_column(states, s, -from);
    const int unwrapped = lesser(count, states.initial_len - column);
    strip.load(to, states.initial, s.read_slot, column, unwrapped);
    if (unwrapped == count) return;
    strip.load(to + strip.size(unwrapped), states.initial, s.read_slot, 0, count - unwrapped);
  });
}

// The inputs from `t` on, as the run sees them. `load(to, t, tokens)` reads those that are tokens.
template <class F>
CC_INLINE void fill_inputs(const Sequences& p, const Run& run, const Strip& strip, Real* tile,
                           int64_t t, int tokens, F load) {
  const Sequence& s = run.sequence;
  const int past = clamp<int64_t>(s.begin - t, 0, tokens);
  if (past > 0) load_past(p.states, s, strip, tile, s.begin - t, past);
  fill_within(strip, tile + strip.size(past), t + past, tokens - past, s.begin, s.end, load);
  mask_other_ids(p, run, strip, tile, t, tokens);
}

// Stages in `tile` all that the run's outputs from `t` on read.
inline Window stage_inputs(const DepthwiseParams& p, const Run& run, const Strip& strip, Real* tile,
                           int64_t t, int tokens, Real* spare) {
  const auto load = [&](Real* to, int64_t from, int count) {
    load_tokens(p, strip, to, run.row, from, count, spare);
  };
  const auto fill = [&](Real* to, int64_t from, int count) {
    fill_inputs(p, run, strip, to, from, count, load);
  };
  return stage_window(strip, tile, t - p.pad_left, tokens, p.width, p.dilation, fill);
}

}  // namespace causal_conv::cpu::CC_ISA
