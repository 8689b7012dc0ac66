// Chooses the kernels of a depthwise 1-D call, from its arguments alone. The first family that
// takes the call runs it.
#include "core/backends.h"
#include "core/sequence.h"
#include "gpu/generic/family.cuh"
#include "gpu/short/family.cuh"
#include "gpu/wide/family.cuh"

namespace causal_conv::gpu {
namespace {

using namespace short_filter;

// Up to this length one thread takes a whole sequence, and an update is a single launch.
constexpr int kMaxStepTokens = 8;

// Runs the first of `Families` that takes the call, and says whether one did.
template <class... Families>
bool try_forward(const DepthwiseParams& p, Context& context) {
  return (
      (takes<Families>(p, DepthwiseGrads{}, context) && (Families::forward(p, context), true)) ||
      ...);
}

template <class Family>
bool try_backward(const DepthwiseParams& p, const DepthwiseGrads& g, Context& context) {
  if (!takes<Family>(p, g, context)) return false;
  const PartialSums<float> sums = Family::backward(p, g, generic::prefix_parts(p), context);
  generic::edges_backward(p, g, sums, context);
  sums.reduce(g.dweight, g.dbias, p.channels_per_filter, context);
  return true;
}

}  // namespace

// A state is read and written by one thread, or by launches in turn, so blocks cannot race on it.
void depthwise_forward(const DepthwiseParams& p, Context& context) {
  if (p.dim == 0 || try_forward<Decode>(p, context)) return;
  if (takes<wide::Tiles>(p, DepthwiseGrads{}, context)) {
    if (!is_single_step(p)) wide::Tiles::forward(p, context);
    if (p.states.final && !try_forward<wide::LongStates>(p, context))
      generic::store_states(p, context);
    return;
  }

  const bool stateful = p.states.initial || p.states.final;
  const bool steps = stateful && takes<Step>(p, DepthwiseGrads{}, context);
  if (steps && !p.cu_seqlens && p.seqlen <= kMaxStepTokens)
    return Step::forward(p, p.seqlen, context);
  const bool all_prefix = stateful && !p.cu_seqlens && p.seqlen <= greater(prefix_length(p), 1);
  if (all_prefix ||
      !try_forward<ChannelFirstFlat, ChannelFirst, ChannelFirstAny, ChannelLast>(p, context)) {
    return generic::forward(p, context);
  }
  if (steps) return Step::forward(p, prefix_length(p), context);
  generic::prefix_forward(p, context);
  generic::store_states(p, context);
}

void depthwise_backward(const DepthwiseParams& p, const DepthwiseGrads& g, Context& context) {
  if (p.dim == 0) return;
  if (takes<wide::Tiles>(p, g, context)) return wide::Tiles::backward(p, g, context);
  if (try_backward<ChannelFirst>(p, g, context) || try_backward<ChannelFirstAny>(p, g, context) ||
      try_backward<ChannelLast>(p, g, context)) {
    return;
  }
  generic::backward(p, g, context);
}

}  // namespace causal_conv::gpu
