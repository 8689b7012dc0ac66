#include "core/depthwise_formula.h"
#include "gpu/device/partial_sums.cuh"
#include "gpu/wide/family.cuh"
#include "gpu/wide/walk.cuh"

namespace causal_conv::gpu::wide {
namespace {

struct Operands {
  Source dz, inputs;
  Sink sinks[2];  // dx, and with gates the gradient of the one before the filter
  View dfinal, dinitial;
};

// The sum of the `k`-th tap from the newest, for the team's channel `c`. The bias is tap -1.
template <class Team>
CC_DEVICE float& sum_at(const PartialSums<float>& sums, const Walk<Team>& walk, int c, int k) {
  return sums.at(walk.part, sums.taps - 2 - k, walk.first_channel + c);
}

// Inputs that seq_idx hides from some outputs go straight into the sums, a lane a tap, and are
// then zeroed so that the core leaves them out.
template <class Team>
CC_RARE void take_out_masked_inputs(const DepthwiseParams& p, const WidePlan& plan,
                                    const PartialSums<float>& sums, int first) {
  using E = typename Team::E;
  const Walk<Team> walk(p, plan);
  const Timeline& timeline = plan.timeline;
  const int count = lesser(Team::kTokens, timeline.positions - first);
#pragma unroll 1
  for (int i = 0; i < Team::kWarpChannels && walk.first_channel + walk.own(i) < p.dim; ++i) {
    const int c = walk.own(i);
    const E* window = walk.tile.template row<E>(c, 0);
    E* inputs = walk.tile.template row<E>(c, plan.inputs_offset);
    const auto read = [](const E* row, int at) {
      return Math::widen(row[Team::template slot<E>(at)]);
    };
#pragma unroll 1
    for (int k = lane_index(); k < p.width; k += kWarp) {
      float sum = sum_at(sums, walk, c, k);
#pragma unroll 1
      for (int span = 0; span < count; span += Span::kLength) {
        const uint32_t masked = timeline.spans[(first + span) / Span::kLength].masked;
        if (!masked) continue;
#pragma unroll 2
        for (int at = span; at < span + Span::kLength; ++at) {
          if ((masked >> (at - span) & ~timeline.hidden(first + at, k / 32) >> k % 32) & 1)
            sum = Math::fma(read(inputs, at), read(window, at + plan.shift + k), sum);
        }
      }
      sum_at(sums, walk, c, k) = sum;
    }
    sync_warp();
#pragma unroll 1
    for (int at = lane_index(); at < count; at += kWarp) {
      if (timeline.is_masked(first + at)) inputs[Team::template slot<E>(at)] = {};
    }
  }
  sync_warp();
}

// Adds the final states' gradients to the results, and stores those that fall in a gap.
template <class Team>
CC_RARE void exchange_with_states(const DepthwiseParams& p, const WidePlan& plan,
                                  const Operands& operands, int first) {
  const Walk<Team> walk(p, plan);
  const Formula<Math, float> formula{p};
  walk.tile.for_each_near_state(first, Team::kTokens, [&](const Sequence& s, int c, int at, int t) {
    float& du = walk.tile.template row<float>(c, 0)[Team::template slot<float>(at)];
    const int channel = walk.first_channel + c;
    const int64_t final = int64_t{t} - s.end + p.states.final_len;
    const int64_t initial = int64_t{t} - s.begin + p.states.initial_len;
    if (operands.dfinal && t < s.end && final >= 0 && survives(p, s, t))
      du += formula.load(operands.dfinal, s.index, channel, final);
    if (t < s.begin && initial >= 0)
      formula.store(operands.dinitial, s.index, channel, initial, du);
  });
  Team::sync();
}

// A team a walk, as forward, but the window holds the gradients dz of the outputs. An input's
// share of every tap lies in the window that its own gradient needs, so inputs have no halo. The
// filter gradient stays in registers to the end of the walk, which is one part of the sums.
template <class Team, int kMaxTaps>
class BackwardWalk {
  using E = typename Team::E;
  static constexpr int kTokens = Team::kTokens;

 public:
  CC_DEVICE BackwardWalk(const DepthwiseParams& p, const WidePlan& plan, const Operands& operands,
                         const PartialSums<float>& sums)
      : p_(p), plan_(plan), operands_(operands), sums_(sums), walk_(p, plan) {}

