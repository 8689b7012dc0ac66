// Which tokens make a sequence, and which state it owns. Whatever the index tensors hold, the
// results stay in bounds.
#pragma once

#include "core/depthwise_params.h"

namespace causal_conv {

struct Sequence {
  enum Kind : uint8_t {
    kLive,
    kPadding,  // outputs are 0
    kInvalid,  // an index is out of range: outputs are NaN
  };
  Kind kind = kPadding;
  int index = 0;
  int row = 0, begin = 0, end = 0;  // tokens [begin, end) of this batch row
  int read_slot = -1;               // negative: zeros come before the first token
  int write_slot = -1;              // negative: the state is not stored
  int next_column = 0;              // of the slot read: the column after the newest input

  CC_INLINE int length() const { return end - begin; }
};

CC_INLINE bool has_slot_indices(const States& states) {
  return states.read_slots || states.write_slots || states.has_initial || states.rollback ||
         states.ring_counts;
}

CC_INLINE Sequence sequence_at(const DepthwiseParams& p, int index) {
  Sequence s;
  s.index = index;
  if (p.cu_seqlens) {
    s.begin = static_cast<int>(clamp<int64_t>(p.cu_seqlens.integer(index), 0, p.seqlen));
    s.end = static_cast<int>(clamp<int64_t>(p.cu_seqlens.integer(index + 1), s.begin, p.seqlen));
  } else {
    s.row = index;
    s.end = p.seqlen;
  }

  const States& states = p.states;
  const int64_t read = states.read_slots ? states.read_slots.integer(index) : index;
  const int64_t write = states.write_slots ? states.write_slots.integer(index) : read;
  const int64_t dropped = states.rollback ? states.rollback.integer(index) : 0;
  const int64_t count = states.ring_counts ? states.ring_counts.integer(index) : 0;
  const bool fresh = states.has_initial && states.has_initial.integer(index) == 0;
  if (read < 0) return s;
  if (read >= states.slots || write >= states.slots || count < 0 || dropped < 0 ||
      dropped > greater(states.initial_len - p.history(), 0)) {
    s.kind = Sequence::kInvalid;
    return s;
  }
  s.kind = Sequence::kLive;
  if (states.initial && !fresh) s.read_slot = static_cast<int>(read);
  if (states.final && write >= 0) s.write_slot = static_cast<int>(write);
  s.next_column = static_cast<int>(states.ring_counts ? count % greater(states.initial_len, 1)
                                                      : states.initial_len - dropped);
  return s;
}

// The sequence that owns token `t` of `row`; an empty padding one where none does.
CC_INLINE Sequence sequence_of(const DepthwiseParams& p, int row, int t) {
  if (!p.cu_seqlens) return sequence_at(p, row);
  int low = 0, high = p.sequences;  // finds the first sequence that ends after t
  while (low < high) {
    const int middle = low + (high - low) / 2;
    if (p.cu_seqlens.integer(middle + 1) <= t) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  if (low == p.sequences) return {};
  const Sequence s = sequence_at(p, low);
  return s.begin <= t && t < s.end ? s : Sequence{};
}

// What token `t` of its sequence is: live, padding or invalid.
CC_INLINE Sequence::Kind token_kind(const DepthwiseParams& p, const Sequence& s, int64_t t) {
  return p.seq_idx && p.seq_idx.integer(s.row, t) < 0 ? Sequence::kPadding : s.kind;
}

// Whether `seq_idx` lets token `t` see the input at `source`. States carry the first token's id.
CC_INLINE bool same_document(const DepthwiseParams& p, const Sequence& s, int64_t source,
                             int64_t t) {
  if (!p.seq_idx) return true;
  const int64_t id = p.seq_idx.integer(s.row, t);
  return id >= 0 && id == p.seq_idx.integer(s.row, greater<int64_t>(source, 0));
}

// The column that holds the input `age` tokens before the first (1 is the newest), or -1 for zero.
CC_INLINE int past_column(const States& states, const Sequence& s, int64_t age) {
  if (s.read_slot < 0 || age > states.initial_len) return -1;
  const int column = s.next_column - static_cast<int>(age);
  if (column >= 0) return column;
  return states.ring_counts ? column + states.initial_len : -1;
}

// Once the sequence's tokens are appended: the column of the input `age` before the next token.
CC_INLINE int final_column(const States& states, const Sequence& s, int age) {
  if (!states.ring_counts) return states.final_len - age;
  const uint32_t turned = static_cast<uint32_t>(s.next_column) + s.length();
  const int column = static_cast<int>(turned % states.final_len) - age;
  return column < 0 ? column + states.final_len : column;
}

// Whether the input at `t` is carried into the final state.
CC_INLINE bool survives(const DepthwiseParams& p, const Sequence& s, int64_t t) {
  return s.length() == 0 || same_document(p, s, t, s.end - 1);
}

// How many of the newest inputs go into the final state. A ring keeps its older ones where they
// are.
CC_INLINE int columns_to_store(const States& states, const Sequence& s) {
  if (s.write_slot < 0) return 0;
  const bool ring_in_place = states.ring_counts && s.read_slot == s.write_slot;
  return ring_in_place ? lesser(s.length(), states.final_len) : states.final_len;
}

// Columns move to the right when more are rolled back than appended: a copy in place must then
// start at the newest.
CC_INLINE bool columns_move_right(const States& states, const Sequence& s) {
  return s.length() < states.initial_len - s.next_column;
}

// With one token a sequence, `y` may be `x`. One kernel must then store the state, and `y` after
// it.
CC_INLINE bool is_single_step(const DepthwiseParams& p) {
  return p.states.final && p.seqlen == 1 && !p.cu_seqlens;
}

// The length of a sequence's *prefix*: its first tokens, which read the initial state. The short
// family's kernels for long rows leave these to the kernels that know about states.
CC_INLINE int prefix_length(const DepthwiseParams& p) {
  return p.states.initial ? lesser(p.history(), p.seqlen) : 0;
}

}  // namespace causal_conv
