// Depthwise convolution, forward, for widths over 8.
//
//   y[c, t] = epilogue(bias[c] + sum_k weight[c, k] * prologue(x)[c, t + k * dilation - pad_left])
//
// Grid:    one block for each group of channels and part of the timeline, which it walks tile by
//          tile.
// Warp:    convolves a tile of one channel at a time, on tensor cores or by FMA. Under a long
//          filter, several warps share a tile.
// Memory:  a buffer for each channel, with its filter and the tile's window. The window comes
//          through registers, a tile ahead, and is then overwritten by the results.
// Why:     such filters and their halos do not fit a thread's registers, and from about 30 taps on
//          FMAs cannot keep up with memory.
#include "gpu/device/transpose.cuh"
#include "gpu/wide/family.cuh"
#include "gpu/wide/walk.cuh"

namespace causal_conv::gpu::wide {
namespace {

template <class Config>
__global__ void CC_BOUNDS(Config::kThreads, Config::kResidentBlocks)
    convolve_tiles_kernel(CC_PARAM DepthwiseParams p, CC_PARAM Plan plan, CC_PARAM Operand x,
                          CC_PARAM Operand sink) {
  // Where tensor cores are never chosen, their kernels are left empty: they would double the build.
  if constexpr (!Config::kTensorCores || CC_MMA) {
    const Walk<Config> walk{p, plan};
    await_prior_kernels();
    constexpr int kTokens = Config::kTokens;
    constexpr int kPrefetched = kTokens + (Config::kLong ? kTokens : kPrefetchedHalo);
    const Tile<Config>& tile = walk.tile;
    typename Tile<Config>::template Prefetch<kPrefetched> ahead{};
    walk.run(
        Direction::kForward,
        [&](int first)
            CC_INLINE_LAMBDA { tile.prefetch(ahead, x, first - plan.back, plan.window); },
        [&](int first) CC_INLINE_LAMBDA {
          const uint32_t left = tile.stage(ahead, x, plan.window, 0);
          if (!tile.in_any_item(left | ahead.edges | p.gated())) return;
          tile.template amend<true>(ahead, x, first - plan.back, plan.window, 0);
          tile.template stage_rest<true>(left, x, first - plan.back, plan.window, 0);
        },
        [&](int first) {
          const bool masked = walk.is_masked(first);
#pragma unroll 1
          for (int i = 0; i < Config::kWarpChannels; ++i) walk.convolve(walk.own(i), first, masked);
          Config::sync();
          tile.template store<Direction::kForward, true>(sink, first);
        });
  }
}

template <class E, const Tuning& kTuning>
void launch_forward(const Call& p, Operand sink, Context& context) {
  using Config = ConfigOf<E, kTuning>;
  const Plan plan = make_plan<Config>(p, Direction::kForward, kTuning.blocks, context);
  Operand x{p.x, Operand::kInput, p.in_gate, p.seqlen, p.states.initial};
  for (Operand* operand : {&x, &sink}) operand->fit(p, plan.timeline);
  launch(context, Config::kTensorCores ? "wide_tensor_forward" : "wide_register_forward",
         convolve_tiles_kernel<Config>, plan.grid, p, plan, x, sink);
}

template <class E>
void launch_on_tensor_cores(const Call& p, const Operand& sink, Context& context) {
  if (is_long(p)) return launch_forward<E, kLongForward>(p, sink, context);
  if (is_along_time(p)) return launch_forward<E, kTensorAlong>(p, sink, context);
  if (padded_taps(p, Direction::kForward) > (splits_taps(p) ? kMaxAcrossSplitTaps : kMaxAcrossTaps))
    return launch_forward<E, kTensorAcrossWide>(p, sink, context);
  launch_forward<E, kTensorAcross>(p, sink, context);
}

}  // namespace

Refusal Tiles::refuse(const DepthwiseParams& p, const DepthwiseGrads& g) {
  if (p.width <= kMaxShortWidth) return "a width of 8 or less";
  if (!p.x || p.out_len == 0) return "an empty tensor";
  if (p.states.initial.dtype == DType::kDouble || g.dfinal.dtype == DType::kDouble) return "fp64";
  if (p.pad_left < 0 || p.lead() < 0) return "padding that is negative, or wider than the filter";
  // The table of octets knows one length, and a dilated filter must start on its own phase.
  if (p.dilation > 1 && (p.out_len != p.seqlen || p.pad_left % p.dilation))
    return "a dilation with padding that changes the length, or that it does not divide";
  if (greater(p.history(), p.states.initial_len) > kMaxReach)
    return "a history of over 2^20 tokens";
  if (p.batch > max_rows(p)) return "more than 2^30 tokens with their gaps";
  // The most threads that a channel has are those of one AMD wavefront.
  return p.dim <= kMaxGridThreads / 64 ? nullptr : "more channels than one grid covers";
}

void convolve(const Call& p, const Operand& sink, Context& context) {
  if (suits_tensor_cores(p, context) && sink.dtype == p.x.dtype) {
    if (p.x.dtype == DType::kBFloat16) return launch_on_tensor_cores<BFloat16>(p, sink, context);
    return launch_on_tensor_cores<Half>(p, sink, context);
  }
  if (is_long(p)) return launch_forward<float, kRegisterLong>(p, sink, context);
  if (is_along_time(p)) return launch_forward<float, kRegisterAlongForward>(p, sink, context);
  launch_forward<float, kRegisterAcrossForward>(p, sink, context);
}

void Tiles::forward(const DepthwiseParams& given, Context& context) {
  DepthwiseParams p = given;
  Transposer copies(p.batch, Inner::kTime, context);
  if (runs_on_copies(p)) {
    for (View* input : {&p.x, &p.in_gate}) copies.read(*input, p.dim, p.seqlen);
    for (View* side : {&p.out_gate, &p.residual}) copies.read(*side, p.dim, p.out_len);
    copies.write(p.y, p.dim, p.out_len);
  }
  convolve(Call(p), {p.y, Operand::kOutput, side_input(p, fusion_of(p)), p.out_len}, context);
  copies.finish();
}

}  // namespace causal_conv::gpu::wide
