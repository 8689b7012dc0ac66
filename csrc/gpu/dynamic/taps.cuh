// How a warp's 16 x 48 part of the band gets from the filters, wherever they lie, into fragments.
// Both ways `load` it, `keep` it before the block's barrier, and `mask` it after that. `pair` then
// gives a lane's two columns of a step.
#pragma once

#include "gpu/dynamic/run.cuh"

namespace causal_conv::gpu::dynamic {

// Whether a warp's band of `taps` taps has anything in this step.
CC_DEVICE bool reaches(int step, int taps) { return 8 * step < kWarpTokens + taps - 1; }

// The warps' parts of a band, one under the other. They take the place of the window of x.
template <class E>
struct BandMatrix {
  static constexpr int kPitch = 8 * kSteps + 8;  // spreads the rows over the banks
  static constexpr int kBytes = kTokens * kPitch * sizeof(E);
  E* first;

  template <class T>
  CC_DEVICE explicit BandMatrix(Shared<T>& shared) : first(reinterpret_cast<E*>(&shared.inputs)) {
    static_assert(kBytes <= sizeof(shared.inputs));
  }

  CC_DEVICE E* tap(unsigned r, int j) const { return first + r * kPitch + r % kWarpTokens + j; }
  CC_DEVICE E* pair(Thread me, int step, int half) const {
    return first + me.band_row(half) * kPitch + 8 * step + me.pair();
  }
};

// A lane's share of its warp's filters, such that neighbours move neighbours. A pass of the warp
// takes whole filters, or where tokens are adjacent two taps of all its tokens.
struct FilterWalk {
  int r, j;      // the lane's first element
  int apart;     // its elements are this many tokens, or taps, apart
  int position;  // of the current one, counted from the first that exists
  unsigned count;
  const char* first;
  int bytes, pitch;  // between positions in memory, and between elements in a `BandMatrix`

  // A filter gets `1 << bits` lanes.
  CC_DEVICE FilterWalk(const Region& filters, int bits) {
    const Thread me;
    const bool along_time = filters.is_along_time();
    if (along_time) bits = 4;
    const int inner = me.lane() & ((1 << bits) - 1), outer = me.lane() >> bits;
    r = me.warp_row() + (along_time ? inner : outer), j = along_time ? outer : inner;
    const Range own = along_time ? Range{0, filters.rows.holds(r) ? filters.channels - j : 0}
                      : j < filters.channels ? filters.rows - r
                                             : Range{};
    apart = kWarp >> bits, position = -own.begin, count = greater(own.end - own.begin, 0);
    bytes = along_time ? filters.channel_bytes : filters.token_bytes;
    pitch = apart * (along_time ? 1 : BandMatrix<float>::kPitch + 1);
    first = fused_offset_by(filters.at(r, j), own.begin, bytes);
  }

  CC_DEVICE bool exists() const { return static_cast<unsigned>(position) < count; }
  CC_DEVICE char* address() const { return fused_offset_by(first, position, bytes); }
  CC_DEVICE void advance() { position += apart; }
};

// Forward, the taps pass through shared memory. A fragment has 8 tokens, so each direct load would
// touch 8 cache lines, and L1 would be the limit.
template <class W>
class StagedTaps {
 public:
  // The zeros around the band are written once, since the taps never cover them.
  template <class T>
  static CC_DEVICE void prepare(Shared<T>& shared) {
    using Words = Pack<W, 16 / sizeof(W)>;
    constexpr int kPacks = BandMatrix<W>::kBytes / 16;
    W* first = BandMatrix<W>(shared).first;
    const Thread me;
#pragma unroll
    for (int pass = 0; pass < kPacks; pass += kThreads) {
      if (const int i = pass + me.index; i < kPacks) Words{}.store(first + i * 16 / sizeof(W));
    }
  }

  template <class T>
  CC_DEVICE void load(const Run<T>& run, int tap) {
    const Region filters = run.filters(kBand, tap);
    FilterWalk walk(filters, 5);
    place_ = BandMatrix<W>(run.shared).tap(walk.r, walk.j), pitch_ = walk.pitch;
    is_light_ = filters.token_bytes == 0;  // If so, the first load serves all tokens.
#pragma unroll
    for (Pack<W, 1>& value : values_) value = {};
    const bool exists = is_light_ ? walk.j < filters.channels : walk.exists();
    values_[0] = Pack<W, 1>::load_if(exists, walk.address());
#pragma unroll
    for (int i = 1; i < kWarpTokens && !is_light_; ++i) {
      walk.advance();
      values_[i] = Pack<W, 1>::load_if(walk.exists(), walk.address());
    }
  }

  CC_DEVICE void keep() const {
    const uint32_t repeated = is_light_ ? values_[0].words[0] : 0;
#pragma unroll
    for (int i = 0; i < kWarpTokens; ++i)
      Pack<W, 1>{{values_[i].words[0] | repeated}}.store(place_ + i * pitch_);
  }

  template <class T>
  CC_DEVICE void mask(const Run<T>& run, Thread me) {
#pragma unroll 1
    for (unsigned r = me.warp_row(); r < me.warp_row() + kWarpTokens; ++r) {
      W* tap = BandMatrix<W>(run.shared).tap(r, me.lane());
      Pack<W, 1>::narrow({run.masked(Math::widen(*tap), r, me.lane())}).store(tap);
    }
    sync_warp();
  }

  template <class T>
  CC_DEVICE Pack<W, 2> pair(const Run<T>& run, Thread me, int step, int half) const {
    return Pack<W, 2>::load(BandMatrix<W>(run.shared).pair(me, step, half));
  }

 private:
  Pack<W, 1> values_[kWarpTokens];
  W* place_;
  int pitch_;
  bool is_light_;
};

// Backward, a column of the band is one token's filter. So a lane loads its own elements, and a
// load touches 4 filters.
template <class W>
class GatheredTaps {
 public:
  template <class T>
  CC_DEVICE void load(const Run<T>& run, int tap) {
    const Thread me;
    const Region band = run.filters(kBand, tap);
    // Each half counts from its row's first tap that exists, so that one comparison finds the rest.
    const char* first[2];
    int first_column[2];
    unsigned count[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Range taps = run.readers_of(me.band_row(half), tap);
      first[half] = band.at(me.band_row(half), taps.begin);
      first_column[half] = me.first_tap(half) - taps.begin;
      count[half] = greater(taps.end - taps.begin, 0);
    }
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) values_[i / 4][i / 2 % 2][i % 2] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step == kSteps / 2 && !reaches(step, band.channels)) break;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int half = i / 2, j = first_column[half] + 8 * step + i % 2;
        values_[step][half][i % 2] =
            Pack<W, 1>::load_if(static_cast<unsigned>(j) < count[half],
                                fused_offset_by(first[half], j, band.channel_bytes));
      }
    }
  }

  CC_DEVICE void keep() const {}

  template <class T>
  CC_DEVICE void mask(const Run<T>& run, Thread me) {
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      const int step = i / 4, half = i / 2 % 2, j = me.first_tap(half) + 8 * step + i % 2;
      if (run.hides(me.band_row(half), j)) values_[step][half][i % 2] = {};
    }
  }

  template <class T>
  CC_DEVICE Pack<W, 2> pair(const Run<T>&, Thread, int step, int half) const {
    return Pack<W, 2>::join(values_[step][half]);
  }

 private:
  Pack<W, 1> values_[kSteps][2][2];  // (step, half, column)
};

}  // namespace causal_conv::gpu::dynamic
