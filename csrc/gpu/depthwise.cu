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

// The update kernel's lanes lie along the channels. On rows along time, from this many elements on,
// the channel-first kernels are worth their extra launches.
constexpr int64_t kLargeAlongTime = 1 << 18;

bool is_large_along_time(const DepthwiseParams& p) {
  return p.x.time_stride == 1 && p.seqlen > greater(p.history(), kMaxShortWidth) &&
         int64_t{p.batch} * p.dim >= kLargeAlongTime / p.seqlen;
}

// On rows shorter than a pack, a thread for each row beats the kernels whose lanes lie along time.
bool has_tiny_rows(const DepthwiseParams& p) { return p.seqlen < 8 && p.dim >= kWarp; }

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
  const PartialSums<float> sums = Family::backward(p, g, edge_parts(p, g), context);
  edges_backward(p, g, sums, context);
  sums.reduce(g.dweight, g.dbias, p.channels_per_filter, context);
  return true;
}

}  // namespace

// A state is read and written by one thread, or by launches in turn, so blocks cannot race on it.
void depthwise_forward(const DepthwiseParams& p, Context& context) {
  if (p.dim == 0 || try_forward<Decode, wide::Steps>(p, context)) return;
  if (!is_single_step(p) && try_forward<wide::Tiles>(p, context)) {
    if (p.states.final && !try_forward<wide::FinalStates>(p, context))
      generic::edges_forward(p, 0, context);
    return;
  }

  const bool stateful = p.states.initial || p.states.final;
  // These two need a second launch for final states, so small calls are left to the update kernel.
  if (p.states.initial && (!p.states.final || is_large_along_time(p)) &&
      try_forward<ShortRows, Transposed>(p, context)) {
    return generic::edges_forward(p, 0, context);
  }
  if (stateful && takes<Update>(p, DepthwiseGrads{}, context)) {
    const bool rows_done = is_large_along_time(p) &&
                           try_forward<ChannelFirstFlat, ChannelFirst, ChannelFirstAny>(p, context);
    return rows_done ? Update::edges(p, context) : Update::forward(p, context);
  }
  // A pool that is updated in place keeps to one launch.
  const bool in_place =
      p.states.final && p.states.final.data == p.states.initial.data && !p.seq_idx;
  const auto try_rows = [&] {
    return try_forward<ShortRows>(p, context) ||
           (has_tiny_rows(p) && try_forward<ChannelLast>(p, context)) ||
           try_forward<ChannelFirstFlat, ChannelFirst, ChannelFirstAny, ChannelLast>(p, context);
  };
  if (in_place || is_single_step(p) || !try_rows()) return generic::forward(p, context);
  generic::edges_forward(p, prefix_length(p), context);
}

void tree_forward(const TreeParams& p, Context& context) {
  if (p.chain.dim == 0) return;
  takes<Tree>(p, DepthwiseGrads{}, context) ? Tree::forward(p, context)
                                            : generic::forward(p, context);
}

void depthwise_backward(const DepthwiseParams& p, const DepthwiseGrads& g, Context& context) {
  if (p.dim == 0) return;
  if (takes<wide::Tiles>(p, g, context)) return wide::Tiles::backward(p, g, context);
  if (takes<ShortRows>(p, g, context)) return ShortRows::backward(p, g, context);
  if ((p.states.initial || g.dfinal) && takes<Transposed>(p, g, context))
    return Transposed::backward(p, g, context);
  if (try_backward<ChannelFirst>(p, g, context) ||
      try_backward<ChannelFirstPhases>(p, g, context) ||
      try_backward<ChannelFirstAny>(p, g, context) || try_backward<ChannelLast>(p, g, context)) {
    return;
  }
  generic::backward(p, g, context);
}

}  // namespace causal_conv::gpu
