// The entries of the timeline's tables, for the kernels that fill them.
#pragma once

#include "gpu/wide/timeline.cuh"

namespace causal_conv::gpu::wide {

struct SequenceToken {
  Sequence sequence;
  int token;  // in a gap, it lies before the sequence
};

// What lies at `position`, before any gaps are put between the documents of seq_idx.
CC_DEVICE SequenceToken locate(const DepthwiseParams& p, const Timeline& timeline, int position) {
  const auto [row_phase, offset] = timeline.period.divide(position);
  const int phase = row_phase % timeline.phases;
  // Only unsorted boundaries lead this far from a row. The clamp keeps later sums in an int.
  const auto token = [&](int64_t step) {
    return static_cast<int>(clamp<int64_t>(phase + step * p.dilation, -(3 << 29), 3 << 29));
  };
  if (!p.cu_seqlens)
    return {sequence_at(p, row_phase / timeline.phases), token(offset - timeline.gap)};

  // The boundaries cut the row into intervals: padding, each sequence, and padding again. Every
  // interval is moved along the timeline by one gap more than the one before it.
  const auto boundary = [&](int interval) {
    if (interval == 0 || interval > p.sequences + 1) return interval == 0 ? 0 : p.seqlen;
    return static_cast<int>(clamp<int64_t>(p.cu_seqlens.integer(interval - 1), 0, p.seqlen));
  };
  int low = 0, high = p.sequences + 1;  // finds the last interval to start by `offset`
  while (low < high) {
    const int middle = high - (high - low) / 2;
    const int first_step = ceil_div(boundary(middle) - phase, p.dilation);
    if (first_step / kOctet * kOctet + middle * timeline.gap <= offset) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  Sequence s;
  s.begin = boundary(low), s.end = boundary(low + 1), s.index = -1;
  if (low > 0 && low <= p.sequences) s = sequence_at(p, low - 1);
  return {s, token(offset - (low + 1) * timeline.gap + kOctet)};
}

struct Tables {
  Octet* octets;
  StateOctet* states;  // may be absent
  bool backward;

  struct Entry {
    Octet octet;
    StateOctet state;
  };

  // The octet that starts at `first`.
  CC_DEVICE Entry describe(const DepthwiseParams& p, const SequenceToken& first) const {
    const Sequence& s = first.sequence;
    Octet octet{s.row, first.token, 0, 0, 0, s.kind == Sequence::kInvalid};
    // The padding that a row's states skip lies outside its sequence, but has outputs too.
    const int begin = p.cu_seqlens ? s.begin : 0, end = p.cu_seqlens ? s.end : p.seqlen;
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      const int t = first.token + i * p.dilation;
      if (t < begin || t >= end) continue;
      octet.tokens |= 1 << i;
      if (token_kind(p, s, t) == Sequence::kLive) octet.live |= 1 << i;
    }
    return {octet, states && s.index >= 0 ? describe_state(p, s, first.token) : StateOctet{}};
  }

  // Stores the `positions` of `entry`, which have a bit each. The others become gap.
  CC_DEVICE void enter(int index, Entry entry, uint32_t positions) const {
    Octet& octet = entry.octet;
    octet.tokens &= positions, octet.live &= positions;
    store_vector(octets + index, bit_cast<uint4>(octet));
    if (!states) return;
    StateOctet& state = entry.state;
    state.read &= positions, state.initial &= positions, state.final &= positions;
    store_vector(states + index, bit_cast<uint4>(state));
  }

 private:
  // Backward has no slots: a sequence's states and their gradients are at its own index.
  CC_DEVICE StateOctet describe_state(const DepthwiseParams& p, const Sequence& s,
                                      int token) const {
    const int64_t column = int64_t{token} - s.begin + s.next_column;
    const int64_t final_column = int64_t{token} - s.end + p.states.final_len;
    StateOctet state{};
    state.slot = backward ? s.index : s.read_slot;
    state.column = static_cast<int>(column), state.final_column = static_cast<int>(final_column);
    const int held = lesser(past_columns(p.states, s), p.history());
#pragma unroll 1
    for (int i = 0; i < kOctet; ++i) {
      const int step = i * p.dilation, t = token + step;
      if (t < s.begin && t >= s.begin - held) state.read |= 1 << i;
      if (column + step < 0) state.wrapped |= 1 << i;
      if (!backward) continue;
      const bool is_initial = p.states.initial && t < s.begin && column + step >= 0;
      const bool exists = is_initial || (t >= s.begin && t < s.end);
      if (is_initial) state.initial |= 1 << i;
      if (exists && kept_column<int64_t>(p, s, t) >= 0) state.final |= 1 << i;
    }
    return state;
  }
};

// How many positions to set aside for the gaps between the documents of seq_idx.
int spare_positions(const DepthwiseParams& p, const Timeline& timeline);

// Fills the tables of a call with seq_idx, and returns the timeline that reads them.
Timeline separate_documents(const DepthwiseParams& p, Timeline timeline, int spare,
                            const Tables& tables, Context& context);

}  // namespace causal_conv::gpu::wide
