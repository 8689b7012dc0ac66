// Fetches a kernel's next tile into the cache while it computes this one. Loads and arithmetic are
// separate loops here, so otherwise they would take turns; and the rows of a channel-last tile lie
// too far apart for the processor to foresee.
#pragma once

#include "cpu/simd/group.h"
#include "cpu/simd/strip.h"

namespace causal_conv::cpu::CC_ISA {

class Lookahead {
 public:
  // For those of `views` that exist, and whose lanes are adjacent in memory.
  template <class... Views>
  explicit Lookahead(const Plan& plan, const Views&... views)
      : piece_(plan.along_time ? kPieceElements : 1) {
    const auto add = [&](const View& view) {
      if (view && (plan.along_time ? view.time_stride : view.channel_stride) == 1) {
        streams_[count_++].view = &view;
      }
    };
    static_assert(sizeof...(views) <= kMaxStreams);
    (add(views), ...);
  }

  // Turns to the tile after this one: the next of tokens [begin, end), or of the next channels.
  void aim_after(const Strip& strip, int row, int64_t t, int tokens, int begin, int end) {
    const bool is_last = t + tokens == end;
    const int64_t channel = strip.channel + (is_last ? strip.channels : 0);
    const int64_t first = is_last ? begin : t + tokens;
    pieces_ = tokens < 4 ? 0 : ceil_div(tokens, piece_);
    for (int i = 0; i < count_ && pieces_ > 0; ++i) {
      Stream& stream = streams_[i];
      const View& view = *stream.view;
      const int size = size_of(view.dtype);
      const int64_t offset =
          row * view.batch_stride + channel * view.channel_stride + first * view.time_stride;
      stream.address = reinterpret_cast<uintptr_t>(view.data) + offset * size;
      stream.step = piece_ * view.time_stride * size;
      stream.bytes = piece_ * strip.channels * size;
    }
  }

  // Calls `body(Tag<Group<n>>{}, line, i)` for the n vectors from element `i` on, until they cover
  // every line, and spreads the fetches through the calls. The last of a line may overlap the one
  // before.
  template <class F>
  CC_INLINE void sweep(int lines, int length, F body) {
    for (int line = 0; line < lines; ++line) {
      int i = 0;
      for (; i + kGroup * kLanes <= length; i += kGroup * kLanes) {
        if (i % kPieceElements == 0 && pieces_ > 0) fetch_piece();
        body(Tag<Group<kGroup>>{}, line, i);
      }
      for (; i < length; i += kLanes) body(Tag<Group<1>>{}, line, lesser(i, length - kLanes));
    }
  }

  // For a tile with too little arithmetic to hide them behind.
  void fetch_all() {
    while (pieces_ > 0) fetch_piece();
  }

 private:
  static constexpr int kMaxStreams = 7, kGroup = 4, kPieceElements = 128, kCacheLine = 64;

  // An address may lie beyond its tensor: a prefetch never faults.
  CC_INLINE void fetch_piece() {
    --pieces_;
    for (int i = 0; i < count_; ++i) {
      Stream& stream = streams_[i];
      for (int byte = 0; byte < stream.bytes; byte += kCacheLine) {
        __builtin_prefetch(reinterpret_cast<const void*>(stream.address + byte), 0, 2);
      }
      stream.address += stream.step;
    }
  }

  struct Stream {
    const View* view;
    uintptr_t address;
    int64_t step;
    int bytes;
  };
  Stream streams_[kMaxStreams];
  int count_ = 0;
  const int piece_;  // tokens that are fetched at once
  int pieces_ = 0;   // left to fetch
};

}  // namespace causal_conv::cpu::CC_ISA
