// What the host decides before a launch: the core, the tiles of each block, the layout of shared
// memory, and how each tensor can be accessed.
#pragma once

#include "core/fusion.h"
#include "gpu/wide/register_core.cuh"
#include "gpu/wide/strided_pack.cuh"
#include "gpu/wide/tensor_core.cuh"
#include "gpu/wide/tuning.cuh"

namespace causal_conv::gpu::wide {

template <class Config>
using CoreOf = std::conditional_t<Config::kTensorCores, TensorCore<Config>, RegisterCore<Config>>;

template <class E, const Tuning& kTuning>
using ConfigOf =
    BlockConfig<E, kTuning.channels, kTuning.warps, kTuning.resident, (kTuning.taps > kMaxTaps)>;

// Whether a block should read along time, rather than across channels. Shared memory has no room
// for many channels of a long filter.
inline bool is_along_time(const DepthwiseParams& p) {
  return is_channel_first(p) || is_long(p) || (p.x.channel_stride != 1 && p.dim < 8);
}

// Along time each element of a channel-last tensor would move a whole sector, so a long filter runs
// on channel-first copies.
inline bool runs_on_copies(const DepthwiseParams& p) {
  return is_long(p) && !is_channel_first(p) && p.dim >= 8;
}

// A call as the tiles run it. Along time, the phases of a dilated row would move element by
// element. So a short dilated filter becomes a dense one, in which only every `spacing`-th tap
// exists.
struct Call : DepthwiseParams {
  int spacing = 1;

  explicit Call(const DepthwiseParams& p) : DepthwiseParams(p) {
    if (!is_channel_first(p) || p.history() >= kSection) return;
    width = p.history() + 1, spacing = p.dilation, dilation = 1;
  }

  int existing_taps() const { return (width - 1) / spacing + 1; }
};

inline bool splits_taps(const DepthwiseParams& p) {
  return size_of(p.x.dtype) == 2 && p.weight.dtype == DType::kFloat;
}

// Tensor cores multiply 16-bit values, so no factor may need rounding to x's dtype.
inline bool suits_tensor_cores(const DepthwiseParams& p, const Context& context) {
  return size_of(p.x.dtype) == 2 && (p.weight.dtype == p.x.dtype || splits_taps(p)) &&
         p.weight.time_stride <= kMaxStride &&
         (!p.states.initial || p.states.initial.dtype == p.x.dtype) && has_tensor_cores(context);
}

// How many positions before its own an output starts to read.
inline int look_back(const DepthwiseParams& p, Direction direction) {
  return (direction == Direction::kForward ? p.pad_left : p.lead()) / p.dilation;
}

// The filter's width, with the zero taps that make its window start with an octet.
inline int padded_taps(const DepthwiseParams& p, Direction direction) {
  return p.width + round_up(look_back(p, direction), kOctet) - look_back(p, direction);
}

// A long filter skips the *stripes* of a window that are vacant. A word has a bit for each.
inline constexpr int kStripe = kWarp * kOctet, kMaxStripes = 32;

// A *window* is a tile with its halo: all the positions that the tile's outputs read.
struct Plan {
  Timeline timeline;
  int back, window;       // how far before its tile a window starts, and its positions
  int shift, taps;        // zero taps before the filter, and all taps
  int pieces;             // of each tap
  int beyond;             // the positions after the timeline that the tiles must cover
  Divisor parts, groups;  // blocks along the timeline, and across the channels
  Divisor spacing;        // of the taps that exist
  uint32_t absent_taps[kSection / 32]{};  // a bit for each of the others
  Divisor per_filter;                     // the channels that share a filter
  // In bytes. A channel's buffer holds the window, then backward the inputs, then the scale, the
  // bias and a table for each piece of the filter. A long filter adds a mark for each stripe of the
  // window, and backward its sums. Results overwrite the start.
  int inputs_offset, table_offset, marks_offset, sums_offset, pitch;
  Grid grid;
};

template <class Config>
Plan make_plan(const Call& p, Direction direction, int blocks, Context& context) {
  using E = typename Config::E;
  Plan plan;
  plan.timeline = build_timeline(p, direction, Config::kTensorCores, context);
  plan.back = round_up(look_back(p, direction), kOctet);
  plan.taps = padded_taps(p, direction), plan.shift = plan.taps - p.width;
  plan.pieces = splits_taps(p) ? Config::kMaxPieces : 1;
  plan.spacing = Divisor(p.spacing);
  for (int k = 0; p.spacing > 1 && k < p.width; ++k)
    plan.absent_taps[k / 32] |= uint32_t{k % p.spacing != 0} << k % 32;
  plan.per_filter = Divisor(p.channels_per_filter);
  const bool backward = direction == Direction::kBackward;
  const int sums = backward && Config::kLong ? round_up(plan.taps, kHalfSection) : 0;
  plan.window = Config::kTokens + CoreOf<Config>::halo(greater(plan.taps, sums));

  // The bias gradient adds up windows, not tiles, so backward those must cover the timeline too.
  const bool shifted = plan.timeline.skew || plan.timeline.channel_skew;
  plan.beyond = (backward ? plan.back : 0) + (shifted ? kOctet : 0);
  const int positions = plan.timeline.positions - plan.timeline.spare;
  const int tiles = ceil_div(positions + plan.beyond, Config::kTokens);
  plan.groups = Divisor(ceil_div(int64_t{p.dim}, Config::kChannels));
  // With fewer than two tiles, a block would have nothing to prefetch. A single warp takes about a
  // tile's time to start, so it walks further.
  const auto tiles_for = [&](int all) {
    return ceil_div(tiles, ceil_div(all, plan.groups.value()));
  };
  const int shortest = Config::kThreads == kWarp ? clamp(tiles_for(kFewestWarps), 2, kLongWalk) : 2;
  plan.parts = Divisor(ceil_div(tiles, greater(tiles_for(blocks), shortest)));

  // The cores load up to 32 positions beyond a window, and make no use of them. The scale and the
  // bias are given 16 bytes, which keeps the tables aligned.
  plan.inputs_offset = padded<Config, E>(plan.window + 32) * sizeof(E);
  const int inputs = backward ? padded<Config, E>(Config::kTokens) * sizeof(E) : 0;
  const int results = padded<Config, float>(Config::kTokens) * sizeof(float);
  plan.table_offset = greater(plan.inputs_offset + inputs, results) + 16;
  plan.marks_offset = plan.table_offset + plan.pieces * CoreOf<Config>::table_words(plan.taps) * 4;
  plan.sums_offset = plan.marks_offset + (Config::kLong ? kMaxStripes : 0);
  plan.pitch = plan.sums_offset + sums * 4;
  plan.grid = {int64_t{plan.parts.value()} * plan.groups.value(), Config::kThreads,
               Config::buffer_offset(Config::kChannels, plan.pitch)};
  return plan;
}

// A tensor, and whether the eight elements that a thread moves are known to be aligned in it.
struct Access : View {
  bool packed = false;
  bool in_halves = false;  // they are 16-bit, and only each four of them are aligned
  int row_bytes = 0, token_bytes = 0;