  CC_DEVICE void run() {
    await_prior_kernels();
    if (plan_.timeline.hidden_taps) clear_sums();
    const Tile<Team>& tile = walk_.tile;
    typename Tile<Team>::template Prefetch<kTokens + (kMaxTaps < 64 ? 64 : 128)> window{};
    typename Tile<Team>::template Prefetch<kTokens> inputs{};
    walk_.run(
        Direction::kBackward,
        [&](int first) {
          tile.prefetch(window, operands_.dz, first - plan_.back, plan_.window);
          tile.prefetch(inputs, operands_.inputs, first, kTokens);
        },
        [&](int first) {
          uint32_t left = tile.stage(window, operands_.dz, plan_.window, 0);
          const uint32_t inputs_left =
              tile.stage(inputs, operands_.inputs, kTokens, plan_.inputs_offset);
#pragma unroll 1  // so that the general way to load is compiled once
          for (int i = 0; i < 2 && (left | inputs_left); ++i, left = inputs_left) {
            tile.stage_rest(left, i ? operands_.inputs : operands_.dz,
                            i ? first : first - plan_.back, i ? kTokens : plan_.window,
                            i ? plan_.inputs_offset : 0);
          }
          if (p_.states.initial)
            Tile<Team>::stage_states(tile, first, kTokens, plan_.inputs_offset);
        },
        [&](int first) { process(first); });
    store_sums();
  }

 private:
  CC_DEVICE void process(int first) {
    const Tile<Team>& tile = walk_.tile;
    const bool masked = walk_.is_masked(first);
    if (masked) take_out_masked_inputs<Team>(p_, plan_, sums_, first);
#pragma unroll
    for (int i = 0; i < Team::kWarpChannels; ++i) {
      const int c = walk_.own(i);
      correlations_[i].add(tile.template row<E>(c, 0), tile.template row<E>(c, plan_.inputs_offset),
                           plan_.taps);
    }
#pragma unroll 1
    for (int i = 0; i < Team::kWarpChannels; ++i) walk_.convolve(walk_.own(i), first, masked);
    Team::sync();
    if (operands_.dfinal || operands_.dinitial)
      exchange_with_states<Team>(p_, plan_, operands_, first);
#pragma unroll 1
    for (int i = 0; i < (sizeof(E) == 4 && p_.gated() ? 2 : 1); ++i)
      tile.template store<false>(operands_.sinks[i], first);
  }

  CC_DEVICE void clear_sums() const {
#pragma unroll 1
    for (int i = 0; i < Team::kWarpChannels && walk_.first_channel + walk_.own(i) < p_.dim; ++i) {
#pragma unroll 1
      for (int k = lane_index(); k < p_.width; k += kWarp)
        sum_at(sums_, walk_, walk_.own(i), k) = 0;
    }
  }

  CC_DEVICE void store_sums() const {
#pragma unroll
    for (int i = 0; i < Team::kWarpChannels; ++i) {
      const int c = walk_.own(i);
      if (walk_.first_channel + c >= p_.dim) return;
      correlations_[i].finish(plan_.taps, [&](int padded, float sum) {
        const int k = padded - plan_.shift;
        if (k < 0 || k >= p_.width) return;
        float& kept = sum_at(sums_, walk_, c, k);
        kept = plan_.timeline.hidden_taps ? kept + sum : sum;
      });
      const float dbias = correlations_[i].total();
      if (lane_index() == 0) sum_at(sums_, walk_, c, -1) = dbias;
    }
  }

