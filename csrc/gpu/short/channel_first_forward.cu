#include "gpu/short/channel_first.cuh"

namespace causal_conv::gpu::short_filter {
namespace {

constexpr int kThreads = 128;
constexpr int kSteps = 2;
constexpr int kMaxDilation = 4;  // a register is picked at compile time, so each is a kernel

// A warp takes `kSteps` runs of 32 packs, and loads them all before it computes the first.
template <class T, int kTaps, Fusion kFusion, int kDilation, Rows kRows>
__global__ void CC_BOUNDS(kThreads, 1)
    forward_kernel(CC_PARAM DepthwiseParams p, CC_PARAM RowPacking packing,
                   CC_PARAM TapMasks masks) {
  using Window = PackWindow<T, kTaps, kFusion == Fusion::kGate, kDilation>;
  constexpr int kTokens = Window::kTokens;
  constexpr bool kMasked = kRows == Rows::kMasked, kSkewed = kRows == Rows::kSkewed;
  const auto [channel, stretch, exists] =
      packing.job((blockIdx.x * kThreads + threadIdx.x) / kWarp);
  if (!exists) return;

  await_prior_kernels();
  RowPacking::Place places[kSteps];
  std::conditional_t<kSkewed, SkewedWindow<T, kTaps>, Window> windows[kSteps];
  Pack<T, kTokens> sides[kSteps]{};
  [[maybe_unused]] PackMasks<kTokens> pack_masks[kSteps];
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const int index = (stretch * kSteps + step) * kWarp + lane_index();
    const auto place = places[step] = packing.place<kTokens>(channel, index);
    windows[step].load(p, channel, place);
    if constexpr (kMasked) pack_masks[step].load(masks, place, p.seqlen);
    if constexpr (kFusion != Fusion::kNone) {
      const T* side = token_address<T>(side_input(p, kFusion), channel, place);
      sides[step] = sides[step].load_if(place.token < p.seqlen, side);
    }
  }
  const Filter<kTaps, 1> filter(p, channel);

#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const int newest = places[step].token + (kSkewed ? p.lead() : 0);
    const auto u = windows[step].widen(newest, p.seqlen);
    const auto side = sides[step].widen();
    Floats<kTokens> y;
    if constexpr (kMasked) {
      const auto own = pack_masks[step].get(places[step]);
      y = epilogue<Math>(kFusion, p.activation, Window::convolve(filter, own, u), side);
      y = masked_outputs(own, y, side);
    } else {
      y = epilogue<Math>(kFusion, p.activation, Window::convolve(filter, p.width, u), side);
    }
    store_in_row<T>(p.y, channel, places[step], p.out_len, y);
  }
}

}  // namespace

Refusal ChannelFirst::refuse(const DepthwiseParams& p, const DepthwiseGrads& g) {
  if (const Refusal refusal = refuse_filter(p)) return refusal;
  if (p.x.time_stride != 1 || (g.dy && g.dy.time_stride != 1)) return "this layout";
  if (g.dy && p.lead() < 0) return "this padding";
  const bool masked = needs_tap_masks(p, g);
  const bool may_dilate = p.width <= 4 && !p.gated() && !masked && !g.dy;
  if (p.dilation > (may_dilate ? kMaxDilation : 1)) return "this dilation";
  for (const View* view :
       {&p.in_gate, &p.out_gate, &p.residual, &p.y, &g.dx, &g.din_gate, &g.dout_gate}) {
    if (!is_aligned_alike(p, g, *view)) return "this alignment";
  }
  if (is_skewed(p, g) && (p.gated() || p.residual || masked || p.dilation != 1))
    return "this alignment";
  const int64_t packs = int64_t{p.batch} * RowPacking::count_packs(p, g);
  // The warps of a channel are rounded up to those of whole rows, which less than doubles them.
  const bool fits = round_up(packs, 64 * kWarp) <= kMaxGridThreads &&
                    ceil_div(packs, kSteps * kWarp) * 2 * kWarp <= kMaxGridThreads / p.dim;
  return fits ? nullptr : "a tensor this large";
}

void ChannelFirst::forward(const DepthwiseParams& p, Context& context) {
  const Rows rows = rows_of(p, {});
  const TapMasks masks = build_tap_masks(p, {}, 1, context);
  const RowPacking packing(p, {}, kSteps * kWarp);
  const auto run = [&](const char* name, auto kernel) {
    launch(context, name, kernel, packing.grid(kThreads), p, packing, masks);
  };
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    dispatch_taps(p.width, [&](auto taps) {
      if (rows == Rows::kSkewed)
        return run("skewed_forward",
                   forward_kernel<T, taps.value, Fusion::kNone, 1, Rows::kSkewed>);
      dispatch_fusion(p, [&](auto fusion) {
        if (rows == Rows::kMasked)
          return run("masked_forward",
                     forward_kernel<T, taps.value, fusion.value, 1, Rows::kMasked>);
        const auto run_aligned = [&](auto dilation) {
          run("channel_first_forward",
              forward_kernel<T, taps.value, fusion.value, dilation.value, Rows::kPlain>);
        };
        if constexpr (taps.value == 4 && fusion.value != Fusion::kGate) {
          dispatch_value<1, 2, 3, kMaxDilation>(p.dilation, run_aligned);
        } else {
          dispatch_value<1>(p.dilation, run_aligned);
        }
      });
    });
  });
}

}  // namespace causal_conv::gpu::short_filter
