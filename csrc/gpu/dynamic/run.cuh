// A *run* is the tokens of a block that lie in one sequence. This file alone knows what they may
// see: it stages their inputs, states and ids, and gathers their taps.
#pragma once

#include "gpu/dynamic/tile.cuh"

namespace causal_conv::gpu::dynamic {

inline constexpr int kWarpTokens = 16, kTokens = kWarpTokens * kThreads / kWarp, kTaps = 32;
inline constexpr int kSteps = (kWarpTokens + kTaps) / 8;  // of 8 columns of a warp's band
// Packs of tokens may start up to 7 rows early.
inline constexpr int kWindowRows = kTokens + kTaps + 8;

struct Plan {
  Divisor heads, tiles;
  Band band;
  Access in, out, x, states;
};

template <class T>
struct Shared {
  Tile<T, kWindowRows> window;
  Tile<T, kTokens> own;
  int64_t window_ids[kTokens + kTaps], own_ids[kTokens];
  float bias[kChannels];
};

// A thread's place in its block. Each stage asks anew, or else the compiler would compute the
// addresses of all stages ahead of the loops, and spill them.
struct Thread {
  unsigned index = fresh_thread_index();

  CC_DEVICE unsigned lane() const { return index % kWarp; }
  CC_DEVICE unsigned warp_row() const { return index / kWarp * kWarpTokens; }

  // A lane has one row in each half of its warp's band. That row meets 5 steps of 8 columns, and
  // the lane's *entries* are two adjacent columns of each.
  static constexpr int kEntries = 2 * (kSteps - 1);
  static CC_INLINE constexpr int beyond_first(int entry) { return entry / 2 * 8 + entry % 2; }
  CC_DEVICE int band_row(int half) const { return warp_row() + 8 * half + lane() / 4; }
  CC_DEVICE int pair() const { return index % 4 * 2; }
  CC_DEVICE int tap(int entry) const { return pair() - lane() / 4 + beyond_first(entry); }
};

template <class T>
struct Run {
  const DynamicParams& p;
  const Plan& plan;
  Shared<T>& shared;
  bool transposed;  // as in `plan.band`, but known to the compiler
  Sequence s;
  int head, origin;  // Row `r` of the block is token `origin + r`.
  Range tokens;

  CC_DEVICE bool holds(int r) const { return tokens.holds(origin + r); }
  CC_DEVICE bool has_warp() const {
    const int first = origin + Thread{}.warp_row();
    return tokens.begin < first + kWarpTokens && first < tokens.end;
  }
  CC_DEVICE bool is_live(int r) const {
    return s.kind == Sequence::kLive && (!p.seq_idx || shared.own_ids[r] >= 0);
  }
  // Whether `seq_idx`, which must be given, hides from row `r` what lies under its tap `j`.
  CC_DEVICE bool hides(int r, int j) const { return shared.own_ids[r] != shared.window_ids[r + j]; }

  // A hidden input counts as zero, so a tap that is not finite still spoils its own output. The
  // input's gradient gets nothing from that output.
  CC_DEVICE float masked(float tap, int r, int j) const {
    return !hides(r, j) ? tap : transposed ? 0 : tap * 0;
  }

  CC_DEVICE int channel(int c) const { return head * p.channels_per_head + c; }
  CC_DEVICE int channels_from(int c) const { return lesser(p.channels_per_head - c, kChannels); }
  CC_DEVICE int taps_from(int tap) const { return lesser(p.width - tap, kTaps); }
  CC_DEVICE Region<T> own_part(const View& view, int c) const {
    return Region<T>(view, s.row, channel(c), channels_from(c), origin, tokens);
  }

  // The window's row that holds the token `back` before the block's first.
  CC_DEVICE int shift(Access access, int back) const {
    return access == Access::kTokenPacks ? (origin - back) & 7 : 0;
  }

