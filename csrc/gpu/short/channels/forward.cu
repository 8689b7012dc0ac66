// Convolution of channel-last input, forward, for widths up to 8:
//
//   y[t, c] = epilogue(bias[c] + sum_lag tap[c, lag] * u[t - lag * dilation, c])
//
// Grid:    one thread for each tile of 8 or 16 tokens and pack of 8 bytes of channels.
// Thread:  issues all its loads, then slides the window down them in registers.
// Memory:  no shared memory. The halo that the next tile reads again comes from L2.
// Why:     the generic kernel loads every input `width` times.
#include "gpu/short/channels/walk.cuh"

namespace causal_conv::gpu::short_filter {
namespace {

// ---- Tuning ----

constexpr int kThreads = 128;
constexpr int kPackBytes = 8;
constexpr int kBlocksAt64Registers = 8;

// Short tiles keep more threads resident. Longer ones pay only where the halo is long, and no gate
// or residual needs the registers.
template <int kTaps, Fusion kFusion>
constexpr int kTileSteps = kTaps > 4 && kFusion == Fusion::kNone ? 16 : 8;

// On an input of a few megabytes, time goes to instructions and to the last wave of blocks. So the
// unfused 4-tap kernel is held to 64 registers, and has a second copy of each loop, free of tests,
// for the common *interior* tile: one inside its sequence, with all taps and SiLU.
template <int kTaps, Fusion kFusion>
constexpr bool kHasInteriorPath = kTaps == 4 && kFusion == Fusion::kNone;

// ---- The kernel ----

// A thread's pack of channels along its tile, in each tensor.
template <class T, int kChannels, Fusion kFusion, int kSteps>
struct ThreadTile {
  static constexpr bool kGated = kFusion == Fusion::kGate;
  using Channels = Pack<T, kChannels>;
  using Raw = Input<T, kChannels, kGated>;

  PhaseTiling::Tile tile;
  PhaseView<T, kChannels> x, gate, y, side;
  StepRange readable, writable;

  CC_DEVICE ThreadTile(const DepthwiseParams& p, const PhaseTiling& tiling, int index, int channel)
      : tile(tiling.tile(index, p.dilation)),
        x(p.x, tile.row, channel, tile.first_token + p.lead(), p.dilation),
        gate(p.in_gate, tile.row, channel, tile.first_token + p.lead(), p.dilation),
        y(p.y, tile.row, channel, tile.first_token, p.dilation),
        side(side_input(p, kFusion), tile.row, channel, tile.first_token, p.dilation),
        readable(tile.first_token + p.lead(), p.seqlen, p.dilation, 1 - p.width, kSteps),
        writable(tile.first_token, p.out_len, p.dilation, 0, kSteps) {}

  CC_DEVICE Raw load_input(int step, bool wanted) const {
    return {x.load(step, wanted), kGated ? gate.load(step, wanted) : Channels{}};
  }