  Access(const View& view = {}) : View(view) {}

  void fit(const DepthwiseParams& p, const Timeline& timeline) {
    const int size = size_of(dtype);
    if (!data || greater(batch_stride, time_stride * p.dilation) * size > INT32_MAX) return;
    row_bytes = static_cast<int>(batch_stride * size);
    token_bytes = static_cast<int>(time_stride * size);
    if (is_along_time(p)) {
      packed = time_stride == 1 && p.dilation == 1 &&
               reinterpret_cast<uintptr_t>(data) / size % 8 == timeline.skew &&
               batch_stride % 8 == timeline.period.value() % 8 &&
               channel_stride % 8 == timeline.channel_skew;
    } else {
      packed = p.dim % 4 == 0 && packs_channels(*this, 4);
      in_halves = size == 2 && !(p.dim % 8 == 0 && packs_channels(*this, 8));
    }
  }
};

// A tensor that tiles are loaded from or stored to, and those that go with it.
struct Operand : Access {
  enum Role : uint8_t {
    kInput,                  // loads x; the side is the input gate
    kOutputGradient,         // loads dy; the side is the output gate
    kOutput,                 // stores y; the side is the output gate or the residual
    kPreactivationGradient,  // stores dz; the side is dy
    kOutGateGradient,        // stores the output gate's gradient; the side is dy
    kInputGradient,          // stores the gradient of x or the input gate; the side is the other
  };
  Role role;
  Access side;         // is fused with it
  int length;          // of a row
  Access past{};       // lies in the gaps: the initial states, or their gradient
  View future{};       // the final states' gradient, which is added to the results
  bool plain = false;  // packed, and with neither a side nor halves
  // Along time, a pack that starts fewer bytes than this into the tensor also ends within it.
  uint64_t edge_bytes = 0;

  // The short path takes the side with the tensor, and states as if they were its tokens.
  void fit(const DepthwiseParams& p, const Timeline& timeline) {
    for (Access* access : {static_cast<Access*>(this), &side, &past}) access->fit(p, timeline);
    packed &= !side || side.packed;
    past.packed &= !is_along_time(p) && !side && past.dtype == dtype;
    in_halves |= past.packed && past.in_halves;
    plain = packed && !side && !in_halves;
    const int64_t span = (p.batch - 1) * batch_stride + (p.dim - 1) * channel_stride + length;
    edge_bytes = side ? 0 : greater<int64_t>(span - kOctet + 1, 0) * size_of(dtype);
  }
};

// Convolves the call's inputs into `sink`. Backward uses it to recompute pre-activations.
void convolve(const Call& p, const Operand& sink, Context& context);

}  // namespace causal_conv::gpu::wide