  // Stages what `taps` taps read of `view`, the oldest of them `back` tokens before its output. The
  // whole block calls it, and all that it has started to load is there afterwards.
  template <int kRows = kWindowRows>
  CC_DEVICE void stage(const View& view, Access access, bool has_past, int c, int back,
                       int taps) const {
    const int first = origin - back - shift(access, back);
    const int slack = access == Access::kTokenPacks ? 7 : 0;
    const int low = (tokens.begin - back) & ~slack;
    const int high = (tokens.end - back + taps - 1 + slack) & ~slack;
    const Range inside{greater(low, s.begin), lesser(high, s.end)};
    shared.window.template load<kRows>(
        Region<T>(view, s.row, channel(c), channels_from(c), first, inside), access);
    // These wait for their loads, so they come once the window is on its way.
    if (p.seq_idx) stage_ids(origin - back);
    if (!transposed && p.bias) stage_bias(c);
    await_tiles();
    if (!has_past || s.read_slot < 0 || low >= s.begin) return;

    const int column_0 = s.begin - s.next_column;  // as a token
    const Range columns = Range{greater(low, column_0), lesser(high, s.begin)} - column_0;
    shared.window.overlay(Region<T>(p.states.initial, s.read_slot, channel(c), channels_from(c),
                                    first - column_0, columns),
                          plan.states);
    await_tiles();
  }

  CC_DEVICE void stage_bias(int c) const {
    const int i = Thread{}.index;
    if (i < channels_from(c)) shared.bias[i] = load_any<Math, float>(p.bias, 0, channel(c + i), 0);
  }

  // A state carries the id of its sequence's first token.
  CC_DEVICE void stage_ids(int first) const {
    const int i = Thread{}.index, last = p.seqlen - 1;
    if (i < kTokens + kTaps)
      shared.window_ids[i] = p.seq_idx.integer(s.row, clamp(first + i, s.begin, last));
    if (i < kTokens) shared.own_ids[i] = p.seq_idx.integer(s.row, lesser(origin + i, last));
  }

  // Starts to load a lane's entries of the band's row `r`, the first of which is `j` taps after
  // `tap`. Those that do not exist are zeros.
  template <class W, int N>
  CC_DEVICE void gather(Pack<W, 1> (&entries)[N], int r, int tap, int j) const {
    const Band& band = plan.band;
    const View& filters = band.filters.first_tap;
    Range taps{0, holds(r) ? taps_from(tap) : 0};
    if (transposed) {
      const Range readers = Range{s.begin, s.end} - (origin + r - band.back + tap);
      taps = {greater(readers.begin, 0), lesser(readers.end, taps.end)};
    }
    const int step = bytes<W>(band.filters.tap_stride);
    const char* token =
        offset_by(element<W>(filters, s.row, head), origin + r, bytes<W>(filters.time_stride));
    const char* first = offset_by(token, tap + j, step);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int beyond = Thread::beyond_first(i);
      entries[i] = Pack<W, 1>::load_if(taps.holds(j + beyond), offset_by(first, beyond, step));
    }
  }
};

// Calls `body(run)` for the runs of this block.
template <class T, class F>
CC_DEVICE void for_each_run(const DynamicParams& p, const Plan& plan, bool transposed, F body) {
  const auto [rest, head] = plan.heads.divide(blockIdx.x);
  const auto [row, tile] = plan.tiles.divide(rest);
  const int origin = tile * kTokens, limit = lesser(origin + kTokens, p.seqlen);
  await_prior_kernels();
#pragma unroll 1
  for (int begin = origin, end; begin < limit; begin = end) {
    // A bare row is spared the rules of sequences, which would be a sixth of all instructions.
    const Sequence s = has_sequences(p) ? sequence_of(p, row, begin)
                                        : Sequence{Sequence::kLive, row, row, 0, p.seqlen};
    end = end_of_sequence(p, s, begin, limit);
    body(Run<T>{p, plan, *shared_memory<Shared<T>>(), transposed, s, head, origin, {begin, end}});
  }
}

}  // namespace causal_conv::gpu::dynamic
