// What the host decides before an update: its jobs, and how its states are accessed.
#pragma once

#include "gpu/short/channels/walk.cuh"
#include "gpu/short/serving/indices.cuh"
#include "gpu/short/serving/plans.cuh"

namespace causal_conv::gpu::short_filter {

inline constexpr int kUpdateSteps = 8;  // the tokens of a tile

struct UpdatePlan {
  SequenceTensors indices;
  ByteView x, in_gate;
  ColumnLayout initial, final;
  int staging_bytes;  // of one warp
  LateFilter filter;
  bool slots_like_tokens;  // whether a slot's columns have x's dtype, and are in the order of time

  int first_steps;   // how many tokens of each phase a sequence's own job computes
  int first_tokens;  // and how many in all
  PhaseTiling tiling;
  Divisor dilation;
  SequenceSearch search;
  bool prefetches;  // whether most tiles have tokens to compute
  int jobs;

  // A lane takes `channels` channels. With `edges_only`, another kernel has computed all tokens but
  // the prefixes. Teams do not stage.
  UpdatePlan(const DepthwiseParams& p, int channels, bool edges_only, bool in_teams = false)
      : indices(p),
        x(p.x),
        in_gate(p.in_gate),
        initial(p.states.initial, channels, in_teams ? 0 : p.states.initial_len),
        final(p.states.final, channels, !in_teams && may_stage_final(p) ? p.states.final_len : 0),
        staging_bytes(greater(initial.staging_bytes(), final.staging_bytes())),
        filter(p),
        slots_like_tokens(p.dilation == 1 && !p.states.ring_counts && is_like_x(p, initial) &&
                          is_like_x(p, final)),
        first_steps(in_teams && !p.cu_seqlens ? greater(p.width - 1, 1) : kUpdateSteps),
        first_tokens(edges_only ? prefix_length(p) : first_steps * p.dilation),
        tiling(p, p.seqlen, kUpdateSteps),
        dilation(p.dilation),
        search(p),
        prefetches(int64_t{p.batch} * p.seqlen >= int64_t{p.sequences} * 2 * first_tokens) {
    // Sequences come first, since their warps take the longest.
    const bool has_tiles = !edges_only && (p.cu_seqlens || p.seqlen > first_tokens);
    jobs = p.sequences + (has_tiles ? static_cast<int>(tiling.tiles) : 0);
  }

  CC_INLINE void make_usual(Usual<UpdatePlan>& usual, ColumnAccess states) {
    usual.set(initial, states), usual.set(final, states);
    usual.set(slots_like_tokens, true), usual.set(first_steps, kUpdateSteps);
    if (states == kPacks) usual.set(staging_bytes, 0);
  }

  // The steps of a tile at token `first` that come before token `end`.
  CC_DEVICE int steps_before(int first, int end) const {
    return lesser(dilation.divide(greater(end - first, 0) + dilation.value() - 1).quotient,
                  kUpdateSteps);
  }

 private:
  bool is_like_x(const DepthwiseParams& p, const ColumnLayout& states) const {
    const auto access = staging_bytes != 0 ? kStaged : kPacks;
    return !states.data || (states.access == access && states.dtype == p.x.dtype);
  }

  static bool may_stage_final(const DepthwiseParams& p) {
    const States& states = p.states;
    // A staged block is written back whole. Unless it was read first, no column may have to stay.
    if (!states.initial) return !states.aligned_left || states.final_len == p.history();
    // The two states share one staged block, so they must be alike if both may be staged.
    return states.initial.channel_stride == 1 ||
           (states.initial.dtype == states.final.dtype && states.initial_len == states.final_len);
  }
};

}  // namespace causal_conv::gpu::short_filter
