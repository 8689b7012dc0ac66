// Stores the final state of a sequence, a column of a block of channels at a time.
#pragma once

#include "cpu/simd/inputs.h"

namespace causal_conv::cpu::CC_ISA {

template <class Bits>
CC_INLINE void copy_bits(Bits* to, int64_t to_stride, const Bits* from, int64_t from_stride,
                         int count) {
  if (to_stride == 1 && from_stride == 1) {
    __builtin_memmove(to, from, count * sizeof(Bits));
    return;
  }
  _Pragma("GCC unroll 4") for (int i = 0; i < count; ++i) to[i * to_stride] = from[i * from_stride];
}

// Within one dtype the bits move unchanged, even those of an fp64 state beside an fp32 `x`.
inline void copy_column(const Strip& block, const View& to, int to_row, int to_column,
                        const View& from, int from_row, int64_t from_column, Real* spare) {
  if (to.dtype != from.dtype) {
    block.load(spare, from, from_row, from_column, 1);
    return block.store(to, to_row, to_column, 1, spare);
  }
  const auto copy = [&]<class Bits>(Tag<Bits>) {
    copy_bits(to.at<Bits>(to_row, block.channel, to_column), to.channel_stride,
              from.at<Bits>(from_row, block.channel, from_column), from.channel_stride,
              block.channels);
  };
  const int size = size_of(to.dtype);
  size == 2 ? copy(Tag<uint16_t>{}) : size == 4 ? copy(Tag<uint32_t>{}) : copy(Tag<uint64_t>{});
}

// Where a block's states are one dense array, moves all their old columns at once and returns
// true. What spills from a channel into its neighbour lands in columns that are written next.
inline bool shift_dense_columns(const States& states, const Sequence& s, const Strip& block) {
  const int len = states.final_len;
  const auto is_dense = [&](const View& view) {
    return view.time_stride == 1 && view.channel_stride == len && view.dtype == states.final.dtype;
  };
  const int64_t shift = int64_t{s.next_column} + s.length() - len;
  if (states.ring_counts || s.final_next_column != len || s.read_slot < 0 ||
      states.initial_len != len || s.length() >= len || !is_dense(states.initial) ||
      !is_dense(states.final)) {
    return false;
  }
  const int size = size_of(states.final.dtype);
  const auto address = [&](const View& view, int slot, int64_t column) {
    const int64_t offset = slot * view.batch_stride + int64_t{block.channel} * len + column;
    return static_cast<char*>(view.data) + offset * size;
  };
  __builtin_memmove(address(states.final, s.write_slot, greater<int64_t>(-shift, 0)),
                    address(states.initial, s.read_slot, greater<int64_t>(shift, 0)),
                    (int64_t{block.channels} * len - greater(shift, -shift)) * size);
  return true;
}

// `Formula::store_state` for a block. The columns written may be the very ones that it reads.
inline void store_state(const DepthwiseParams& p, const Sequence& s, const Strip& block, Real* tile,
                        Real* spare) {
  if (s.write_slot < 0) return;
  const States& states = p.states;
  const bool shifted = shift_dense_columns(states, s, block);
  const int count = columns_to_store(states, s);
  const bool newest_first = columns_move_right(s);
  for (int i = 0; i < count; ++i) {
    const int age = newest_first ? i + 1 : count - i;
    const int column = final_column(states, s, age);
    const int64_t t = int64_t{s.end} - age;
    const int old_column = t < s.begin ? past_column(states, s, s.begin - t) : 0;
    if (old_column < 0 || !survives(p, s, t)) {
      block.clear(tile, 1);
      block.store(states.final, s.write_slot, column, 1, tile);
    } else if (t < s.begin) {
      if (shifted) continue;
      copy_column(block, states.final, s.write_slot, column, states.initial, s.read_slot,
                  old_column, tile);
    } else if (p.gated()) {
      load_tokens(p, block, tile, s.row, t, 1, spare);
      block.store(states.final, s.write_slot, column, 1, tile);
    } else {
      copy_column(block, states.final, s.write_slot, column, p.x, s.row, t, tile);
    }
  }
}

// Adds to the gradients of a run's inputs, from `t` on, those of their columns of the final state.
inline void add_final_gradient(const Sequences& p, const View& dfinal, const Sequence& s,
                               const Strip& strip, Real* tile, int64_t t, int tokens, Real* spare) {
  const int64_t first_kept = int64_t{s.end} - p.states.final_len;
  const int skipped = clamp<int64_t>(first_kept - t, 0, tokens);
  if (!dfinal || skipped == tokens || !survives(p, s, t)) return;
  strip.load(spare, dfinal, s.index, t + skipped - first_kept, tokens - skipped);
  strip.add(tile + strip.size(skipped), spare, tokens - skipped);
}

inline void final_states(const DepthwiseParams& p, const Share& share) {
  const Workspace workspace{share};
  for (int64_t item = share.begin; item < share.end; ++item) {
    const Sequence s = sequence_at(p, static_cast<int>(item / share.plan.blocks));
    store_state(p, s, block_of(share.plan, p.dim, item), workspace.tile(0), workspace.tile(1));
  }
}

}  // namespace causal_conv::cpu::CC_ISA
