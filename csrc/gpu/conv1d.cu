// Chooses the kernels of a 1-D call, from its arguments alone.
#include "core/backends.h"
#include "core/sequence.h"
#include "gpu/conv1d_kernels.cuh"

namespace causal_conv::gpu {
namespace {

// Up to this length one thread takes a whole sequence, and an update is a single launch.
constexpr int kMaxStepTokens = 8;

struct Family {
  bool (*serves)(const Conv1dParams&, const Conv1dGrads&);
  void (*forward)(const Conv1dParams&, Context&);
  PartialSums<float> (*backward)(const Conv1dParams&, const Conv1dGrads&, int, Context&);
};

// The first tuned family that serves the call, or null.
const Family* choose_family(const Conv1dParams& p, const Conv1dGrads& g) {
  static const Family families[] = {
      {channel_first_serves, channel_first_forward, channel_first_backward},
      {unaligned_serves, unaligned_forward, unaligned_backward},
      {channel_last_serves, channel_last_forward, channel_last_backward},
  };
  // Tuned kernels count tokens in an int, and look a tile and a history beyond both ends.
  constexpr int kMaxLength = 1 << 30, kMaxReach = 1 << 20;
  if (p.x.dtype == DType::kDouble || !p.x || p.out_len == 0 ||
      greater(p.seqlen, p.out_len) > kMaxLength ||
      greater(p.dilation, greater(p.history(), p.pad_left)) > kMaxReach) {
    return nullptr;
  }
  for (const Family& family : families) {
    if (family.serves(p, g)) return &family;
  }
  return nullptr;
}

}  // namespace

void conv1d_forward(const Conv1dParams& p, Context& context) {
  if (p.dim == 0) return;
  if (decode_serves(p)) return decode(p, context);
  if (wide_serves(p)) return wide_forward(p, context);
  const bool stateful = p.states.initial || p.states.final;
  const bool steps = stateful && step_serves(p);
  if (steps && !p.cu_seqlens && p.seqlen <= kMaxStepTokens) return step(p, p.seqlen, context);

  const bool all_heads = stateful && !p.cu_seqlens && p.seqlen <= greater(head_length(p), 1);
  const Family* family = all_heads ? nullptr : choose_family(p, {});
  if (!family) return plain_forward(p, context);
  family->forward(p, context);
  // States are read and written by one thread, or by launches in turn: never by two blocks at once.
  if (steps) return step(p, head_length(p), context);
  if (stateful) plain_edges_forward(p, context);
}

void conv1d_backward(const Conv1dParams& p, const Conv1dGrads& g, Context& context) {
  if (p.dim == 0) return;
  if (wide_serves(p)) return wide_backward(p, g, context);
  const Family* family = choose_family(p, g);
  if (!family) return plain_backward(p, g, context);
  const PartialSums<float> sums = family->backward(p, g, plain_edge_parts(p), context);
  plain_edges_backward(p, g, sums, context);
  sums.reduce(g.dweight, g.dbias, p.channels_per_filter, context);
}

}  // namespace causal_conv::gpu