  CC_DEVICE Channels load_side(int step, bool wanted) const {
    return kFusion == Fusion::kNone ? Channels{} : side.load(step, wanted);
  }
};

template <class T, int kTaps, int kChannels, Fusion kFusion>
__global__ void CC_BOUNDS(kThreads, (kHasInteriorPath<kTaps, kFusion> ? kBlocksAt64Registers : 1))
    channel_last_forward_kernel(CC_PARAM DepthwiseParams p, CC_PARAM PhaseTiling tiling,
                                CC_PARAM Divisor packs, CC_PARAM TapMasks masks) {
  constexpr int kSteps = kTileSteps<kTaps, kFusion>, kHalo = kTaps - 1;
  constexpr bool kInteriorPath = kHasInteriorPath<kTaps, kFusion>;
  using Tile = ThreadTile<T, kChannels, kFusion, kSteps>;
  using Values = Floats<kChannels>;
  using Channels = Pack<T, kChannels>;
  const auto [index, pack] = packs.divide(blockIdx.x * kThreads + threadIdx.x);
  if (index >= tiling.tiles) return;
  const Tile ours(p, tiling, index, pack * kChannels);

  // ---- Load the tile, its halo, its masks and the filter ----
  await_prior_kernels();
  if (p.states.final) admit_next_kernel();
  typename Tile::Raw inputs[kHalo + kSteps];
  Channels sides[kSteps];
  const auto load = [&](bool interior) CC_INLINE_LAMBDA {
#pragma unroll
    for (int step = -kHalo; step < kSteps; ++step) {
      inputs[kHalo + step] = ours.load_input(step, interior || ours.readable.holds(step));
      if (step >= 0) sides[step] = ours.load_side(step, ours.writable.holds(step));
    }
  };
  const bool inside =
      kInteriorPath && ours.readable.holds(-kHalo) && ours.readable.holds(kSteps - 1);
  inside ? load(true) : load(false);
  const int first_step = ours.tile.first_step;
  const auto tile_masks = load_masks<kSteps>(masks.data && first_step < masks.pitch,
                                             masks.of(ours.tile.row_phase) + first_step, p.width);
  const Filter<kTaps, kChannels> filter(p, pack * kChannels);

  // ---- Compute the tokens whose taps all count: nearly all, so only the stores are masked ----
  const auto slide = [&](bool interior) CC_INLINE_LAMBDA {
    const uint32_t regular = all_taps(p.width) * 0x01010101u;
    Values u[kHalo + kSteps];
#pragma unroll
    for (int step = -kHalo; step < kSteps; ++step) {
      u[kHalo + step] = inputs[kHalo + step].widen();
      if (step < 0) continue;
      Values z = filter.bias;
#pragma unroll
      for (int lag = kHalo; lag >= 0; --lag) {
        z = fma_if(interior || has_tap<kTaps>(p.width, lag), filter.taps[lag],
                   u[kHalo + step - lag], z);
      }
      const bool is_regular = ((tile_masks.words[step / 4] ^ regular) & 0xffu << step % 4 * 8) == 0;
      ours.y.store(
          step, interior || (is_regular & ours.writable.holds(step)),
          Channels::narrow(epilogue<Math>(kFusion, interior ? Activation::kSilu : p.activation, z,
                                          sides[step].widen())));
    }
  };
  if (kInteriorPath && p.width == kTaps && p.activation == Activation::kSilu &&
      all_regular(tile_masks, p.width) && ours.writable.holds(kSteps - 1)) {
    return slide(true);
  }
  slide(false);

  // ---- Compute the few tokens next to a boundary, one at a time, from L1 ----
  if (all_regular(tile_masks, p.width)) return;
  const auto place = packs.divide(blockIdx.x * kThreads + fresh_thread_index());
  const Tile again(p, tiling, place.quotient, place.remainder * kChannels);
#pragma unroll 1
  for (int step = 0; again.writable.holds(step); ++step) {
    const uint32_t mask = masks.of(again.tile.row_phase)[again.tile.first_step + step];
    if (mask == all_taps(p.width) || mask == kPrefixToken) continue;
    Values z = filter.bias;
#pragma unroll
    for (int lag = kHalo; lag >= 0; --lag) {
      z = Math::fma(filter.taps[lag],
                    again.load_input(step - lag, is_live(mask) && counts(mask, lag)).widen(), z);
    }
    again.y.store(step, true,
                  masked_output<T>(mask, epilogue<Math>(kFusion, p.activation, z,
                                                        again.load_side(step, true).widen())));
  }
}

}  // namespace

Refusal ChannelLast::refuse(const DepthwiseParams& p, const DepthwiseGrads& g) {
  if (const Refusal refusal = refuse_filter(p)) return refusal;
  const auto step_fits = [&](const View& view) {
    return view.time_stride * size_of(view.dtype) <= INT32_MAX / p.dilation;
  };
  if (!all_token_views(p, g, step_fits)) return "a stride this large";
  // The shortest tiles give the most threads that either direction could need.
  const PhaseTiling shortest(p, greater(p.seqlen, p.out_len) + p.history() + p.pad_left, 8);
  const bool fits =
      round_up(shortest.tiles, 8) <= kMaxGridThreads / round_up(int64_t{p.dim}, kWarp);
  return fits ? nullptr : "a tensor this large";
}

void ChannelLast::forward(const DepthwiseParams& p, Context& context) {
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    dispatch_taps(p.width, [&](auto taps) {
      dispatch_fusion(p, [&](auto fusion) {
        constexpr int kMost = kPackBytes / sizeof(T);
        // Packs of 4 bytes serve odd pitches, which models have only under the plainest filter.
        constexpr int kFewer = kHasInteriorPath<taps.value, fusion.value> ? 4 / sizeof(T) : 1;
        dispatch_channels<kMost, kFewer>(p, {}, kMost, [&](auto channels) {
          const PhaseTiling tiling(p, p.out_len, kTileSteps<taps.value, fusion.value>);
          const TapMasks masks = build_tap_masks(p, {}, tiling.phases.value(), context);
          const Divisor packs(p.dim / channels.value);
          launch(context, "channel_last_forward",
                 channel_last_forward_kernel<T, taps.value, channels.value, fusion.value>,
                 {ceil_div(tiling.tiles * packs.value(), kThreads), kThreads}, p, tiling, packs,
                 masks);
        });
      });
    });
  });
}

}  // namespace causal_conv::gpu::short_filter