  const DepthwiseParams& p_;
  const WidePlan& plan_;
  const Operands& operands_;
  const PartialSums<float>& sums_;
  const Walk<Team> walk_;
  typename Core<Team>::template Correlation<kMaxTaps> correlations_[Team::kWarpChannels];
};

template <class Team, int kMaxTaps>
__global__ void CC_BOUNDS(Team::kThreads, Team::kBlocks)
    backward_kernel(CC_PARAM DepthwiseParams p, CC_PARAM WidePlan plan, CC_PARAM Operands operands,
                    CC_PARAM PartialSums<float> sums) {
  if constexpr (kIsBuilt<Team>) BackwardWalk<Team, kMaxTaps>(p, plan, operands, sums).run();
}

template <class Team, int kMaxTaps>
PartialSums<float> launch_backward(const DepthwiseParams& p, Operands operands, Context& context) {
  // A walk ends by adding up and storing its taps, so wider filters take longer walks.
  const int teams = Team::kAlongTime                ? (p.width < 48 ? 1 << 14 : 1 << 12)
                    : sizeof(typename Team::E) == 4 ? 768
                                                    : 256;
  const WidePlan plan = plan_wide<Team>(p, Direction::kBackward, teams, context);
  const int64_t parts = plan.parts.value() * ceil_div(int64_t{p.batch}, plan.rows);
  const auto sums = PartialSums<float>::allocate(parts, p.width, p.dim, context);
  auto& [dz, inputs, sinks, dfinal, dinitial] = operands;
  const auto views =
      std::initializer_list<View*>{&dz.values,    &dz.factor,     &inputs.values, &inputs.factor,
                                   &sinks[0].out, &sinks[0].side, &sinks[1].out,  &sinks[1].side};
  PartialSums<float> own = sums;
  for_each_launch(p, plan, views, [&](const WidePlan& rows) {
    operands.dz.values.fit(p.out_len, p, plan.timeline, Team::kAlongTime);
    for (TiledView* view :
         {&operands.inputs.values, &operands.sinks[0].out, &operands.sinks[1].out})
      view->fit(p.seqlen, p, plan.timeline, Team::kAlongTime);
    launch(context,
           sizeof(typename Team::E) == 4 ? "wide_register_backward" : "wide_tensor_backward",
           backward_kernel<Team, kMaxTaps>, plan.grid, p, rows, operands, own);
    own.data += int64_t{plan.parts.value()} * sums.taps * sums.dim;
  });
  return sums;
}

// The classes of width differ in the registers that the filter gradient takes.
template <class T>
PartialSums<float> launch_on_tensor_cores(const DepthwiseParams& p, Operands operands,
                                          Context& context) {
  const int taps = padded_taps(p, Direction::kBackward);
  if (is_along_time(p)) {
    if (taps <= 41) return launch_backward<Team<T, 1, 1, 20>, 41>(p, operands, context);
    if (taps <= 137) return launch_backward<Team<T, 1, 1, 16>, 137>(p, operands, context);
    return launch_backward<Team<T, 1, 1, 12>, kMaxWideTaps>(p, operands, context);
  }
  if (taps <= 73) return launch_backward<Team<T, 16, 8, 2>, 73>(p, operands, context);
  if (taps <= 137) return launch_backward<Team<T, 16, 16, 1>, 137>(p, operands, context);
  return launch_backward<Team<T, 16, 16, 1>, kMaxWideTaps>(p, operands, context);
}

// Memory for a tensor like the output, laid out as the kernels read it.
View scratch_like_output(const DepthwiseParams& p, DType dtype, Context& context) {
  const int64_t row = int64_t{p.dim} * p.out_len;
  void* data = context.scratch<char>(p.batch * row * size_of(dtype));
  return is_along_time(p) ? View{data, row, p.out_len, 1, dtype} : View{data, row, 1, p.dim, dtype};
}

}  // namespace

void Tiles::backward(const DepthwiseParams& p, const DepthwiseGrads& g, Context& context) {
  // A gate's product with dy has more bits than tensor cores take. So has an activation's gradient,
  // whose rounding would show in the gradient of an fp32 filter.
  const bool tensor_cores = suits_tensor_cores(p, context) && !p.gated() &&
                            !(splits_taps(p) && p.activation != Activation::kNone);
  const auto gradient = [&](const View& out, const View& factor) {
    return Sink{{out}, factor, Sink::kMultiply, Activation::kNone};
  };
  Operands operands{{{g.dy}, p.out_gate, DType::kFloat},
                    inputs_of(p),
                    {gradient(g.dx, p.in_gate), gradient(g.din_gate, p.x)},
                    g.dfinal,
                    g.dinitial};
  // What needs the pre-activation takes a forward pass of its own. Fused, it would need a second
  // halo as wide as the first.
  if (p.gated()) wide_convolve(p, g.dout_gate, Sink::kMultiply, g.dy, context);
  if (p.activation != Activation::kNone) {
    View& dz = operands.dz.values;
    dz = scratch_like_output(p, tensor_cores ? p.x.dtype : DType::kFloat, context);
    wide_convolve(p, dz, Sink::kSlope, g.dy, context);
  }

  const auto launcher =
      !tensor_cores ? (is_along_time(p) ? launch_backward<Team<float, 1, 1, 16>, kMaxWideTaps>
                                        : launch_backward<Team<float, 8, 4, 3>, kMaxWideTaps>)
      : p.x.dtype == DType::kHalf ? launch_on_tensor_cores<Half>
                                  : launch_on_tensor_cores<BFloat16>;
  launcher(p, operands, context).reduce(g.dweight, g.dbias, p.channels_per_filter, context);
}

}  // namespace causal_conv::gpu::wide
