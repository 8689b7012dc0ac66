// What the channel-last kernels share. A thread owns a few channels, and walks along one *phase* of
// a row: every `dilation`-th token. Along a phase the filter is dense, whatever its dilation. A
// *step* is a token of the phase.
#pragma once

#include "gpu/device/async_copy.cuh"
#include "gpu/short/tap_masks.cuh"

namespace causal_conv::gpu::short_filter {

// How the phases of all rows are cut into tiles.
struct PhaseTiling {
  Divisor phases, tiles_per_phase;
  int tile_steps;
  int64_t tiles;

  struct Tile {
    int row_phase, row;  // the first counts the phases of all rows
    int first_step;
    int first_token;
  };

  PhaseTiling(const DepthwiseParams& p, int length, int steps)
      : phases(lesser(p.dilation, length)),
        tiles_per_phase(ceil_div(ceil_div(length, p.dilation), steps)),
        tile_steps(steps),
        tiles(int64_t{p.batch} * phases.value() * tiles_per_phase.value()) {}

  CC_DEVICE Tile tile(int index, int dilation) const {
    const auto [row_phase, place] = tiles_per_phase.divide(index);
    const auto [row, phase] = phases.divide(row_phase);
    return {row_phase, row, place * tile_steps, phase + place * tile_steps * dilation};
  }

  CC_DEVICE Tile tile(int row, int phase, int place, int dilation) const {
    return {row * phases.value() + phase, row, place * tile_steps,
            phase + place * tile_steps * dilation};
  }
};

// The steps of a phase that a thread may touch: those inside the row, and within its own limits.
class StepRange {
 public:
  // Step 0 is token `token` of a row of `length`. The limits are steps [begin, end).
  CC_DEVICE StepRange(int token, int length, int dilation, int begin, int end)
      : dilation_(dilation) {
    const int low = greater(token + begin * dilation, 0);
    offset_ = token - low;
    count_ = greater(lesser(token + end * dilation, length) - low, 0);
  }

  CC_DEVICE bool holds(int step) const {
    return static_cast<unsigned>(offset_ + step * dilation_) < count_;
  }

  CC_DEVICE void move(int steps) { offset_ += steps * dilation_; }

 private:
  int offset_, dilation_;
  unsigned count_;
};

// One thread's channels of one tensor, along a phase. With `kAlongTime` its pack holds neighbouring
// phases of one channel.
template <class T, int kChannels, bool kAlongTime = false>
class PhaseView {
 public:
  using Channels = Pack<T, kChannels>;

  CC_DEVICE PhaseView(const View& view, uint32_t row, uint32_t channel, int token, int dilation) {
    const T* first = kChannels > 1 && !kAlongTime ? element<T>(view, row, 0) + channel
                                                  : element<T>(view, row, channel);
    const int token_bytes = static_cast<int>(view.time_stride * sizeof(T));
    origin_ = offset_by(first, token, token_bytes);
    step_bytes_ = token_bytes * dilation;
  }

  CC_DEVICE PhaseView(const ByteView& view, int row, int channel, int token, int dilation)
      : origin_(offset_by(view.at(row, channel), token, view.column_bytes)),
        step_bytes_(view.column_bytes * dilation) {}

  CC_DEVICE Channels load(int step, bool wanted) const {
    return Channels::load_if(wanted, address(step));
  }

  CC_DEVICE void store(int step, bool wanted, const Channels& row) const {
    row.store_if(wanted, address(step));
  }

  CC_DEVICE void prefetch_if(bool wanted, int step) const {
    gpu::prefetch_if(wanted, address(step));
  }

  CC_DEVICE void copy_to(void* shared, int step, bool wanted) const {
    copy_cached_async<Channels::kBytes>(shared, address(step), wanted);
  }

  CC_DEVICE void move(int steps) { origin_ = address(steps); }

 private:
  CC_DEVICE char* address(int step) const { return offset_by(origin_, step, step_bytes_); }

  char* origin_;
  int step_bytes_;
};

// The masks of `kSteps` tokens. Where none `exist`, every tap counts.
template <int kSteps>
CC_DEVICE Pack<uint8_t, kSteps> load_masks(bool exist, const uint8_t* address, int width) {
  Pack<uint8_t, kSteps> pack;
#pragma unroll
  for (uint32_t& word : pack.words) word = all_taps(width) * 0x01010101u;
  load_global_if<kSteps>(exist, address, pack.words);
  return pack;
}

// Calls `f` with the most channels, up to `limit`, that a thread can move as one pack in every
// tensor of the call: `kMost`, `kFewer` or 1.
template <int kMost, int kFewer, class F>
void dispatch_channels(const DepthwiseParams& p, const DepthwiseGrads& g, int limit, F&& f) {
  const auto fits = [&](int count) {
    return count <= limit && p.dim % count == 0 &&
           (p.channels_per_filter == 1 || p.channels_per_filter % count == 0) &&
           all_token_views(p, g, [&](const View& view) { return packs_channels(view, count); });
  };
  dispatch_value<kMost, kFewer, 1>(fits(kMost) ? kMost : fits(kFewer) ? kFewer : 1, f);
}

}  // namespace causal_conv::gpu::short_filter
