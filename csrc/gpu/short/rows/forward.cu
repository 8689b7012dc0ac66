// Convolution of channel-first input, forward, for widths up to 8 without dilation:
//
//   y[c, t] = epilogue(bias[c] + sum_lag tap[c, lag] * u[c, t - lag])
//
// Grid:    a warp for each segment of 64 packs of one channel. A pack is 16 aligned bytes of y.
// Thread:  loads its two packs and the inputs just before each, then computes them in registers.
// Memory:  no shared memory. The halo comes from L1, where the neighbouring lane's load put it.
// Why:     every access is 16 bytes wide, wherever a row starts and however long it is.
#include "gpu/short/rows/row.cuh"

namespace causal_conv::gpu::short_filter {
namespace {

constexpr int kThreads = 128;
constexpr int kSteps = 2;  // packs a thread

template <class T, int kTaps, Fusion kFusion, bool kMasked>
__global__ void CC_BOUNDS(kThreads, 1)
    channel_first_forward_kernel(CC_PARAM DepthwiseParams p, CC_PARAM PackGrid packs,
                                 CC_PARAM TapMasks masks) {
  using Window = PackWindow<T, kTaps>;
  constexpr int kTokens = Window::kTokens;
  const auto [channel, segment, exists] = packs.job((blockIdx.x * kThreads + threadIdx.x) / kWarp);
  if (!exists) return;

  await_prior_kernels();
  PackGrid::Position positions[kSteps];
  Window windows[kSteps];
  Pack<T, kTokens> residuals[kSteps]{};
  [[maybe_unused]] PackMasks<kTokens> pack_masks[kSteps];
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const int index = (segment * kSteps + step) * kWarp + lane_index();
    const auto position = positions[step] = packs.position<kTokens>(channel, index);
    windows[step].load(p, channel, position);
    if constexpr (kMasked) pack_masks[step].load(masks, position, p.seqlen);
    if constexpr (kFusion != Fusion::kNone) {
      const T* residual = token_address<T>(p.residual, channel, position);
      residuals[step] = residuals[step].load_if(position.token < p.seqlen, residual);
    }
  }
  const Filter<kTaps, 1> filter(p, channel);

#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const auto u = windows[step].widen(positions[step].token, p.seqlen);
    const auto residual = residuals[step].widen();
    Floats<kTokens> y;
    if constexpr (kMasked) {
      const auto own = pack_masks[step].get(positions[step]);
      y = epilogue<Math>(kFusion, p.activation, Window::convolve(filter, own, u), residual);
      y = masked_outputs(own, y, residual);
    } else {
      y = epilogue<Math>(kFusion, p.activation, Window::convolve(filter, p.width, u), residual);
    }
    store_in_row(token_address<T>(p.y, channel, positions[step]), positions[step], p.seqlen, y);
  }
}

}  // namespace

Refusal ChannelFirst::refuse(const DepthwiseParams& p, const DepthwiseGrads& g) {
  if (const Refusal refusal = refuse_filter(p)) return refusal;
  if (!lies_along_time(p, g)) return "this layout";
  if (!packs_line_up(p, g)) return "this alignment";
  // No model has such calls, and their kernels would take long to build.
  if (p.width > 4 && (p.residual || needs_tap_masks(p, g)))
    return "over 4 taps with a residual, packing or states";
  const auto rows_are_near = [](const View& view) { return view.batch_stride <= kMaxStride; };
  if (is_backward(g) && !all_token_views(p, g, rows_are_near)) return "a stride this large";
  const int64_t packs = int64_t{p.batch} * PackGrid::count_packs(p, g);
  // The warps of a channel are rounded up to those of whole rows, which less than doubles them.
  const bool fits = round_up(packs, 64 * kWarp) <= kMaxGridThreads &&
                    ceil_div(packs, kSteps * kWarp) * 2 * kWarp <= kMaxGridThreads / p.dim;
  return fits ? nullptr : "a tensor this large";
}

void ChannelFirst::forward(const DepthwiseParams& p, Context& context) {
  const TapMasks masks = build_tap_masks(p, {}, 1, context);
  const PackGrid packs(p, {}, kSteps * kWarp);
  const auto run = [&](auto kernel) {
    launch(context, masks.data ? "channel_first_forward[masked]" : "channel_first_forward", kernel,
           packs.grid(kThreads), p, packs, masks);
  };
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    if (p.width > 4) return run(channel_first_forward_kernel<T, 8, Fusion::kNone, false>);
    dispatch_value<Fusion::kNone, Fusion::kResidual>(fusion_of(p), [&](auto fusion) {
      run(masks.data ? channel_first_forward_kernel<T, 4, fusion.value, true>
                     : channel_first_forward_kernel<T, 4, fusion.value, false>);
    });
  });
}

}  // namespace causal_conv::gpu::short_filter
