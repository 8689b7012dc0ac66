// What the channel-last kernels share. A thread owns a few channels, and walks along a *strand*:
// every `dilation`-th token of a row. Along a strand the filter is dense, whatever its dilation.
#pragma once

#include "gpu/filter.cuh"
#include "gpu/tap_masks.cuh"

namespace causal_conv::gpu {

// How strands are cut into tiles.
struct StrandTiling {
  Divisor phases, tiles_per_strand;
  int tile_steps;
  int64_t tiles;

  struct Tile {
    int strand, row;
    int first_step;
    int first_token;
  };

  StrandTiling(const Conv1dParams& p, int length, int steps)
      : phases(lesser(p.dilation, length)),
        tiles_per_strand(ceil_div(ceil_div(length, p.dilation), steps)),
        tile_steps(steps),
        tiles(int64_t{p.batch} * phases.value() * tiles_per_strand.value()) {}

  CC_DEVICE Tile tile(int index, int dilation) const {
    const auto [strand, place] = tiles_per_strand.divide(index);
    const auto [row, phase] = phases.divide(strand);
    return {strand, row, place * tile_steps, phase + place * tile_steps * dilation};
  }
};

// One thread's channels of one tensor, along a strand. Beyond the row it reads zeros.
template <class T, int kChannels>
class Strand {
 public:
  using Row = Pack<T, kChannels>;

  CC_DEVICE Strand(const View& view, int row, int channel, int token, int length, int dilation)
      : origin_(reinterpret_cast<char*>(view.at<T>(row, channel, token))),
        step_bytes_(static_cast<int>(view.time_stride * dilation * sizeof(T))),
        token_(token),
        length_(length),
        dilation_(dilation) {}

  CC_DEVICE bool holds(int step) const {
    return static_cast<unsigned>(token_ + step * dilation_) < static_cast<unsigned>(length_);
  }

  CC_DEVICE Row load(int step, bool wanted = true) const {
    return Row::load_if(wanted && holds(step), address(step));
  }

  CC_DEVICE void store(int step, const Row& row, bool wanted = true) const {
    if (wanted && holds(step)) row.store(address(step));
  }

 private:
  CC_DEVICE T* address(int step) const {
    return reinterpret_cast<T*>(origin_ + int64_t{step} * step_bytes_);
  }

  char* origin_;
  int step_bytes_, token_, length_, dilation_;
};

// The masks of `kSteps` tokens from `step` on, which is a multiple of `kSteps`.
template <int kSteps>
CC_DEVICE Pack<uint8_t, kSteps> load_masks(const TapMasks& masks, int strand, int step, int width) {
  Pack<uint8_t, kSteps> pack;
#pragma unroll
  for (uint32_t& word : pack.words) word = all_taps(width) * 0x01010101u;
  if (masks.data && step < masks.pitch) pack = pack.load(masks.strand(strand) + step);
  return pack;
}

// Calls `f` with the most channels, up to `kMost`, that a thread can move as one pack in every
// tensor of the call. Below `kMost` only 4-byte packs and single elements are built.
template <class T, int kMost, class F>
void dispatch_channels(const Conv1dParams& p, const Conv1dGrads& g, F&& f) {
  const auto fits = [&](int count) {
    if (p.dim % count || (p.channels_per_filter != 1 && p.channels_per_filter % count))
      return false;
    for (const View* view : {&p.x, &p.in_gate, &p.out_gate, &p.residual, &p.y, &g.dy, &g.dx,
                             &g.din_gate, &g.dout_gate}) {
      if (!packs_channels(*view, count)) return false;
    }
    return true;
  };
  constexpr int kInWord = 4 / sizeof(T);
  dispatch_value<kMost, kInWord, 1>(fits(kMost) ? kMost : fits(kInWord) ? kInWord : 1, f);
}

}  // namespace causal_conv::gpu
