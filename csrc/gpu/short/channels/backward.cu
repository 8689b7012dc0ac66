// Convolution of channel-last input, backward, for widths up to 8. backward_walk.cuh has the
// formulas.
//
// Grid:    a block for up to 32 packs of channels on each of a few tiles of 16 to 128 tokens.
// Thread:  walks its tile once, with the window, its du and the taps' sums in registers.
// Memory:  a ring of asynchronous copies. At the end the block adds its threads' sums there, and
//          stores them as one part of the partial sums.
// Why:     x and dy are read once and dx is written once, for all three gradients.
#include "gpu/short/channels/backward_tile.cuh"

namespace causal_conv::gpu::short_filter {
namespace {

// A block has `1 << lane_bits` packs of channels side by side, on each of several tiles, and leaves
// one part of the sums.
template <class T, int kTaps, int kChannels, bool kGated>
__global__ void CC_BOUNDS(kTileThreads, (kResidentTileBlocks<kTaps, kChannels, kGated>))
    channel_last_backward_kernel(CC_PARAM DepthwiseParams p, CC_PARAM DepthwiseGrads g,
                                 CC_PARAM PhaseTiling tiling, CC_PARAM Divisor columns,
                                 int lane_bits, CC_PARAM TapMasks masks,
                                 CC_PARAM PartialSums<float> sums) {
  const auto [part, column] = columns.divide(blockIdx.x);
  const int block_tiles = kTileThreads >> lane_bits, block_channels = kChannels << lane_bits;
  const int first_channel = column * block_channels;
  const int index = part * block_tiles + (threadIdx.x >> lane_bits);
  const int channel = first_channel + (threadIdx.x * kChannels & (block_channels - 1));

  // ---- Walk the tile ----
  await_prior_kernels();
  admit_next_kernel();
  Floats<kChannels> dfilter[kTaps + 1]{};
  if (index < tiling.tiles && channel < p.dim) {
    const auto tile = tiling.tile(index, p.dilation);
    walk_tile<T, kTaps, kChannels, kGated, false>(p, g, tiling, tile, masks, channel, dfilter);
  }

  // ---- Add the sums of the block's tiles, where the ring was ----
  float* thread_sums = shared_memory<float>();
  __syncthreads();
#pragma unroll
  for (int lag = 0; lag <= kTaps; ++lag) {
    Pack<float, kChannels>::narrow(dfilter[lag])
        .store(thread_sums + (lag * kTileThreads + threadIdx.x) * kChannels);
  }
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x; i < (kTaps + 1) * block_channels; i += kTileThreads) {
    const int lag = i / kChannels >> lane_bits, offset = i & (block_channels - 1);
    if (first_channel + offset >= p.dim) continue;
    const float* first = thread_sums + lag * kTileThreads * kChannels + offset;
    float sum = 0;
#pragma unroll 4
    for (int tile = 0; tile < block_tiles; ++tile) sum += first[tile * block_channels];
    sums.store_by_lag(part, lag, kTaps, first_channel + offset, sum);
  }
}

// A block that is alone on its multiprocessor can hide only asynchronous copies, which not every
// GPU has. So where two of the widest rings do not fit, a thread takes 4 bytes of channels.
template <class T, int kTaps, int kMost, bool kGated>
int channel_limit(const Context& context) {
  constexpr int kRingBytes = BackwardTile<T, kTaps, kMost, kGated>::kRingBytes;
  return 2 * kRingBytes <= shared_bytes_per_multiprocessor(context) ? kMost : 4 / sizeof(T);
}

// A tile takes a whole warp, or the smallest power of two of lanes that holds all its channels.
int choose_lane_bits(int packs) {
  int bits = 0;
  while (1 << bits < lesser(packs, kWarp)) ++bits;
  return bits;
}

}  // namespace

PartialSums<float> ChannelLast::backward(const DepthwiseParams& p, const DepthwiseGrads& g,
                                         int spare_parts, Context& context) {
  PartialSums<float> sums{};
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    dispatch_taps(p.width, [&](auto taps) {
      dispatch_value<false, true>(p.gated(), [&](auto gated) {
        constexpr int kMost = kMostChannels<T, taps.value, gated.value>;
        const int limit = channel_limit<T, taps.value, kMost, gated.value>(context);
        dispatch_channels<kMost, 4 / sizeof(T)>(p, g, limit, [&](auto channels) {
          const PhaseTiling tiling = backward_tiling(p, taps.value, channels.value);
          const TapMasks masks = build_tap_masks(p, g, tiling.phases.value(), context);
          const int lane_bits = choose_lane_bits(p.dim / channels.value);
          const Divisor columns(ceil_div(p.dim, channels.value << lane_bits));
          const int64_t parts = ceil_div(tiling.tiles, kTileThreads >> lane_bits);
          sums = PartialSums<float>::allocate(parts + spare_parts, p.width, p.dim, context);
          const Grid grid{parts * columns.value(), kTileThreads,
                          BackwardTile<T, taps.value, channels.value, gated.value>::kRingBytes};
          launch(context, "channel_last_backward",
                 channel_last_backward_kernel<T, taps.value, channels.value, gated.value>, grid, p,
                 g, tiling, columns, lane_bits, masks, sums);
        });
      });
    });
  });
  return sums;
}

}  // namespace causal_conv::gpu::short_filter
