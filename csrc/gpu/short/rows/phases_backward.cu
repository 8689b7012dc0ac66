// Dilated convolution of channel-first rows, backward. Neighbouring phases of a row lie side by
// side in memory, as channels do channel-last. So this is the walk of channels/backward_tile.cuh,
// with a pack of phases in the place of a pack of channels.
//
// Grid:    a warp for 32 tiles of one channel: packs of phases first, then stretches of the row,
//          then rows. It leaves one part of the partial sums.
// Memory:  the walk's ring.
// Why:     its halo is `width - 1` steps at any dilation, where any_backward.cu
//          stages the whole history.
#include "gpu/short/channels/backward_tile.cuh"
#include "gpu/short/rows/row.cuh"

namespace causal_conv::gpu::short_filter {
namespace {

// Where the phases fill less than a sector, a warp's accesses are too scattered to win.
constexpr int kLeastPhaseBytes = 32;
constexpr int kWarps = kTileThreads / kWarp;

// Whether a thread can take `count` phases as one pack, all of which then meet the same edges.
// Packs are built only for 4 taps without gates.
bool packs_phases(const DepthwiseParams& p, const DepthwiseGrads& g, int count) {
  const auto is_packed = [&](const View& view) {
    return (view.batch_stride | view.channel_stride) % count == 0 &&
           is_aligned(view.data, count * size_of(view.dtype));
  };
  return (p.dilation | p.seqlen | p.out_len | p.pad_left) % count == 0 && !needs_tap_masks(p, g) &&
         p.width <= 4 && !p.gated() && all_token_views(p, g, is_packed);
}

template <class T, int kTaps, int kPhases, bool kGated>
__global__ void CC_BOUNDS(kTileThreads, (kResidentTileBlocks<kTaps, kPhases, kGated>))
    channel_first_phases_backward_kernel(CC_PARAM DepthwiseParams p, CC_PARAM DepthwiseGrads g,
                                         CC_PARAM PhaseTiling tiling, CC_PARAM Divisor packs,
                                         CC_PARAM Divisor parts, CC_PARAM TapMasks masks,
                                         CC_PARAM PartialSums<float> sums) {
  const auto [channel, part] = parts.divide(blockIdx.x * kWarps + threadIdx.x / kWarp);
  if (channel >= p.dim) return;
  const auto [stretch, pack] = packs.divide(part * kWarp + lane_index());
  const auto [row, place] = tiling.tiles_per_phase.divide(stretch);

  await_prior_kernels();
  admit_next_kernel();
  Floats<kPhases> dfilter[kTaps + 1]{};
  if (row < p.batch) {
    const auto tile = tiling.tile(row, pack * kPhases, place, p.dilation);
    walk_tile<T, kTaps, kPhases, kGated, true>(p, g, tiling, tile, masks, channel, dfilter);
  }
  Floats<kTaps + 1> shares{};
#pragma unroll
  for (int i = 0; i < (kTaps + 1) * kPhases; ++i)
    shares[i / kPhases] += dfilter[i / kPhases][i % kPhases];
  sums.store_warp_sums(part, channel, shares);
}

}  // namespace

Refusal ChannelFirstPhases::refuse(const DepthwiseParams& p, const DepthwiseGrads& g) {
  if (const Refusal refusal = refuse_filter(p)) return refusal;
  if (!lies_along_time(p, g)) return "this layout";
  const PhaseTiling shortest(p, walk_length(p), 16);
  return round_up(shortest.tiles, kWarp) <= kMaxGridThreads / p.dim ? nullptr
                                                                    : "a tensor this large";
}

bool ChannelFirstPhases::would_lose(const DepthwiseParams& p, const DepthwiseGrads& g) {
  const int size = size_of(p.x.dtype);
  if (p.dilation < kLeastPhaseBytes / size) return true;
  // Single elements are faster through shared memory, as long as the history fits there.
  return !packs_phases(p, g, kTilePackBytes / size) && !ChannelFirstAny::refuse(p, g);
}

PartialSums<float> ChannelFirstPhases::backward(const DepthwiseParams& p, const DepthwiseGrads& g,
                                                int spare_parts, Context& context) {
  PartialSums<float> sums{};
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    dispatch_taps(p.width, [&](auto taps) {
      dispatch_value<false, true>(p.gated(), [&](auto gated) {
        constexpr int kMost = gated.value || taps.value > 4 ? 1 : kTilePackBytes / sizeof(T);
        dispatch_value<kMost, 1>(packs_phases(p, g, kMost) ? kMost : 1, [&](auto phases) {
          const PhaseTiling tiling = backward_tiling(p, taps.value, phases.value);
          const TapMasks masks = build_tap_masks(p, g, tiling.phases.value(), context);
          const int64_t parts = ceil_div(tiling.tiles / phases.value, kWarp);
          sums = PartialSums<float>::allocate(parts + spare_parts, p.width, p.dim, context);
          const Grid grid{ceil_div(parts * p.dim, kWarps), kTileThreads,
                          BackwardTile<T, taps.value, phases.value, gated.value, true>::kRingBytes};
          launch(context, "channel_first_phases_backward",
                 channel_first_phases_backward_kernel<T, taps.value, phases.value, gated.value>,
                 grid, p, g, tiling, Divisor(tiling.phases.value() / phases.value), Divisor(parts),
                 masks, sums);
        });
      });
    });
  });
  return sums;
}

}  // namespace causal_conv::gpu::short_filter
