// Depthwise convolution, backward, for widths over 8. With dz the gradient of the
// pre-activation, u the input after the prologue, and s = t - k * dilation + pad_left:
//
//   du[c, t] = sum_k weight[c, k] * dz[c, s]
//   dweight[c, k] = sum_t u[c, t] * dz[c, s]        dbias[c] = sum_t dz[c, t]
//
// Grid:    as forward, one block for each group of channels and part of the timeline.
// Warp:    correlates a channel's tile of u with its window of dz, and then convolves that window.
//          Its share of dweight stays in registers until the walk ends, as one of the partial sums.
// Memory:  a buffer for each channel, with its reversed filter, the window of dz and the tile of u.
// Why:     both gradients of an input read the same dz. So one pass over dz and u gives them both,
//          and u needs no halo.
#include "gpu/device/partial_sums.cuh"
#include "gpu/wide/family.cuh"
#include "gpu/wide/walk.cuh"

namespace causal_conv::gpu::wide {
namespace {

struct Operands {
  Operand dz, x;
  Operand sinks[2];  // dx, and with gates the gradient of the input gate
};

// The sum of the existing tap `k` places from the newest, for the block's channel `c`.
template <class Config>
CC_DEVICE float& sum_at(const PartialSums<float>& sums, const Walk<Config>& walk, int c, int k) {
  return sums.at(walk.part, sums.taps - 2 - walk.existing_tap(k).quotient, walk.first_channel + c);
}

// Takes the inputs that seq_idx hides from some outputs. Each lane adds them to the sum of one tap
// at a time, and they are then zeroed so that the core leaves them out.
template <class Config>
CC_RARE void take_out_masked_inputs(const DepthwiseParams& p, const Plan& plan,
                                    const PartialSums<float>& sums, int first) {
  using E = typename Config::E;
  const Walk<Config> walk{p, plan};
  const Timeline& timeline = plan.timeline;
  const int count = lesser(Config::kTokens, timeline.positions - first), spacing = walk.spacing();
#pragma unroll 1
  for (int i = 0; i < Config::kWarpChannels && walk.first_channel + walk.own(i) < p.dim; ++i) {
    const int c = walk.own(i);
    const E* window = walk.tile.template buffer<E>(c, 0);
    E* inputs = walk.tile.template buffer<E>(c, plan.inputs_offset);
    const auto read = [](const E* from, int at) {
      return Math::widen(from[padded<Config, E>(at)]);
    };
#pragma unroll 1
    for (int k = lane_index() * spacing; k < p.width; k += kWarp * spacing) {
      float sum = sum_at(sums, walk, c, k);
#pragma unroll 1
      for (int octet = 0; octet < count; octet += kOctet) {
        const uint32_t masked = timeline.octets[(first + octet) / kOctet].masked;
        if (!masked) continue;
#pragma unroll 2
        for (int at = octet; at < octet + kOctet; ++at) {
          const uint32_t is_masked = masked >> (at - octet);
          const uint32_t sees_tap = ~timeline.hidden(first + at, k / 32) >> k % 32;
          if (is_masked & sees_tap & 1)
            sum = Math::fma(read(inputs, at), read(window, at + plan.shift + k), sum);
        }
      }
      sum_at(sums, walk, c, k) = sum;
    }
    sync_warp();
#pragma unroll 1
    for (int at = lane_index(); at < count; at += kWarp) {
      if (timeline.is_masked(first + at)) inputs[padded<Config, E>(at)] = {};
    }
  }
  sync_warp();
}

// Stores the sum of a padded tap, or adds it to what masked inputs have left there.
template <class Config>
CC_DEVICE void keep_sum(const PartialSums<float>& sums, const Walk<Config>& walk, int c,
                        int padded_tap, float sum, bool adds) {
  const int k = padded_tap - walk.plan.shift;
  if (k < 0 || k >= walk.p.width || walk.existing_tap(k).remainder) return;
  float& kept = sum_at(sums, walk, c, k);
  kept = adds ? kept + sum : sum;
}

// Registers keep the sums of a long filter's first section, and the buffer those of the others.
template <class Config>
CC_DEVICE float& later_sum(const Walk<Config>& walk, int padded_tap) {
  return walk.tile.template buffer<float>(0, walk.plan.sums_offset)[padded_tap - kSection];
}

template <class Config>
CC_DEVICE void correlate_later_sections(const Walk<Config>& walk) {
  using E = typename Config::E;
  const Plan& plan = walk.plan;
#pragma unroll 1
  for (int first_tap = kSection; first_tap < plan.taps; first_tap += kSection) {
    const int taps = lesser(plan.taps - first_tap, kSection);
    typename CoreOf<Config>::template Correlation<kSection> correlation;
    correlation.add(walk.tile.template buffer<E>(0, 0) + padded<Config, E>(first_tap),
                    walk.tile.template buffer<E>(0, plan.inputs_offset), taps);
    correlation.finish(taps, [&](int tap, float sum) { later_sum(walk, first_tap + tap) += sum; });
  }
}

template <class Config, int kTaps>
__global__ void CC_BOUNDS(Config::kThreads, Config::kResidentBlocks)
    tile_gradients_kernel(CC_PARAM DepthwiseParams p, CC_PARAM Plan plan,
                          CC_PARAM Operands operands, CC_PARAM PartialSums<float> sums) {
  // Where tensor cores are never chosen, their kernels are left empty: they would double the build.
  if constexpr (!Config::kTensorCores || CC_MMA) {
    using E = typename Config::E;
    constexpr int kTokens = Config::kTokens, kChannels = Config::kWarpChannels;
    constexpr bool kMayGate = !Config::kTensorCores;
    const Walk<Config> walk{p, plan};
    const Tile<Config>& tile = walk.tile;
    typename CoreOf<Config>::template Correlation<kTaps> correlations[kChannels];
    await_prior_kernels();

    // ---- Masked inputs and later sections are added to sums in memory, which start at zero ----
    for (int k = kSection + lane_index(); Config::kLong && k < plan.taps; k += kWarp)
      later_sum(walk, k) = 0;
    const int taps = Config::kLong ? kSection : plan.taps;
    if (plan.timeline.has_masks()) {
      const int spacing = walk.spacing();
#pragma unroll 1
      for (int i = 0; i < kChannels && walk.first_channel + walk.own(i) < p.dim; ++i) {
#pragma unroll 1
        for (int k = lane_index() * spacing; k < p.width; k += kWarp * spacing)
          sum_at(sums, walk, walk.own(i), k) = 0;
      }
    }

    // ---- Walk: prefetch, stage and process each tile ----
    constexpr int kHalo = kTaps < kShortHalo ? kShortHalo : kLongHalo;
    typename Tile<Config>::template Prefetch<kTokens + kHalo> window{};
    typename Tile<Config>::template Prefetch<kTokens> inputs{};
    const auto prefetch = [&](int first) CC_INLINE_LAMBDA {
      tile.prefetch(window, operands.dz, first - plan.back, plan.window);
      tile.prefetch(inputs, operands.x, first, kTokens);
    };
    const auto stage = [&](int first) CC_INLINE_LAMBDA {
      uint32_t left = tile.stage(window, operands.dz, plan.window, 0);
      const uint32_t inputs_left = tile.stage(inputs, operands.x, kTokens, plan.inputs_offset);
      if (!tile.in_any_item(left | inputs_left | window.edges | inputs.edges |
                            (kMayGate && p.gated())))
        return;
      tile.template amend<kMayGate>(window, operands.dz, first - plan.back, plan.window, 0);
      tile.template amend<kMayGate>(inputs, operands.x, first, kTokens, plan.inputs_offset);
#pragma unroll 1  // so that the general way to load is compiled once
      for (int i = 0; i < 2; ++i, left = inputs_left) {
        tile.template stage_rest<kMayGate>(left, i ? operands.x : operands.dz,
                                           i ? first : first - plan.back, i ? kTokens : plan.window,
                                           i ? plan.inputs_offset : 0);
      }
    };
    walk.run(Direction::kBackward, prefetch, stage, [&](int first) CC_INLINE_LAMBDA {
      const bool masked = walk.is_masked(first);
      if (masked) take_out_masked_inputs<Config>(p, plan, sums, first);
#pragma unroll
      for (int i = 0; i < kChannels; ++i) {
        correlations[i].add(tile.template buffer<E>(walk.own(i), 0),
                            tile.template buffer<E>(walk.own(i), plan.inputs_offset), taps);
      }
      if constexpr (Config::kLong) correlate_later_sections(walk);
#pragma unroll 1
      for (int i = 0; i < kChannels; ++i) walk.convolve(walk.own(i), first, masked);
      Config::sync();
#pragma unroll 1
      for (int i = 0; i < (kMayGate && p.gated() ? 2 : 1); ++i)
        tile.template store<Direction::kBackward, kMayGate>(operands.sinks[i], first);
    });

    // ---- Store this part's sums ----
    const bool sums_in_memory = plan.timeline.has_masks();
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      const int c = walk.own(i);
      if (walk.first_channel + c >= p.dim) return;
      correlations[i].finish(
          taps, [&](int tap, float sum) { keep_sum(sums, walk, c, tap, sum, sums_in_memory); });
      for (int k = kSection + lane_index(); Config::kLong && k < plan.taps; k += kWarp)
        keep_sum(sums, walk, c, k, later_sum(walk, k), sums_in_memory);
      const float dbias = correlations[i].total();
      if (lane_index() == 0) sums.at(walk.part, sums.taps - 1, walk.first_channel + c) = dbias;
    }
  }
}

// Launches with the first of the tunings that has room for the filter.
template <class E, const Tuning& kTuning, const Tuning&... kWider>
void launch_backward(const Call& p, const DepthwiseGrads& g, Operands operands, Context& context) {
  if constexpr (sizeof...(kWider) > 0) {
    if (padded_taps(p, Direction::kBackward) > kTuning.taps)
      return launch_backward<E, kWider...>(p, g, operands, context);
  }
  using Config = ConfigOf<E, kTuning>;
  const int factor = Config::kAlongTime && p.width < kShortWalkWidth ? kShortWalkFactor : 1;
  const Plan plan = make_plan<Config>(p, Direction::kBackward, kTuning.blocks * factor, context);
  for (Operand* operand : {&operands.dz, &operands.x, operands.sinks, operands.sinks + 1})
    operand->fit(p, plan.timeline);
  const auto sums =
      PartialSums<float>::allocate(plan.parts.value(), p.existing_taps(), p.dim, context);
  launch(context, Config::kTensorCores ? "wide_tensor_backward" : "wide_register_backward",
         tile_gradients_kernel<Config, (Config::kLong ? kSection : kTuning.taps)>, plan.grid, p,
         plan, operands, sums);
  sums.reduce(g.dweight, g.dbias, p.channels_per_filter, context);
}

template <class E>
auto tensor_core_launcher(const DepthwiseParams& p) {
  return is_along_time(p) ? &launch_backward<E, kAlongSmall, kAlongMid, kAlongLarge, kLongBackward>
                          : &launch_backward<E, kAcrossSmall, kAcrossMid, kAcrossLarge>;
}

}  // namespace

