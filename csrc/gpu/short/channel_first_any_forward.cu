// Convolution of the channel-first rows that channel_first_forward.cu does not take, forward: most
// dilations, and fused or masked tensors that are not aligned alike. The formula is the same.
//
// Grid:    a warp for each segment of 64 packs of one row. A pack is 16 aligned bytes of y.
// Thread:  cuts each tap's inputs out of the two aligned vectors that hold them. Packs at a row's
//          ends or next to a boundary are left to a last loop, with a token for each lane.
// Memory:  no shared memory. All but the first tap read from L1.
// Why:     a tap may lie at any distance, and accesses still stay 16 bytes wide.
#include "gpu/device/unaligned_pack.cuh"
#include "gpu/short/tap_masks.cuh"

namespace causal_conv::gpu::short_filter {
namespace {

constexpr int kThreads = 128;
constexpr int kSteps = 2;  // packs a thread

template <class T, int kTaps, Fusion kFusion>
__global__ void CC_BOUNDS(kThreads, 1)
    channel_first_any_forward_kernel(CC_PARAM DepthwiseParams p, CC_PARAM Divisor warps_per_row,
                                     CC_PARAM Divisor channels, CC_PARAM TapMasks masks) {
  constexpr int kTokens = kVectorElements<T>, kRun = kWarp * kTokens;
  using Unaligned = UnalignedPack<T, kTokens>;
  constexpr bool kGated = kFusion == Fusion::kGate, kFused = kFusion != Fusion::kNone;
  const int lane = lane_index();
  const auto [channel_row, segment] =
      warps_per_row.divide((blockIdx.x * kThreads + threadIdx.x) / kWarp);
  const auto [row, channel] = channels.divide(channel_row);
  if (row >= p.batch) return;
  T* y = element<T>(p.y, row, channel);
  const T* side = element<T>(side_input(p, kFusion), row, channel);
  const T* x = element<T>(p.x, row, channel) + p.lead();  // indexed by output, at the newest tap
  const T* gate = element<T>(p.in_gate, row, channel) + p.lead();
  const uint8_t* row_masks = masks.data ? masks.of(row) : nullptr;
  const int first = segment * kSteps * kRun - skew_of(y);

  const int inner_begin = p.pad_left + kTokens;
  const int inner_end = lesser(p.out_len, p.seqlen - p.lead()) - kTokens;

  await_prior_kernels();
  // A pack is whole if all its taps count and all its loads stay in the row.
  bool whole[kSteps];
  Unaligned sides[kSteps];
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const int t = first + step * kRun + lane * kTokens;
    whole[step] = t >= inner_begin && t + kTokens <= inner_end;
    if (row_masks && whole[step]) {
#pragma unroll
      for (int i = 0; i < kTokens; ++i) whole[step] &= row_masks[t + i] == all_taps(p.width);
    }
    if constexpr (kFused) sides[step] = Unaligned::load_if(whole[step], side + t);
  }
  const Filter<kTaps, 1> filter(p, channel);

  Floats<kTokens> z[kSteps];
#pragma unroll
  for (auto& sums : z) sums = splat<kTokens>(filter.bias[0]);
#pragma unroll
  for (int lag = kTaps - 1; lag >= 0; --lag) {
    if (!has_tap<kTaps>(p.width, lag)) continue;
    Unaligned inputs[kSteps], gates[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int from = first + lane * kTokens - lag * p.dilation;
      inputs[step] = Unaligned::load_if(whole[step], x + from + step * kRun);
      if constexpr (kGated)
        gates[step] = Unaligned::load_if(whole[step], gate + from + step * kRun);
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const Input<T, kTokens, kGated> input{inputs[step].get(), gates[step].get()};
      z[step] = Math::fma(splat<kTokens>(filter.taps[lag][0]), input.widen(), z[step]);
    }
  }
  uint32_t unfinished = 0;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const auto result = epilogue<Math>(kFusion, p.activation, z[step], sides[step].get().widen());
    Pack<T, kTokens>::narrow(result).store_if(whole[step],
                                              y + first + step * kRun + lane * kTokens);
    unfinished |= uint32_t{!whole[step]} << step;
  }

  // ---- The warp shares out the packs that were not whole, a token to each lane ----
  if (!row_masks && first >= inner_begin && first + kSteps * kRun <= inner_end) return;
#pragma unroll 1
  for (int offset = lane; offset < kSteps * kRun; offset += kWarp) {
    const int t = first + offset, start = t - lane;
    if (start >= p.out_len) break;
    if (!row_masks && start >= inner_begin && start + kWarp <= inner_end) continue;
    const bool ours = shuffle(unfinished, offset / kTokens % kWarp) >> offset / kRun & 1;
    if (!ours || t < 0 || t >= p.out_len) continue;
    const uint32_t mask = row_masks ? row_masks[t] : all_taps(p.width);
    Floats<1> sum = filter.bias;
#pragma unroll
    for (int lag = kTaps - 1; lag >= 0; --lag) {
      const int from = t - lag * p.dilation;
      const bool wanted = is_live(mask) && counts(mask, lag) &&
                          static_cast<unsigned>(from + p.lead()) < static_cast<unsigned>(p.seqlen);
      const auto input = Input<T, 1, kGated>::load_if(wanted, x + from, gate + from);
      sum = Math::fma(filter.taps[lag], input.widen(), sum);
    }
    const auto result =
        epilogue<Math>(kFusion, p.activation, sum, Pack<T, 1>::load_if(kFused, side + t).widen());
    masked_output<T>(mask, result).store_if(mask != kPrefixToken, y + t);
  }
}

}  // namespace

void ChannelFirstAny::forward(const DepthwiseParams& p, Context& context) {
  const TapMasks masks = build_tap_masks(p, {}, 1, context);
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    constexpr int kTokens = kVectorElements<T>;
    const bool aligned =
        is_aligned(p.y.data, 16) && (p.y.batch_stride | p.y.channel_stride) % kTokens == 0;
    const Divisor warps_per_row(
        ceil_div(p.out_len + (aligned ? 0 : kTokens - 1), kSteps * kWarp * kTokens));
    const Grid grid{ceil_div(int64_t{p.batch} * p.dim * warps_per_row.value(), kThreads / kWarp),
                    kThreads};
    dispatch_taps(p.width, [&](auto taps) {
      dispatch_fusion(p, [&](auto fusion) {
        launch(context, "channel_first_any_forward",
               channel_first_any_forward_kernel<T, taps.value, fusion.value>, grid, p,
               warps_per_row, Divisor(p.dim), masks);
      });
    });
  });
}

}  // namespace causal_conv::gpu::short_filter
