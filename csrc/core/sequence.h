// Which tokens make a sequence, and which state it owns. Whatever the index tensors hold, the
// results stay in bounds.
#pragma once

#include "core/sequence_params.h"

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
  // The column after the newest input: in the slot that is read, and in the one that is written.
  int next_column = 0, final_next_column = 0;

  CC_INLINE int length() const { return end - begin; }
};

// The output of a token that is not live.
CC_INLINE float filler(Sequence::Kind kind) {
  return kind == Sequence::kPadding ? 0 : __builtin_nanf("");
}

CC_INLINE bool has_slot_indices(const States& states) {
  return states.read_slots || states.write_slots || states.has_initial || states.rollback ||
         states.ring_counts || states.accepted || states.null_slot >= 0;
}

// What the index tensors hold for one sequence. An absent tensor gives 0.
struct SequenceIndices {
  int begin, end, read_slot, write_slot, has_initial;
  int offset;  // from `offsets_of`
};

CC_INLINE int ring_length(const States& states) {
  return states.ring_counts ? greater(states.initial_len, 1) : 0;
}

// An index that no int holds is out of every range, unless it counts the tokens of a ring.
CC_INLINE int narrow_index(int64_t value, int ring_length = 0) {
  if (value == static_cast<int>(value)) return static_cast<int>(value);
  return value < 0 ? -1 : ring_length ? static_cast<int>(value % ring_length) : INT32_MAX;
}

// The tensor, if any, that says where in its slot a sequence's history lies.
CC_INLINE const View& offsets_of(const States& states) {
  return states.ring_counts ? states.ring_counts
         : states.accepted  ? states.accepted
                            : states.rollback;
}

CC_INLINE Sequence sequence_from(const Sequences& p, int index, const SequenceIndices& given) {
  Sequence s;
  s.index = index;
  if (p.cu_seqlens) {
    s.begin = clamp(given.begin, 0, p.seqlen);
    s.end = clamp(given.end, s.begin, p.seqlen);
  } else {
    s.row = index;
    s.end = p.seqlen;
  }

  const States& states = p.states;
  const int read = states.read_slots ? given.read_slot : index;
  const int write = states.write_slots ? given.write_slot : read;
  // `&` and `|` keep a GPU from branching on each test.
  const bool padding =
      (read < 0) | (read == states.null_slot) | (states.aligned_left & (s.length() == 0));
  bool valid = (read < states.slots) & (write < states.slots) & (given.offset >= 0);
  if (const uint32_t columns = ring_length(states)) {
    s.next_column = given.offset % columns;
    s.final_next_column = (static_cast<uint32_t>(s.next_column) + s.length()) % columns;
  } else {
    // The history lies this many columns from its own end of the slot: the left, or the right.
    const uint32_t distance = states.accepted ? greater(given.offset, 1) - 1 : given.offset;
    const uint32_t kept =
        static_cast<uint32_t>(p.history()) + (states.accepted ? s.length() - 1 : 0);
    s.next_column = states.aligned_left ? p.history() + distance : states.initial_len - distance;
    s.final_next_column = states.aligned_left && states.final ? kept : states.final_len;
    valid &=
        (distance <= static_cast<uint32_t>(greater(states.initial_len - p.history(), 0))) &
        (static_cast<uint32_t>(s.final_next_column) <= static_cast<uint32_t>(states.final_len));
  }
  s.kind = padding ? Sequence::kPadding : valid ? Sequence::kLive : Sequence::kInvalid;
  const bool live = valid & !padding, fresh = states.has_initial && given.has_initial == 0;
  if (live & !fresh & static_cast<bool>(states.initial)) s.read_slot = read;
  if (live & static_cast<bool>(states.final)) s.write_slot = write;
  return s;
}

// A row's sequence, less the padding at either end that its states skip.
CC_INLINE Sequence without_padding(const Sequences& p, Sequence s) {
  if (!p.states.padding) return s;
  const int* counts = p.states.padding + int64_t{2} * s.row;
  s.end = p.seqlen - counts[1];
  s.begin = lesser(counts[0], s.end);  // A row of padding alone is empty, at token 0.
  return s;
}

CC_INLINE Sequence sequence_at(const Sequences& p, int index) {
  const States& states = p.states;
  const auto read = [](const View& view, int i, int ring_length = 0) {
    return view ? narrow_index(view.integer(i), ring_length) : 0;
  };
  const Sequence s = sequence_from(
      p, index,
      {read(p.cu_seqlens, index), read(p.cu_seqlens, index + 1), read(states.read_slots, index),
       read(states.write_slots, index), read(states.has_initial, index),
       read(offsets_of(states), index, ring_length(states))});
  return without_padding(p, s);
}

