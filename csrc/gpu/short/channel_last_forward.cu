#include "gpu/short/channel_last.cuh"

namespace causal_conv::gpu::short_filter {
namespace {

constexpr int kThreads = 128;
constexpr int kPackBytes = 8;

// Short tiles keep more threads resident. Only a long halo, with no fused loads, is worth more.
template <int kTaps, Fusion kFusion>
constexpr int kTileSteps = kTaps > 4 && kFusion == Fusion::kNone ? 16 : 8;

// On an input of a few megabytes, time goes to instructions and to the last wave of blocks. So the
// unfused 4-tap kernel is held to 64 registers, and has a second copy of each loop, free of tests,
// for the *usual* tile: one inside its sequence, with all taps and SiLU.
template <int kTaps, Fusion kFusion>
constexpr bool kIsLean = kTaps == 4 && kFusion == Fusion::kNone;

// A thread's pack of channels along its tile, in each tensor.
template <class T, int kChannels, Fusion kFusion, int kSteps>
struct ThreadTile {
  static constexpr bool kGated = kFusion == Fusion::kGate;
  using Row = Pack<T, kChannels>;
  using Raw = Input<T, kChannels, kGated>;

  StrandTiling::Tile tile;
  Strand<T, kChannels> x, gate, y, side;
  StepRange readable, writable;

  CC_DEVICE ThreadTile(const DepthwiseParams& p, const StrandTiling& tiling, int index, int channel)
      : tile(tiling.tile(index, p.dilation)),
        x(p.x, tile.row, channel, tile.first_token + p.lead(), p.dilation),
        gate(p.in_gate, tile.row, channel, tile.first_token + p.lead(), p.dilation),
        y(p.y, tile.row, channel, tile.first_token, p.dilation),
        side(side_input(p, kFusion), tile.row, channel, tile.first_token, p.dilation),
        readable(tile.first_token + p.lead(), p.seqlen, p.dilation, 1 - p.width, kSteps),
        writable(tile.first_token, p.out_len, p.dilation, 0, kSteps) {}

  CC_DEVICE Raw load_input(int step, bool wanted) const {
    return {x.load(step, wanted), kGated ? gate.load(step, wanted) : Row{}};
  }

  CC_DEVICE Row load_side(int step, bool wanted) const {
    return kFusion == Fusion::kNone ? Row{} : side.load(step, wanted);
  }
};

// One thread a tile and a pack of channels. It issues all its loads, then slides the window down
// them. There is no shared memory: the halo that the next tile reads again comes from L2.
template <class T, int kTaps, int kChannels, Fusion kFusion>
__global__ void CC_BOUNDS(kThreads, (kIsLean<kTaps, kFusion> ? 8 : 1))
    forward_kernel(CC_PARAM DepthwiseParams p, CC_PARAM StrandTiling tiling, CC_PARAM Divisor packs,
                   CC_PARAM TapMasks masks) {
  constexpr int kSteps = kTileSteps<kTaps, kFusion>, kHalo = kTaps - 1;
  constexpr bool kLean = kIsLean<kTaps, kFusion>;
  using Tile = ThreadTile<T, kChannels, kFusion, kSteps>;
  using Values = Floats<kChannels>;
  using Row = Pack<T, kChannels>;
  const auto [index, pack] = packs.divide(blockIdx.x * kThreads + threadIdx.x);
  if (index >= tiling.tiles) return;
  const Tile ours(p, tiling, index, pack * kChannels);

  await_prior_kernels();
  if (p.states.final) admit_next_kernel();
  typename Tile::Raw inputs[kHalo + kSteps];
  Row sides[kSteps];
  const auto load = [&](bool usual) CC_INLINE_LAMBDA {
#pragma unroll
    for (int step = -kHalo; step < kSteps; ++step) {
      inputs[kHalo + step] = ours.load_input(step, usual || ours.readable.holds(step));
      if (step >= 0) sides[step] = ours.load_side(step, ours.writable.holds(step));
    }
  };
  const bool inside = kLean && ours.readable.holds(-kHalo) && ours.readable.holds(kSteps - 1);
  inside ? load(true) : load(false);
  const auto tile_masks =
      load_masks<kSteps>(masks, ours.tile.strand, ours.tile.first_step, p.width);
  const Filter<kTaps, kChannels> filter(p, pack * kChannels);

  // Tokens whose taps all count: nearly all, so this masks nothing but its stores.
  const auto slide = [&](bool usual) CC_INLINE_LAMBDA {
    const uint32_t regular = all_taps(p.width) * 0x01010101u;
    Values u[kHalo + kSteps];
#pragma unroll
    for (int step = -kHalo; step < kSteps; ++step) {
      u[kHalo + step] = inputs[kHalo + step].widen();
      if (step < 0) continue;
      Values z = filter.bias;
#pragma unroll
      for (int lag = kHalo; lag >= 0; --lag) {
        z = fma_if(usual || has_tap<kTaps>(p.width, lag), filter.taps[lag], u[kHalo + step - lag],
                   z);
      }
      const bool is_regular = ((tile_masks.words[step / 4] ^ regular) & 0xffu << step % 4 * 8) == 0;
      ours.y.store(step, usual || (is_regular & ours.writable.holds(step)),
                   Row::narrow(epilogue<Math>(kFusion, usual ? Activation::kSilu : p.activation, z,
                                              sides[step].widen())));
    }
  };
  if (kLean && p.width == kTaps && p.activation == Activation::kSilu &&
      all_regular(tile_masks, p.width) && ours.writable.holds(kSteps - 1)) {
    return slide(true);
  }
  slide(false);

  if (all_regular(tile_masks, p.width)) return;
  // The few next to a boundary, one at a time. Their inputs are still in L1.
  const auto place = packs.divide(blockIdx.x * kThreads + fresh_thread_index());
  const Tile again(p, tiling, place.quotient, place.remainder * kChannels);
#pragma unroll 1
  for (int step = 0; again.writable.holds(step); ++step) {
    const uint32_t mask = masks.strand(again.tile.strand)[again.tile.first_step + step];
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
  for (const View* view : {&p.x, &p.residual, &p.y, &g.dy, &g.dx}) {
    if (view->time_stride * size_of(view->dtype) > INT32_MAX / p.dilation)
      return "a stride this large";
  }
  // The shortest tiles give the most threads that either direction could need.
  const StrandTiling shortest(p, greater(p.seqlen, p.out_len) + p.history() + p.pad_left, 8);
  const bool fits =
      round_up(shortest.tiles, 8) <= kMaxGridThreads / round_up(int64_t{p.dim}, kWarp);
  return fits ? nullptr : "a tensor this large";
}

void ChannelLast::forward(const DepthwiseParams& p, Context& context) {
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    dispatch_taps(p.width, [&](auto taps) {
      dispatch_fusion(p, [&](auto fusion) {
        dispatch_channels<T, kPackBytes / sizeof(T)>(p, {}, [&](auto channels) {
          const StrandTiling tiling(p, p.out_len, kTileSteps<taps.value, fusion.value>);
          const TapMasks masks = build_tap_masks(p, {}, tiling.phases.value(), context);
          const Divisor packs(p.dim / channels.value);
          launch(context, "channel_last_forward",
                 forward_kernel<T, taps.value, channels.value, fusion.value>,
                 {ceil_div(tiling.tiles * packs.value(), kThreads), kThreads}, p, tiling, packs,
                 masks);
        });
      });
    });
  });
}

}  // namespace causal_conv::gpu::short_filter
