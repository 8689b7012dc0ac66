// Depthwise convolution, backward, for widths over 8. With dz the gradient of the
// pre-activation, u the input after the prologue, and s = t - k * dilation + pad_left:
//
//   du[c, t] = sum_k weight[c, k] * dz[c, s]
//   dweight[c, k] = sum_t u[c, t] * dz[c, s]        dbias[c] = sum_t dz[c, t]
//
// Grid:    as forward, one block for each group of channels and part of the timeline.
// Warp:    correlates a channel's tile of u with its window of dz, and then convolves that window.
//          Its share of dweight stays in registers until the walk ends, as one of the partial sums.
//          Under a long filter the warps share out the taps, whose sums stay in the buffer.
// Memory:  a buffer for each channel, with its reversed filter, the window of dz and the tile of u.
// Why:     both gradients of an input read the same dz. So one pass over dz and u gives them both,
//          and u needs no halo.
#include "gpu/device/partial_sums.cuh"
#include "gpu/device/transpose.cuh"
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

// Takes the inputs that seq_idx hides from some outputs. Each thread adds them to the sum of one
// tap at a time, and they are then zeroed so that the core leaves them out.
template <class Config>
CC_RARE void take_out_masked_inputs(const DepthwiseParams& p, const Plan& plan,
                                    const PartialSums<float>& sums, int first) {
  using E = typename Config::E;
  const Walk<Config> walk{p, plan};
  const Timeline& timeline = plan.timeline;
  const int count = lesser(Config::kTokens, timeline.positions - first), spacing = walk.spacing();
  const int thread = Config::channel_thread();
#pragma unroll 1
  for (int i = 0; i < Config::kWarpChannels && walk.first_channel + walk.own(i) < p.dim; ++i) {
    const int c = walk.own(i);
    const E* window = walk.tile.template buffer<E>(c, 0);
    E* inputs = walk.tile.template buffer<E>(c, plan.inputs_offset);
    const auto read = [](const E* from, int at) {
      return Math::widen(from[padded<Config, E>(at)]);
    };
#pragma unroll 1
    for (int k = thread * spacing; k < p.width; k += Config::kChannelThreads * spacing) {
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
    Config::sync_channel();
#pragma unroll 1
    for (int at = thread; at < count; at += Config::kChannelThreads) {
      if (timeline.is_masked(first + at)) inputs[padded<Config, E>(at)] = {};
    }
  }
  Config::sync_channel();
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

// The sums of one channel under a long filter. They are in the buffer, and each warp has its own
// half sections of them. The members are those of a core's Correlation.
template <class Config>
class LongCorrelation {
  using E = typename Config::E;

 public:
  CC_DEVICE void start(const Walk<Config>& walk) {
    walk_ = &walk, sums_ = walk.tile.template buffer<float>(0, walk.plan.sums_offset);
    for (int k = threadIdx.x; k < round_up(walk.plan.taps, kHalfSection); k += Config::kThreads)
      sums_[k] = 0;
  }

  CC_DEVICE void add(const E* window, const E* inputs, int taps) {
    constexpr int kShare = Config::kWarpTokens;
    const Stripes stripes = walk_->stripes();
#pragma unroll 1
    for (int first = shuffle(Config::channel_warp(), 0) * kHalfSection; first < taps;
         first += Config::kChannelWarps * kHalfSection) {
      typename CoreOf<Config>::template Correlation<kHalfSection> correlation;
      bool is_empty = true;
#pragma unroll 1
      for (int start = 0; start < Config::kTokens; start += kShare) {
        // The first taps also add up the window for the bias, whether or not there are inputs.
        if (first > 0 && !stripes.any(walk_->plan.back + start, kShare)) continue;
        if (!stripes.any(start + first, kShare + kHalfSection - 1)) continue;
        correlation.add(window + padded<Config, E>(start + first),
                        inputs + padded<Config, E>(start), kHalfSection);
        is_empty = false;
      }
      if (is_empty) continue;
      correlation.finish(kHalfSection, [&](int tap, float sum) { sums_[first + tap] += sum; });
      if (first == 0) total_ += correlation.total();
    }
  }

  template <class Keep>
  CC_DEVICE void finish(int taps, Keep keep) const {
    for (int k = threadIdx.x; k < taps; k += Config::kThreads) keep(k, sums_[k]);
  }

  CC_DEVICE float total() const { return total_; }  // in the first warp

 private:
  const Walk<Config>* walk_;
  float* sums_;
  float total_ = 0;
};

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
    std::conditional_t<Config::kLong, LongCorrelation<Config>,
                       typename CoreOf<Config>::template Correlation<kTaps>>
        correlations[kChannels];
    if constexpr (Config::kLong) correlations[0].start(walk);
    await_prior_kernels();

    // ---- Masked inputs are added to sums in memory, which start at zero ----
    const int taps = plan.taps, thread = Config::channel_thread();
    if (plan.timeline.has_masks()) {
      const int spacing = walk.spacing();
#pragma unroll 1
      for (int i = 0; i < kChannels && walk.first_channel + walk.own(i) < p.dim; ++i) {
#pragma unroll 1
        for (int k = thread * spacing; k < p.width; k += Config::kChannelThreads * spacing)
          sum_at(sums, walk, walk.own(i), k) = 0;
      }
    }

    // ---- Walk: prefetch, stage and process each tile ----
    constexpr int kHalo = Config::kLong ? kTokens : kTaps < kShortHalo ? kShortHalo : kLongHalo;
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
      const float dbias = correlations[i].total();
      if (thread == 0) sums.at(walk.part, sums.taps - 1, walk.first_channel + c) = dbias;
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
         tile_gradients_kernel<Config, kTuning.taps>, plan.grid, p, plan, operands, sums);
  sums.reduce(g.dweight, g.dbias, p.channels_per_filter, context);
}

template <class E>
auto tensor_core_launcher(const DepthwiseParams& p) {
  return is_along_time(p) ? &launch_backward<E, kAlongSmall, kAlongMid, kAlongLarge, kLongBackward>
                          : &launch_backward<E, kAcrossSmall, kAcrossMid, kAcrossLarge>;
}

}  // namespace

void Tiles::backward(const DepthwiseParams& given, const DepthwiseGrads& given_grads,
                     Context& context) {
  DepthwiseParams moved = given;
  DepthwiseGrads g = given_grads;
  Transposer copies(given.batch, Inner::kTime, context);
  if (runs_on_copies(given)) {
    for (View* input : {&moved.x, &moved.in_gate}) copies.read(*input, given.dim, given.seqlen);
    for (View* input : {&g.dy, &moved.out_gate}) copies.read(*input, given.dim, given.out_len);
    for (View* output : {&g.dx, &g.din_gate, &g.dout_gate})
      copies.write(*output, given.dim, given.seqlen);
  }
  const Call p(moved);
  // A gate's product with dy has more bits than tensor cores take. So has an activation's gradient,
  // whose rounding would show in the gradient of an fp32 filter.
  const bool tensor_cores = suits_tensor_cores(p, context) && !p.gated() &&
                            !(splits_taps(p) && p.activation != Activation::kNone);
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
          ? (is_along_time(p) ? &launch_backward<float, kRegisterAlongBackward, kRegisterLong>
                              : &launch_backward<float, kRegisterAcrossBackward>)
      : p.x.dtype == DType::kBFloat16 ? tensor_core_launcher<BFloat16>(p)
                                      : tensor_core_launcher<Half>(p);
  launcher(p, g, operands, context);
  copies.finish();
}

}  // namespace causal_conv::gpu::wide
