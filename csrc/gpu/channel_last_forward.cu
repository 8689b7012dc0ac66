#include "gpu/channel_last.cuh"
#include "gpu/conv1d_kernels.cuh"

namespace causal_conv::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kPackBytes = 8;

// Short tiles keep more threads resident. Only a long halo, with no fused loads, is worth more.
template <int kTaps, Fusion kFusion>
constexpr int kTileSteps = kTaps > 4 && kFusion == Fusion::kNone ? 16 : 8;

// One thread a tile and a pack of channels. It issues all its loads, then slides the window down
// them. There is no shared memory: the halo that the next tile reads again comes from L2.
template <class T, int kTaps, int kChannels, Fusion kFusion>
__global__ void CC_BOUNDS(kThreads, 1)
    forward_kernel(CC_PARAM Conv1dParams p, CC_PARAM StrandTiling tiling, CC_PARAM Divisor packs,
                   CC_PARAM TapMasks masks) {
  using Values = Floats<kChannels>;
  using Row = Pack<T, kChannels>;
  constexpr int kSteps = kTileSteps<kTaps, kFusion>, kHalo = kTaps - 1;
  constexpr bool kGated = kFusion == Fusion::kGate;
  const auto [index, pack] = packs.divide(blockIdx.x * kThreads + threadIdx.x);
  if (index >= tiling.tiles) return;
  const auto tile = tiling.tile(index, p.dilation);
  const int channel = pack * kChannels, newest = tile.first_token + p.lead();
  const auto strand = [&](const View& view, int token) {
    return Strand<T, kChannels>(view, tile.row, channel, token, p.dilation);
  };
  const auto x = strand(p.x, newest), gate = strand(p.in_gate, newest);
  const auto y = strand(p.y, tile.first_token),
             side = strand(side_input<kFusion>(p), tile.first_token);
  const StepRange readable(newest, p.seqlen, p.dilation, 1 - p.width, kSteps);
  const StepRange writable(tile.first_token, p.out_len, p.dilation, 0, kSteps);
  const auto load_input = [&](int step, bool wanted) {
    Input<T, kChannels, kGated> input{x.load(step, wanted), {}};
    if constexpr (kGated) input.gate = gate.load(step, wanted);
    return input;
  };
  const auto load_side = [&](int step, bool wanted) {
    return kFusion == Fusion::kNone ? Row{} : side.load(step, wanted);
  };

  await_prior_kernels();
  if (p.states.final) admit_next_kernel();
  Input<T, kChannels, kGated> inputs[kHalo + kSteps];
  Row sides[kSteps];
#pragma unroll
  for (int step = -kHalo; step < kSteps; ++step) {
    inputs[kHalo + step] = load_input(step, readable.holds(step));
    if (step >= 0) sides[step] = load_side(step, writable.holds(step));
  }
  const auto tile_masks = load_masks<kSteps>(masks, tile.strand, tile.first_step, p.width);
  const Filter<kTaps, kChannels> filter(p, channel);

  // Tokens whose taps all count: nearly all, so this loop masks nothing but its stores.
  const uint32_t regular = all_taps(p.width) * 0x01010101u;
  Values u[kHalo + kSteps];
#pragma unroll
  for (int step = -kHalo; step < kSteps; ++step) {
    u[kHalo + step] = inputs[kHalo + step].widen();
    if (step < 0) continue;
    Values z = filter.bias;
#pragma unroll
    for (int lag = kHalo; lag >= 0; --lag) {
      z = multiply_add_if(has_tap<kTaps>(p.width, lag), filter.taps[lag], u[kHalo + step - lag], z);
    }
    const bool is_regular = ((tile_masks.words[step / 4] ^ regular) & 0xffu << step % 4 * 8) == 0;
    y.store(step, is_regular & writable.holds(step),
            Row::narrow(finish<kFusion>(p.activation, z, sides[step])));
  }

  if (all_regular(tile_masks, p.width)) return;
  // The few next to a boundary, one at a time. Their inputs are still in L1.
#pragma unroll 1
  for (int step = 0; writable.holds(step); ++step) {
    const uint32_t mask = masks.strand(tile.strand)[tile.first_step + step];
    if (mask == all_taps(p.width) || mask == kHeadToken) continue;
    Values z = filter.bias;
#pragma unroll
    for (int lag = kHalo; lag >= 0; --lag) {
      z = multiply_add(filter.taps[lag],
                       load_input(step - lag, is_live(mask) && counts(mask, lag)).widen(), z);
    }
    y.store(step, true,
            masked_output<T>(mask, finish<kFusion>(p.activation, z, load_side(step, true))));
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
  return has_short_filter(p) &&
         round_up(shortest.tiles, 8) <= kMaxGridThreads / round_up(int64_t{p.dim}, kWarp);
}

void channel_last_forward(const Conv1dParams& p, Context& context) {
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    dispatch_taps(p.width, [&](auto taps) {
      dispatch_fusion(p, [&](auto fusion) {
        dispatch_channels<T, kPackBytes / sizeof(T)>(p, {}, [&](auto channels) {
          const StrandTiling tiling(p, p.out_len, kTileSteps<taps.value, fusion.value>);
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
