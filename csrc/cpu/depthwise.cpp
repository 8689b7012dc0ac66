// The launchers of the 1-D operation on the CPU.
#include "core/backends.h"
#include "core/features.h"
#include "cpu/instruction_set.h"
#include "cpu/launch.h"
#include "cpu/scalar.h"

namespace causal_conv::cpu {
namespace {

// The CPU has no other family to fall back on.
void expect_support(const DepthwiseParams& p) {
  constexpr Features kSupports = kFp64 | kFusions | kFilterShapes | kPacking | kStates |
                                 kSlotIndices | kEngineSlots | kAccepted;
  if (features_of(p) & ~kSupports) throw UnbuiltVariant();
}

Extent extent(const DepthwiseParams& p, int length) {
  return {p.batch, p.dim, length, p.width, p.dilation};
}

Plan plan_tokens(const DepthwiseParams& p, int length, int halos) {
  const int mean_length = p.cu_seqlens ? length / greater(p.sequences, 1) : length;
  return make_plan(extent(p, length), prefers_time(p.x, p.dim, mean_length), halos);
}

double token_work(const DepthwiseParams& p, const Plan& plan) {
  return static_cast<double>(plan.tokens) * p.dim * (p.width + kElementWork);
}

double state_work(const DepthwiseParams& p, int columns) {
  return static_cast<double>(p.sequences) * p.dim * columns * kStateWork;
}

// Adds up, in a fixed order, the spans of each channel and the channels that share a filter.
template <class Real>
void sum_filter_gradients(const DepthwiseParams& p, const DepthwiseGrads& g,
                          const Real* partial_sums, int64_t spans, Context& context) {
  const auto total = [&](int tap, int64_t channel, int channels) {
    double sum = 0;
    for (int64_t span = 0; span < spans; ++span) {
      const Real* sums = partial_sums + (span * (p.width + 1) + tap) * p.dim + channel;
      for (int c = 0; c < channels; ++c) sum += sums[c];
    }
    return sum;
  };
  const int shared = p.channels_per_filter;
  const int64_t work = (spans + 1) * (p.width + 1) * shared * kElementWork;
  context.parallel_for(
      p.filters(), ceil_div(kWorkPerThread, work), [&](int64_t begin, int64_t end) {
        for (int tap = 0; tap < p.width; ++tap) {
          for (int64_t filter = begin; filter < end; ++filter) {
            store_any<Scalar>(g.dweight, 0, filter, tap, total(tap, filter * shared, shared));
          }
        }
        if (!g.dbias) return;
        for (int64_t c = begin * shared; c < end * shared; ++c) {
          store_any<Scalar>(g.dbias, 0, c, 0, total(p.width, c, 1));
        }
      });
}

}  // namespace

void count_padding(const Sequences& p, int* counts, Context&) {
  for (int row = 0; row < p.batch; ++row) {
    int before = 0, after = 0;
    while (before < p.seqlen && p.seq_idx.integer(row, before) < 0) ++before;
    while (after < p.seqlen && p.seq_idx.integer(row, p.seqlen - 1 - after) < 0) ++after;
    *counts++ = before;
    *counts++ = after;
  }
}

void depthwise_forward(const DepthwiseParams& p, Context& context) {
  expect_support(p);
  const Kernels& kernels = kernels_for(p.x.dtype);
  const Plan plan = plan_tokens(p, p.out_len, 1);
  const double states = is_single_step(p) ? state_work(p, p.states.final_len) : 0;
  if (announce(context, kernels, plan, is_single_step(p) ? "step" : "forward")) {
    launch(context, kernels, plan, plan.items(), token_work(p, plan) + states,
           [&](const Share& share) { kernels.forward(p, share); });
  }
  // A pass of its own, for it may overwrite the columns that the first tokens read.
  if (p.states.final && !is_single_step(p)) store_final_states(p, context);
}

void store_final_states(const DepthwiseParams& p, Context& context) {
  const Kernels& kernels = kernels_for(p.x.dtype);
  const Plan columns = make_plan(extent(p, 1), /*along_time=*/false, 0);
  if (announce(context, kernels, columns, "final_states")) {
    launch(context, kernels, columns, p.sequences * columns.blocks,
           state_work(p, p.states.final_len),
           [&](const Share& share) { kernels.final_states(p, share); });
  }
}

void tree_forward(const TreeParams& tree, Context& context) {
  const DepthwiseParams& p = tree.chain;
  expect_support(p);
  const Kernels& kernels = kernels_for(p.x.dtype);
  const Plan plan = make_plan(extent(p, 1), /*along_time=*/false, 1);
  if (!announce(context, kernels, plan, "tree")) return;
  int* parents = context.scratch<int>(int64_t{p.batch} * p.seqlen);
  for (int row = 0; row < p.batch; ++row) {
    if (sequence_at(p, row).kind != Sequence::kLive) continue;
    int* ours = parents + int64_t{row} * p.seqlen;
    find_parents(tree, row, ours);
    for (int t = 0; tree.parents_out && t < p.seqlen; ++t) store_parent(tree, row, t, ours[t]);
  }
  launch(context, kernels, plan, p.batch * plan.blocks, state_work(p, p.seqlen) * p.width,
         [&](const Share& share) { kernels.tree_forward(tree, parents, share); });
}

void depthwise_backward(const DepthwiseParams& p, const DepthwiseGrads& g, Context& context) {
  expect_support(p);
  if (p.dim == 0) return;
  const Kernels& kernels = kernels_for(p.x.dtype);
  const Plan plan = plan_tokens(p, greater(p.seqlen, p.out_len), 2);
  if (announce(context, kernels, plan, "backward")) {
    dispatch_real(p.x.dtype, [&]<class Real>(Tag<Real>) {
      Real* partial_sums = context.scratch<Real>(plan.spans * (p.width + 1) * p.dim);
      launch(context, kernels, plan, plan.items(), 2 * token_work(p, plan),
             [&](const Share& share) { kernels.backward(p, g, partial_sums, share); });
      sum_filter_gradients(p, g, partial_sums, plan.spans, context);
    });
  }

  if (!g.dinitial) return;
  const int length = p.states.initial_len;
  const Plan columns = make_plan(extent(p, length), prefers_time(p.x, p.dim, length), 2);
  if (announce(context, kernels, columns, "initial_gradients")) {
    launch(context, kernels, columns, p.sequences * columns.blocks, 2 * state_work(p, length),
           [&](const Share& share) { kernels.initial_gradients(p, g, share); });
  }
}

}  // namespace causal_conv::cpu
