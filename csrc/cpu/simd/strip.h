// Tiles: a few channels over a few tokens, as an array of Real in the workspace.
//
// Token `i` of a tile starts at element `i * pitch`. Along time a tile has one channel and a pitch
// of 1; along channels the pitch is a whole number of vectors. Either way an element-wise step is
// a flat loop, and a tap is an offset. So all but the innermost sums is written once for both.
#pragma once

#include "cpu/plan.h"
#include "cpu/simd/lines.h"

namespace causal_conv::cpu::CC_ISA {

// The channels that a tile holds. Whatever fills a tile may spoil up to two vectors beyond the
// tokens that it was asked for, so a tile is filled from left to right.
struct Strip {
  int channel, channels;
  int pitch;

  static Strip of_one(int channel) { return {channel, 1, 1}; }
  static Strip of_many(int channel, int channels) {
    return {channel, channels, round_up(channels, 2 * kLanes)};
  }

  bool along_time() const { return pitch == 1; }
  int64_t size(int64_t tokens) const { return tokens * pitch; }

  Lines lines(const View& view, int tokens) const {
    if (along_time()) return {tokens, view.time_stride};
    return {channels, view.channel_stride, tokens, view.time_stride, pitch};
  }

  // Those of a tile itself, spare lanes included.
  Lines flat(int tokens) const {
    if (along_time()) return {round_up(tokens, kLanes), 1};
    return {pitch, 1, tokens, pitch, pitch};
  }

  void load(Real* tile, const View& view, int64_t row, int64_t t, int tokens) const {
    read(tile, view, row, channel, t, lines(view, tokens));
  }

  void store(const View& view, int64_t row, int64_t t, int tokens, const Real* tile) const {
    write(view, row, channel, t, tile, lines(view, tokens));
  }

  void clear(Real* tile, int64_t tokens) const {
    if (tokens > 0) __builtin_memset(tile, 0, size(tokens) * sizeof(Real));
  }

  // to = f(from...), for each vector of the tiles.
  template <class F, class... Tiles>
  CC_INLINE void map(Real* to, int tokens, F f, const Tiles*... from) const {
    const int64_t elements = size(tokens);
    _Pragma("GCC unroll 4") for (int64_t i = 0; i < elements; i += kLanes) {
      CC_ISA::store(to + i, f(CC_ISA::load(from + i)...));
    }
  }

  void add(Real* tile, const Real* other, int tokens) const {
    map(tile, tokens, [](Vector a, Vector b) { return a + b; }, tile, other);
  }
};

// Tap `k` of a tile's token `i` is token `i + k * step` of `tile`.
struct Window {
  const Real* tile;
  int step;
};

// Stages, by `fill(tile, t, tokens)`, what `width` taps read for `tokens` outputs, where the first
// tap of the first output reads `t`. The gaps that a great dilation leaves are skipped.
template <class F>
CC_INLINE Window stage_window(const Strip& strip, Real* tile, int64_t t, int tokens, int width,
                              int dilation, F fill) {
  const int step = lesser(dilation, tokens);
  const int pieces = step == dilation ? 1 : width;
  const int length = step == dilation ? tokens + (width - 1) * step : tokens;
  for (int64_t piece = 0; piece < pieces; ++piece) {
    fill(tile + strip.size(piece * step), t + piece * dilation, length);
  }
  return {tile, step};
}

// Fills a tile from `t` on: by `fill(tile, t, tokens)` within [begin, end), and with zeros outside.
template <class F>
CC_INLINE void fill_within(const Strip& strip, Real* tile, int64_t t, int tokens, int64_t begin,
                           int64_t end, F fill) {
  const int first = clamp<int64_t>(begin - t, 0, tokens);
  const int last = clamp<int64_t>(end - t, first, tokens);
  strip.clear(tile, first);
  if (first < last) fill(tile + strip.size(first), t + first, last - first);
  strip.clear(tile + strip.size(last), tokens - last);
}

// A thread's workspace, cut up as its plan says.
struct Workspace {
  const Share& share;

  Real* tile(int index) const {
    return static_cast<Real*>(share.workspace) + index * share.plan.tile_size;
  }
  Real* filter(int index) const { return tile(Plan::kTiles) + index * share.plan.filter_size; }
};

}  // namespace causal_conv::cpu::CC_ISA
