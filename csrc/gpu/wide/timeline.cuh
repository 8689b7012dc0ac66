// The *timeline* lays a channel's sequences end to end, with a gap before each that holds zeros or
// its initial state. A dilated sequence is laid out once for each phase. Along the timeline's
// *positions* a filter is dense and meets no boundary, so tiles may cut it anywhere, and many short
// sequences fill one tile.
#pragma once

#include "core/depthwise_params.h"
#include "core/sequence.h"
#include "gpu/device/math.cuh"

namespace causal_conv::gpu::wide {

// An *octet* is eight positions from a multiple of 8 on. It never belongs to two sequences.
inline constexpr int kOctet = 8;

// Registers have room for the sums and fragments of one *section* of taps. A *long* filter has
// more, and adds up its gradient by half sections.
inline constexpr int kSection = 256, kHalfSection = kSection / 2;
// A window starts with an octet, which puts up to 7 zero taps before a filter.
inline constexpr int kMaxTaps = kSection + kOctet - 1, kMaxLongTaps = kMaxWidth + kOctet - 1;

inline bool is_long(const DepthwiseParams& p) { return p.width > kSection; }

// An entry of a table is aligned, so that it is one load.
struct alignas(16) Octet {
  static constexpr uint32_t kAll = 0xff;

  int row, token;  // of the first position; in a gap the token lies before its sequence
  // These have a bit for each position.
  uint8_t tokens;   // it is a token, and not in a gap
  uint8_t live;     // that token is not padding
  uint8_t masked;   // seq_idx hides a part of its window
  uint8_t invalid;  // an index of its sequence is out of range

  // The bits of those eight tokens from `token` on that a row of `length` has.
  static CC_DEVICE uint8_t in_row(int token, int length) {
    const auto below = [](int count) { return 1u << clamp(count, 0, kOctet); };
    return static_cast<uint8_t>(below(length - token) - below(-token));
  }
};

// Where an octet's positions lie in their sequence's states.
struct alignas(16) StateOctet {
  int slot;
  int column, final_column;  // of the first position, even if that lies outside the state
  // These have a bit for each position.
  uint8_t read;     // the filter reads it from the initial state
  uint8_t wrapped;  // its column is negative, and counts from the end of a ring
  uint8_t initial;  // backward, it has a column in the initial state's gradient
  uint8_t final;    // backward, it has one in the final state's
};

// What the documents of seq_idx came to, which the host cannot know.
struct Documents {
  int positions;
  int are_masked;  // they have no gaps between them, and `hidden_taps` keeps them apart
};

struct Timeline {
  Divisor period;  // positions from one row, or one phase of it, to the next
  int phases = 1, gap = 0, positions = 0;
  // Channel-first rows of any length are shifted to where their octets are aligned packs. The first
  // channel is shifted by `skew`, and each further one by `channel_skew` more.
  uint32_t skew = 0, channel_skew = 0;
  // A table, only with packing, states or dilation. Otherwise octets are found by arithmetic.
  const Octet* octets = nullptr;
  const StateOctet* states = nullptr;
  // Only with seq_idx. The tables then have `spare` positions for the gaps between documents.
  const Documents* documents = nullptr;
  int spare = 0;
  // For each position of masked documents, a bit for each tap that must not count.
  const uint32_t* hidden_taps = nullptr;
  int hidden_words = 0;

  CC_DEVICE bool holds(int position) const {
    return static_cast<unsigned>(position) < static_cast<unsigned>(positions);
  }

  CC_DEVICE int shift(int channel) const { return (skew + channel * channel_skew) % kOctet; }

  // The row and the token at `position`, less its channel's shift, where there is no table.
  CC_DEVICE Divisor::Result row_and_token(int position) const {
    const auto [row, offset] = period.divide(position);
    return {row, offset - gap};
  }

  // The octet around `position`, where there is a table.
  CC_DEVICE Octet look_up(int position) const {
    if (!holds(position)) return {};
    return bit_cast<Octet>(load_vector<uint4>(octets + static_cast<unsigned>(position) / kOctet));
  }

  CC_DEVICE StateOctet look_up_state(int position) const {
    if (!holds(position)) return {};
    return bit_cast<StateOctet>(
        load_vector<uint4>(states + static_cast<unsigned>(position) / kOctet));
  }

  // The octet around `position`, in a tensor whose rows have `length` tokens.
  CC_DEVICE Octet octet(int position, int channel, int length) const {
    if (octets) return look_up(position);
    position = (position & -kOctet) - shift(channel);
    if (!holds(position)) return {};
    const auto [row, token] = row_and_token(position);
    const uint8_t tokens = Octet::in_row(token, length);
    return {row, token, tokens, tokens, 0, 0};
  }

  // Whether that octet has only zeros, whose results nothing stores.
  CC_DEVICE bool is_vacant(int position, int channel, int length) const {
    const StateOctet state = states ? look_up_state(position) : StateOctet{};
    return !(octet(position, channel, length).tokens | state.read | state.initial);
  }

  CC_DEVICE bool has_masks() const { return documents && documents->are_masked; }

  CC_DEVICE bool is_masked(int position) const {
    return documents && look_up(position).masked >> position % kOctet & 1;
  }

  // Which of the 32 taps from `32 * word` on are hidden from a masked position.
  CC_DEVICE uint32_t hidden(int position, int word) const {
    return hidden_taps[int64_t{position} * hidden_words + word];
  }
};

// Forward a position looks back at inputs; backward it looks ahead at their outputs' gradients.
enum class Direction { kForward, kBackward };

// Whether time is the inner of x's two axes. A slice of a batch and its clone agree on this.
inline bool is_channel_first(const DepthwiseParams& p) {
  const int64_t time = p.x.time_stride, channel = p.x.channel_stride;
  return channel != 1 && (time == 1 || (time > 0 && time < channel));
}

// How many rows of the batch one timeline can hold in either direction, since positions are ints.
int max_rows(const DepthwiseParams& p);

// Launches nothing where arithmetic will do.
Timeline build_timeline(const DepthwiseParams& p, Direction direction, bool tensor_cores,
                        Context& context);

}  // namespace causal_conv::gpu::wide
