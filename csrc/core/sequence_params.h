// What every 1-D call says about its tokens: how they form sequences, how far a filter reaches
// among them, and where their states lie. sequence.h has the rules that follow from it.
#pragma once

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

// Packing comes only with out_len == seqlen, and states only with a causal filter too.
struct Sequences {
  int batch = 0, dim = 0, seqlen = 0, out_len = 0;
  int width = 0, dilation = 1, pad_left = 0;
  int sequences = 0;  // `batch`, or the count that `cu_seqlens` bounds
  View seq_idx;       // (row, -, token)
  View cu_seqlens;    // (boundary, -, -)
  States states;

  CC_INLINE int history() const { return (width - 1) * dilation; }
  // How far the newest tap lies ahead of its output: 0 for a causal filter.
  CC_INLINE int lead() const { return history() - pad_left; }
};

}  // namespace causal_conv
