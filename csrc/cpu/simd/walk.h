// From an item of the plan down to its tiles.
#pragma once

#include "core/sequence.h"
#include "cpu/simd/strip.h"

namespace causal_conv::cpu::CC_ISA {

// Adjacent tokens of one sequence and one `seq_idx`. To them, the sequence looks as if every token
// of another id were zero. So masks are applied while tiles are staged, and the sums need none.
struct Run {
  Sequence sequence;
  int row, begin, end;
  bool live;  // or else padding: indices that are out of range never reach the CPU's kernels
};

// The longest run that starts at token `t` of `row`, and ends by `limit`.
inline Run run_from(const Sequences& p, int row, int t, int limit) {
  const Sequence s = sequence_of(p, row, t);
  Run run{s, row, t, end_of_sequence(p, s, t, limit), token_kind(p, s, t) == Sequence::kLive};
  if (p.seq_idx) {
    const int64_t id = p.seq_idx.integer(row, t);
    for (run.end = t + 1; run.end < limit && p.seq_idx.integer(row, run.end) == id;) ++run.end;
  }
  return run;
}

// In a tile of the tokens from `t` on, zeroes those that `seq_idx` hides from the run.
inline void mask_other_ids(const Sequences& p, const Run& run, const Strip& strip, Real* tile,
                           int64_t t, int tokens) {
  if (!p.seq_idx) return;
  const auto mask = [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      if (!same_document(p, run.sequence, i, run.begin)) strip.clear(tile + strip.size(i - t), 1);
    }
  };
  mask(t, lesser<int64_t>(t + tokens, run.begin));
  mask(greater<int64_t>(t, run.end), lesser<int64_t>(t + tokens, p.seqlen));
}

// The channels of an item.
inline Strip block_of(const Plan& plan, int dim, int64_t item) {
  const int channel = static_cast<int>(item % plan.blocks * plan.block);
  return Strip::of_many(channel, lesser(plan.block, dim - channel));
}

// Calls `body(strip, t, tokens)` for the tiles that cover tokens [begin, end) of a block.
template <class F>
CC_INLINE void for_each_tile(const Plan& plan, const Strip& block, int64_t begin, int64_t end,
                             F body) {
  for (int c = 0; c < (plan.along_time ? block.channels : 1); ++c) {
    const Strip strip = plan.along_time ? Strip::of_one(block.channel + c) : block;
    for (int64_t t = begin; t < end; t += plan.tile_tokens) {
      body(strip, t, static_cast<int>(lesser<int64_t>(plan.tile_tokens, end - t)));
    }
  }
}

// Calls `body(row, begin, end)` for the part of each batch row that lies in a span.
template <class F>
CC_INLINE void for_each_row(const Plan& plan, int64_t span, F body) {
  const int64_t first = span * plan.span;
  int row = static_cast<int>(first / plan.length), t = static_cast<int>(first % plan.length);
  for (int64_t left = lesser<int64_t>(plan.span, plan.tokens - first); left > 0; ++row, t = 0) {
    const int end = static_cast<int>(lesser<int64_t>(t + left, plan.length));
    body(row, t, end);
    left -= end - t;
  }
}

// Calls `body(run)` for the runs of a span.
template <class F>
CC_INLINE void for_each_run(const Sequences& p, const Plan& plan, int64_t span, F body) {
  for_each_row(plan, span, [&](int row, int begin, int end) {
    for (int t = begin; t < end;) {
      const Run run = run_from(p, row, t, end);
      body(run);
      t = run.end;
    }
  });
}

}  // namespace causal_conv::cpu::CC_ISA