// The sequence of token `t` of `row`: the row's own, or with `cu_seqlens` the one that holds the
// token, or else an empty padding one.
CC_INLINE Sequence sequence_of(const Sequences& p, int row, int t) {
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

// The end of the tokens from `t` on that share its sequence `s`, or `limit` if that comes first.
CC_INLINE int end_of_sequence(const Sequences& p, const Sequence& s, int t, int limit) {
  if (!p.cu_seqlens) return limit;
  const int64_t boundary = s.length() > 0 ? s.end : p.cu_seqlens.integer(0);
  return t < boundary && boundary < limit ? static_cast<int>(boundary) : limit;
}

// What token `t` of its sequence is: live, padding or invalid.
CC_INLINE Sequence::Kind token_kind(const Sequences& p, const Sequence& s, int64_t t) {
  return p.seq_idx && p.seq_idx.integer(s.row, t) < 0 ? Sequence::kPadding : s.kind;
}

// For calls whose states have no indices, this needs no search for the token's sequence.
CC_INLINE bool is_padding(const Sequences& p, int row, int64_t t) {
  if (p.seq_idx) return p.seq_idx.integer(row, t) < 0;
  return p.cu_seqlens && (t < p.cu_seqlens.integer(0) || t >= p.cu_seqlens.integer(p.sequences));
}

// Whether `seq_idx` lets token `t` see the input at `source`. States carry the first token's id.
CC_INLINE bool same_document(const Sequences& p, const Sequence& s, int64_t source, int64_t t) {
  if (!p.seq_idx) return true;
  const auto id = [&](int64_t at) {
    return p.seq_idx.integer(s.row, greater<int64_t>(at, s.begin));
  };
  return id(t) >= 0 && id(t) == id(source);
}

// Bit `i` says whether there is an input at `first + i * step`, in the same document as that at
// `t`.
CC_INLINE uint32_t document_mask(const Sequences& p, const Sequence& s, int t, int first, int step,
                                 int count) {
  uint32_t mask = 0;
  for (int i = 0; i < count; ++i) {
    const int source = first + i * step;
    const bool exists = source < s.end && (source >= s.begin || p.states.initial);
    mask |= uint32_t{exists && same_document(p, s, source, t)} << i;
  }
  return mask;
}

// Which taps of a short filter count for token `t`: bit `lag` stands for the input that many taps
// back. None counts for padding.
CC_INLINE uint32_t tap_mask(const Sequences& p, const Sequence& s, int t) {
  return t < s.begin || t >= s.end ? 0 : document_mask(p, s, t, t, -p.dilation, p.width);
}

// How many inputs before the first token the sequence's slot holds.
CC_INLINE int past_columns(const States& states, const Sequence& s) {
  return s.read_slot < 0 ? 0 : states.ring_counts ? states.initial_len : s.next_column;
}

// The column that holds the input `age` tokens before the first (1 is the newest), or -1 for zero.
template <class Age>
CC_INLINE int past_column(const States& states, const Sequence& s, Age age) {
  const int held = past_columns(states, s);
  const int column = static_cast<int>(int64_t{s.next_column} - age);
  return age > held ? -1 : column < 0 ? column + states.initial_len : column;
}

// Once the sequence's tokens are appended: the column of the input `age` before the next token.
CC_INLINE int final_column(const States& states, const Sequence& s, int age) {
  const int column = s.final_next_column - age;
  return column < 0 ? column + states.final_len : column;
}

// Whether the input at `t` is carried into the final state.
CC_INLINE bool survives(const Sequences& p, const Sequence& s, int64_t t) {
  return s.length() == 0 || same_document(p, s, t, s.end - 1);
}

// The column of the final state that keeps the input at `t`, or -1. For gradients, which know no
// rings.
template <class Token>
CC_INLINE int kept_column(const Sequences& p, const Sequence& s, Token t) {
  const Token column = t - s.end + p.states.final_len;
  return t < s.end && column >= 0 && survives(p, s, t) ? static_cast<int>(column) : -1;
}

// How many of the newest inputs go into the final state. A ring keeps its older ones where they
// are.
CC_INLINE int columns_to_store(const States& states, const Sequence& s) {
  if (s.write_slot < 0) return 0;
  if (!states.ring_counts) return s.final_next_column;
  return s.read_slot == s.write_slot ? lesser(s.length(), states.final_len) : states.final_len;
}

// Columns move to the right when more are rolled back than appended: a copy in place must then
// start at the newest.
CC_INLINE bool columns_move_right(const Sequence& s) {
  return s.length() < s.final_next_column - s.next_column;
}

// With one token a sequence, `y` may be `x`. One kernel must then store the state, and `y` after
// it.
CC_INLINE bool is_single_step(const Sequences& p) {
  return p.states.final && p.seqlen == 1 && !p.cu_seqlens;
}

// The length of a sequence's *prefix*: its first tokens, which read the initial state. The short
// family's kernels for long rows leave these to the kernels that know about states.
CC_INLINE int prefix_length(const Sequences& p) {
  return p.states.initial ? lesser(p.history(), p.seqlen) : 0;
}

}  // namespace causal_conv
