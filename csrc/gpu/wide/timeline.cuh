// The wide kernels see each channel as one long line of *positions*: the batch's sequences end to
// end, with a gap before each that holds zeros or its initial state. A dilated sequence is laid out
// once for each phase. Along that line a filter is dense and knows no boundaries, so tiles may cut
// it anywhere, and many short sequences fill one tile.
#pragma once

#include "core/sequence.h"
#include "gpu/device/math.cuh"

namespace causal_conv::gpu::wide {

inline constexpr int kMaxWideWidth = 256;
// Windows start at a multiple of 8, which puts up to 7 zero taps before a filter.
inline constexpr int kMaxWideTaps = kMaxWideWidth + 7;

// Eight positions from a multiple of 8 on, which never belong to two sequences.
struct Span {
  static constexpr int kLength = 8;
  static constexpr uint32_t kAll = 0xff;
  enum Flag : uint8_t { kInvalid = 1, kTouchesState = 2 };

  int row, token;  // of the first position; in a gap the token lies before its sequence
  int sequence;
  // A bit a position: it is a token; that token is no padding; seq_idx hides a part of its window.
  uint8_t tokens, live, masked;
  uint8_t flags;
};

struct Timeline {
  Divisor period;  // positions from one row, or one phase of it, to the next
  int gap = 0, positions = 0;
  // Channel-first rows of any length are shifted to where their spans are aligned packs. The first
  // channel is shifted by `skew`, and each further one by `channel_skew` more.
  uint32_t skew = 0, channel_skew = 0;
  // Only with packing, states or dilation. Otherwise a span is a matter of arithmetic.
  const Span* spans = nullptr;
  // Only where spans touch states.
  const Sequence* sequences = nullptr;
  // Only with seq_idx: for each position, a bit for each tap that must not count.
  const uint32_t* hidden_taps = nullptr;
  int hidden_words = 0;

  CC_DEVICE bool holds(int position) const {
    return static_cast<unsigned>(position) < static_cast<unsigned>(positions);
  }

  CC_DEVICE int shift(int channel) const { return (skew + channel * channel_skew) % Span::kLength; }

  // The row and the token at `position`, less its channel's shift, where there is no table.
  CC_DEVICE Divisor::Result place(int position) const {
    const auto [row, offset] = period.divide(position);
    return {row, offset - gap};
  }

  // The span around `position`, where there is a table.
  CC_DEVICE Span look_up(int position) const {
    if (!holds(position)) return {};
    return bit_cast<Span>(load_vector<uint4>(spans + static_cast<unsigned>(position) / 8));
  }

  // The span around `position`, in a tensor whose rows have `length` tokens.
  CC_DEVICE Span span(int position, int channel, int length) const {
    if (spans) return look_up(position);
    position = (position & -Span::kLength) - shift(channel);
    if (!holds(position)) return {};
    const auto [row, token] = place(position);
    const auto below = [](int count) { return 1u << clamp(count, 0, Span::kLength); };
    const auto tokens = static_cast<uint8_t>(below(length - token) - below(-token));
    return {row, token, row, tokens, tokens, 0, 0};
  }

  CC_DEVICE bool is_masked(int position) const {
    return hidden_taps && look_up(position).masked >> position % Span::kLength & 1;
  }

  // The bits of taps `32 * word` on, for a masked position.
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

// The timeline of the first `rows` of the batch. It launches nothing where arithmetic will do.
Timeline build_timeline(const DepthwiseParams& p, int rows, Direction direction, bool tensor_cores,
                        Context& context);

}  // namespace causal_conv::gpu::wide