void Tiles::backward(const DepthwiseParams& given, const DepthwiseGrads& g, Context& context) {
  const Call p(given);
  // A gate's product with dy has more bits than tensor cores take. So has an activation's gradient,
  // whose rounding would show in the gradient of an fp32 filter.
  const bool tensor_cores =
      suits_tensor_cores(p, context) && !p.gated() &&
      !(splits_taps(p) && (p.activation != Activation::kNone || p.width > kMaxSplitWidth));
  Operands operands{{g.dy, Operand::kOutputGradient, p.out_gate, p.out_len},
                    {p.x, Operand::kInput, p.in_gate, p.seqlen, p.states.initial},
                    {{g.dx, Operand::kInputGradient, p.in_gate, p.seqlen, g.dinitial, g.dfinal},
                     {g.din_gate, Operand::kInputGradient, p.x, p.seqlen, {}, g.dfinal}}};
  // What needs the pre-activation takes a forward pass of its own. Fused, it would need a second
  // halo as wide as the first.
  if (p.gated()) convolve(p, {g.dout_gate, Operand::kOutGateGradient, g.dy, p.out_len}, context);
  if (p.activation != Activation::kNone) {
    // The pass leaves dz in scratch memory, laid out as the kernels read it.
    const DType dtype = tensor_cores ? p.x.dtype : DType::kFloat;
    const int64_t row = int64_t{p.dim} * p.out_len;
    void* data = context.scratch<char>(p.batch * row * size_of(dtype));
    View& dz = operands.dz;
    dz = is_along_time(p) ? View{data, row, p.out_len, 1, dtype} : View{data, row, 1, p.dim, dtype};
    convolve(p, {dz, Operand::kPreactivationGradient, g.dy, p.out_len}, context);
  }

  const auto launcher =
      !tensor_cores
          ? (is_along_time(p) ? &launch_backward<float, kRegisterAlongBackward, kLongBackward>
                              : &launch_backward<float, kRegisterAcrossBackward>)
      : p.x.dtype == DType::kHalf ? tensor_core_launcher<Half>(p)
                                  : tensor_core_launcher<BFloat16>(p);
  launcher(p, g, operands, context);
}

}  // namespace causal_conv::gpu::wide
