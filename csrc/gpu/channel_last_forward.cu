#include "gpu/channel_last.cuh"
#include "gpu/conv1d_kernels.cuh"

namespace causal_conv::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kPackBytes = 8;

// A fused input doubles or triples the loads, and so the registers, of each step.
template <Fusion kFusion>
constexpr int kTileSteps = kFusion == Fusion::kNone ? 16 : 8;

// One thread a tile and a pack of channels. It issues all its loads, then slides the window down
// them. There is no shared memory: the halo that the next tile reads again comes from L2.
template <class T, int kTaps, int kChannels, Fusion kFusion>
__global__ void CC_BOUNDS(kThreads, 1)
    forward_kernel(CC_PARAM Conv1dParams p, CC_PARAM StrandTiling tiling, CC_PARAM Divisor packs,
                   CC_PARAM TapMasks masks) {
  constexpr int kSteps = kTileSteps<kFusion>, kHalo = kTaps - 1;
  constexpr bool kGated = kFusion == Fusion::kGate;
  const auto [index, pack] = packs.divide(blockIdx.x * kThreads + threadIdx.x);
  if (index >= tiling.tiles) return;
  const auto tile = tiling.tile(index, p.dilation);
  const int channel = pack * kChannels;
  const auto strand = [&](const View& view, int shift, int length) {
    return Strand<T, kChannels>(view, tile.row, channel, tile.first_token + shift, length,
                                p.dilation);
  };
  const auto x = strand(p.x, p.lead(), p.seqlen), gate = strand(p.in_gate, p.lead(), p.seqlen);
  const auto y = strand(p.y, 0, p.out_len), side = strand(side_input<kFusion>(p), 0, p.out_len);

  await_prior_kernels();
  Input<T, kChannels, kGated> inputs[kHalo + kSteps]{};
  Pack<T, kChannels> sides[kSteps]{};
#pragma unroll
  for (int step = -kHalo; step < kSteps; ++step) {
    const bool wanted = step >= 0 || -step < p.width;
    inputs[kHalo + step].x = x.load(step, wanted);
    if constexpr (kGated) inputs[kHalo + step].gate = gate.load(step, wanted);
    if (kFusion != Fusion::kNone && step >= 0) sides[step] = side.load(step);
  }
  const auto tile_masks = load_masks<kSteps>(masks, tile.strand, tile.first_step, p.width);
  const Filter<kTaps, kChannels> filter(p, channel);

  Floats<kChannels> u[kHalo + kSteps];
#pragma unroll
  for (int i = 0; i < kHalo; ++i) u[i] = inputs[i].widen();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const uint32_t mask = tile_masks[step];
    const int newest = kHalo + step;
    u[newest] = inputs[newest].widen();
    Floats<kChannels> z = filter.bias;
#pragma unroll
    for (int lag = kHalo; lag >= 0; --lag) {
      z = multiply_add(filter.taps[lag], keep_if(lag == 0 || counts(mask, lag), u[newest - lag]),
                       z);
    }
    const auto result = finish<kFusion>(p.activation, z, sides[step]);
    y.store(step, masked_output<T>(mask, result), mask != kHeadToken);
  }
}

}  // namespace

bool channel_last_serves(const Conv1dParams& p, const Conv1dGrads& g) {
  for (const View* view : {&p.x, &p.residual, &p.y, &g.dy, &g.dx}) {
    const int64_t step_bytes = view->time_stride * size_of(view->dtype);
    if (step_bytes > INT32_MAX / p.dilation) return false;
  }
  // The most threads that either direction could need.
  const StrandTiling shortest(p, greater(p.seqlen, p.out_len) + p.history() + p.pad_left, 8);
  return p.width <= kMaxShortWidth &&
         round_up(shortest.tiles, 8) <= kMaxGridThreads / round_up(int64_t{p.dim}, kWarp);
}

void channel_last_forward(const Conv1dParams& p, Context& context) {
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    dispatch_taps(p.width, [&](auto taps) {
      dispatch_fusion(p, [&](auto fusion) {
        dispatch_channels<T, kPackBytes / sizeof(T)>(p, {}, [&](auto channels) {
          const StrandTiling tiling(p, p.out_len, kTileSteps<fusion.value>);
          const TapMasks masks = build_tap_masks(p, tiling.phases.value(), context);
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

}  // namespace causal_conv::gpu
