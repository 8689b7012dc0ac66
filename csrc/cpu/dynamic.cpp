// The launchers of dynamic convolution on the CPU.
#include "core/backends.h"
#include "cpu/instruction_set.h"
#include "cpu/launch.h"
#include "cpu/scalar.h"

namespace causal_conv::cpu {
namespace {

// An item is one head, whose filters serve all its channels, `block` of them at a time.
Plan plan_heads(const DynamicParams& p, int length) {
  const bool along_time = prefers_time(p.x, p.channels_per_head, length);
  // The filters of a tile should fill no more than half of the first-level cache.
  const int tile_tokens = round_up(4096 / p.width, along_time ? 64 : 32);
  Plan plan =
      make_plan({p.batch, p.channels_per_head, length, p.width}, along_time, 1, tile_tokens);
  plan.blocks = p.heads;
  plan.filter_size = p.width * round_up<int64_t>(plan.tile_tokens, kLaneGroup) + plan.block;
  return plan;
}

double work(const DynamicParams& p, int64_t tokens) {
  return static_cast<double>(tokens) * p.dim * (p.width + kElementWork);
}

}  // namespace

void dynamic_forward(const DynamicParams& p, Context& context) {
  const Kernels& kernels = kernels_for(p.x.dtype);
  const Plan plan = plan_heads(p, p.seqlen);
  if (!announce(context, kernels, plan, "dynamic_forward")) return;
  launch(context, kernels, plan, plan.items(), work(p, plan.tokens),
         [&](const Share& share) { kernels.dynamic_forward(p, share); });
}

void dynamic_backward(const DynamicParams& p, const DynamicGrads& g, Context& context) {
  const Kernels& kernels = kernels_for(p.x.dtype);
  if (g.dinitial) {
    const Plan columns = plan_heads(p, p.states.initial_len);
    if (announce(context, kernels, columns, "dynamic_initial_gradients")) {
      launch(context, kernels, columns, p.sequences * columns.blocks,
             work(p, int64_t{p.sequences} * columns.length),
             [&](const Share& share) { kernels.dynamic_initial_gradients(p, g, share); });
    }
  }
  const Plan plan = plan_heads(p, p.seqlen);
  if (!announce(context, kernels, plan, "dynamic_backward")) return;
  dispatch_real(p.x.dtype, [&]<class Real>(Tag<Real>) {
    Real* partial_sums = g.dbias ? context.scratch<Real>(plan.spans * p.dim) : nullptr;
    launch(context, kernels, plan, plan.items(), 2 * work(p, plan.tokens),
           [&](const Share& share) { kernels.dynamic_backward(p, g, partial_sums, share); });
    for (int c = 0; g.dbias && c < p.dim; ++c) {
      double sum = 0;
      for (int64_t span = 0; span < plan.spans; ++span) sum += partial_sums[span * p.dim + c];
      store_any<Scalar>(g.dbias, 0, c, 0, sum);
    }
  });
}

}  // namespace causal_conv::cpu
