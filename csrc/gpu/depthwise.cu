// Chooses the kernels of a depthwise 1-D call, from its arguments alone. The first family that
// takes the call runs it.
#include "core/backends.h"
#include "core/sequence.h"
#include "gpu/dynamic/family.cuh"
#include "gpu/generic/family.cuh"
#include "gpu/short/family.cuh"
#include "gpu/wide/family.cuh"

namespace causal_conv::gpu {
namespace {

using namespace short_filter;

// Only heads of channels are offered to the band, which needs tensor cores.
template <class Family, class Params>
bool accepts(const Params& p, const DepthwiseGrads& g, Context& context) {
  if constexpr (std::is_base_of_v<dynamic::Light, Family>) {
    if (p.channels_per_filter == 1 || !has_tensor_cores(context)) return false;
  }
  return takes<Family>(p, g, context);
}

// Runs the first of `Families` that takes the call, and says whether one did.
template <class... Families, class Params>
bool try_forward(const Params& p, Context& context) {
  return ((accepts<Families>(p, {}, context) && (Families::forward(p, context), true)) || ...);
}

template <class... Families>
bool try_backward(const DepthwiseParams& p, const DepthwiseGrads& g, Context& context) {
  return ((accepts<Families>(p, g, context) && (Families::backward(p, g, context), true)) || ...);
}

bool suits_update(const DepthwiseParams& p) {
  return !(features_of(p) & ~Update::kSupports) && !Update::refuse(p, {});
}

// Under a short filter, a pool that the update kernel cannot take is still updated in one launch.
bool needs_one_launch(const DepthwiseParams& p) {
  const bool in_place = p.states.final && p.states.final.data == p.states.initial.data;
  return is_single_step(p) ||
         (in_place && !p.seq_idx && p.width <= kMaxShortWidth && !suits_update(p));
}

void finish_edges(const DepthwiseParams& p, Context& context) {
  if (p.width > kMaxShortWidth) {  // Wide tiles read the initial states themselves.
    if (p.states.final) store_final_states(p, context);
  } else if (suits_update(p)) {
    Update::edges(p, context);
  } else {
    generic::edges_forward(p, prefix_length(p), context);
  }
}

// A family for long rows, followed by the launch that does what it leaves out. So a state is read
// and written by one thread, or by launches in turn, and blocks cannot race on it.
template <class Family>
struct WithEdges : Family {
  static Refusal refuse(const DepthwiseParams& p, const DepthwiseGrads& g) {
    if (const Refusal refusal = Family::refuse(p, g)) return refusal;
    return !g.dy && needs_one_launch(p) ? "this update, which must be one launch" : nullptr;
  }

  static void forward(const DepthwiseParams& p, Context& context) {
    Family::forward(p, context);
    if (p.states.initial || p.states.final) finish_edges(p, context);
  }

  static void backward(const DepthwiseParams& p, const DepthwiseGrads& g, Context& context) {
    const PartialSums<float> sums = Family::backward(p, g, edge_parts(p, g), context);
    edges_backward(p, g, sums, context);
    sums.reduce(g.dweight, g.dbias, p.channels_per_filter, context);
  }
};

}  // namespace

void depthwise_forward(const DepthwiseParams& p, Context& context) {
  if (p.dim == 0) return;
  const bool taken = try_forward<Decode,                       //
                                 wide::Steps,                  //
                                 WithEdges<dynamic::Light>,    //
                                 WithEdges<wide::Tiles>,       //
                                 Update,                       //
                                 WithEdges<ChannelFirstFlat>,  //
                                 WithEdges<ChannelFirst>,      //
                                 WithEdges<ChannelFirstAny>,   //
                                 WithEdges<ChannelLast>>(p, context);
  if (!taken) generic::forward(p, context);
}

void store_final_states(const DepthwiseParams& p, Context& context) {
  if (!try_forward<wide::FinalStates>(p, context)) generic::edges_forward(p, 0, context);
}

void depthwise_backward(const DepthwiseParams& p, const DepthwiseGrads& g, Context& context) {
  if (p.dim == 0) return;
  const bool taken = try_backward<dynamic::Light,                 //
                                  wide::Tiles,                    //
                                  WithEdges<ChannelFirst>,        //
                                  WithEdges<ChannelFirstPhases>,  //
                                  WithEdges<ChannelFirstAny>,     //
                                  WithEdges<ChannelLast>>(p, g, context);
  if (!taken) generic::backward(p, g, context);
}

void tree_forward(const TreeParams& p, Context& context) {
  if (p.chain.dim != 0 && !try_forward<Tree>(p, context)) generic::forward(p, context);
}

}  // namespace causal_conv::gpu
