#include "gpu/wide/family.cuh"
#include "gpu/wide/walk.cuh"

namespace causal_conv::gpu::wide {
namespace {

// A team a walk. The window of a tile goes through registers to shared memory, and is replaced
// there by its results.
template <class Team>
__global__ void CC_BOUNDS(Team::kThreads, Team::kBlocks)
    forward_kernel(CC_PARAM DepthwiseParams p, CC_PARAM WidePlan plan, CC_PARAM Source source,
                   CC_PARAM Sink sink) {
  if constexpr (kIsBuilt<Team>) {
    const Walk<Team> walk(p, plan);
    await_prior_kernels();
    typename Tile<Team>::template Prefetch<Team::kTokens + 128> ahead{};
    walk.run(
        Direction::kForward,
        [&](int first) { walk.tile.prefetch(ahead, source, first - plan.back, plan.window); },
        [&](int first) {
          const uint32_t left = walk.tile.stage(ahead, source, plan.window, 0);
          walk.tile.stage_rest(left, source, first - plan.back, plan.window, 0);
          if (p.states.initial)
            Tile<Team>::stage_states(walk.tile, first - plan.back, plan.window, 0);
        },
        [&](int first) {
          const bool masked = walk.is_masked(first);
#pragma unroll 1
          for (int i = 0; i < Team::kWarpChannels; ++i) walk.convolve(walk.own(i), first, masked);
          Team::sync();
          walk.tile.template store<true>(sink, first);
        });
  }
}

template <class Team>
void launch_forward(const DepthwiseParams& p, Sink sink, Context& context) {
  const int teams = Team::kAlongTime ? 1 << 15 : 1 << 12;
  const WidePlan plan = plan_wide<Team>(p, Direction::kForward, teams, context);
  Source source = inputs_of(p);
  const auto views =
      std::initializer_list<View*>{&source.values, &source.factor, &sink.out, &sink.side};
  for_each_launch(p, plan, views, [&](const WidePlan& rows) {
    source.values.fit(p.seqlen, p, plan.timeline, Team::kAlongTime);
    sink.out.fit(p.out_len, p, plan.timeline, Team::kAlongTime);
    launch(context, sizeof(typename Team::E) == 4 ? "wide_register_forward" : "wide_tensor_forward",
           forward_kernel<Team>, plan.grid, p, rows, source, sink);
  });
}

template <class T>
void launch_on_tensor_cores(const DepthwiseParams& p, const Sink& sink, Context& context) {
  if (is_along_time(p)) return launch_forward<Team<T, 1, 1, 28>>(p, sink, context);
  // The rows of wider filters leave room for fewer channels.
  if (padded_taps(p, Direction::kForward) > (splits_taps(p) ? 33 : 145))
    return launch_forward<Team<T, 16, 8, 3>>(p, sink, context);
  launch_forward<Team<T, 32, 8, 3>>(p, sink, context);
}

}  // namespace

Refusal Tiles::refuse(const DepthwiseParams& p, const DepthwiseGrads&) {
  if (p.width <= kMaxShortWidth || p.width > kMaxWideWidth) return "a width outside 9 to 256";
  if (!p.x || p.out_len == 0) return "an empty tensor";
  // Tables of spans know one length, and a dilated filter must start on its own phase.
  const bool regular = p.dilation == 1 || (p.out_len == p.seqlen && p.pad_left % p.dilation == 0);
  if (p.pad_left < 0 || p.lead() < 0 || !regular) return "this padding";
  // States and indices are found by a row's number, so with those the batch takes one launch.
  const int rows = features_of(p) & (kPacking | kStates | kSlotIndices) ? p.batch : 1;
  const bool fits = greater(p.history(), p.states.initial_len) <= kMaxReach &&
                    rows <= max_rows(p) && p.dim <= kMaxGridThreads / 64;
  return fits ? nullptr : "a tensor this large";
}

void wide_convolve(const DepthwiseParams& p, const View& out, Sink::Finish finish, const View& side,
                   Context& context) {
  const Sink sink{{out}, side, finish, p.activation};
  if (suits_tensor_cores(p, context) && sink.out.dtype == p.x.dtype) {
    if (p.x.dtype == DType::kHalf) return launch_on_tensor_cores<Half>(p, sink, context);
    return launch_on_tensor_cores<BFloat16>(p, sink, context);
  }
  if (is_along_time(p)) return launch_forward<Team<float, 1, 1, 20>>(p, sink, context);
  launch_forward<Team<float, 16, 4, 4>>(p, sink, context);
}

void Tiles::forward(const DepthwiseParams& p, Context& context) {
  if (p.gated()) return wide_convolve(p, p.y, Sink::kMultiply, p.out_gate, context);
  wide_convolve(p, p.y, Sink::kActivate, p.residual, context);
}

}  // namespace causal_conv::gpu::wide
