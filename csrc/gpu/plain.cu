// The formulas of core/, a thread an element: any width, strides and dtypes. They serve the calls
// that no tuned family takes, and the few tokens next to a state in those that one does.
#include "core/gradient_formula.h"
#include "gpu/conv1d_kernels.cuh"
#include "gpu/grid_stride.cuh"
#include "gpu/math.cuh"

namespace causal_conv::gpu {
namespace {

Box token_box(const Conv1dParams& p, int length) {
  return {p.batch, p.dim, length, p.x.time_stride != 1};
}

template <class Real>
__global__ void outputs_kernel(CC_PARAM Conv1dParams p, CC_PARAM Box box) {
  const Formula<Math, Real> formula{p};
  box.for_each([&](int row, int c, int64_t t) {
    formula.store(p.y, row, c, t, formula.output(sequence_of(p, row, static_cast<int>(t)), c, t));
  });
}

template <class Real>
__global__ void heads_kernel(CC_PARAM Conv1dParams p, CC_PARAM Box box) {
  const Formula<Math, Real> formula{p};
  box.for_each([&](int index, int c, int64_t offset) {
    const Sequence s = sequence_at(p, index);
    const int64_t t = s.begin + offset;
    if (t < s.end) formula.store(p.y, s.row, c, t, formula.output(s, c, t));
  });
}

// One thread a channel of a sequence. With `whole_call` it computes the only token too.
template <class Real>
__global__ void states_kernel(CC_PARAM Conv1dParams p, CC_PARAM Box box, bool whole_call) {
  const Formula<Math, Real> formula{p};
  box.for_each([&](int index, int c, int64_t) {
    const Sequence s = sequence_at(p, index);
    whole_call ? formula.step(s, c) : formula.store_state(s, c);
  });
}

template <class Real>
void store_states(const Conv1dParams& p, bool whole_call, Context& context) {
  if (!p.states.final) return;
  const Box box{p.sequences, p.dim, 1};
  launch(context, whole_call ? "plain_step" : "plain_states", states_kernel<Real>,
         grid_for_items(box.count()), p, box, whole_call);
}

template <class Real>
__global__ void dz_kernel(CC_PARAM Conv1dParams p, CC_PARAM Conv1dGrads g, CC_PARAM View dz,
                          CC_PARAM Box box) {
  const GradientFormula<Math, Real> formula{p, g};
  box.for_each([&](int row, int c, int64_t t) {
    *dz.at<Real>(row, c, t) = formula.compute_dz(sequence_of(p, row, static_cast<int>(t)), c, t);
  });
}

template <class Real>
__global__ void token_gradients_kernel(CC_PARAM Conv1dParams p, CC_PARAM Conv1dGrads g,
                                       CC_PARAM View dz, CC_PARAM Box box) {
  const GradientFormula<Math, Real> formula{p, g, dz};
  box.for_each([&](int row, int c, int64_t t) {
    formula.store_token(sequence_of(p, row, static_cast<int>(t)), row, c, t);
  });
}

// A sequence's positions are its initial state's columns, `heads` first tokens, then last ones.
template <class Real>
__global__ void edge_gradients_kernel(CC_PARAM Conv1dParams p, CC_PARAM Conv1dGrads g,
                                      CC_PARAM View dz, CC_PARAM Box box, int heads) {
  const GradientFormula<Math, Real> formula{p, g, dz};
  box.for_each([&](int index, int c, int64_t position) {
    const Sequence s = sequence_at(p, index);
    const int64_t offset = position - p.states.initial_len;
    if (offset < 0) return formula.store_initial(s, c, static_cast<int>(position));
    const bool head = offset < heads;
    const int64_t t = head ? s.begin + offset : s.end - 1 - (offset - heads);
    if (head ? t < s.end : t - s.begin >= heads) formula.store_token(s, s.row, c, t);
  });
}

template <class Real>
void edge_gradients(const Conv1dParams& p, const Conv1dGrads& g, const View& dz, int heads,
                    int tails, Context& context) {
  const Box box{p.sequences, p.dim, int64_t{p.states.initial_len} + heads + tails};
  launch(context, "plain_edge_gradients", edge_gradients_kernel<Real>, grid_for_items(box.count()),
         p, g, dz, box, heads);
}

// A thread sums one tap of one channel over a part's outputs. The parts are the box's rows, and the
// last ones of `sums`. The outputs are all of them, or `heads` at the start of each sequence.
template <class Real>
__global__ void filter_gradients_kernel(CC_PARAM Conv1dParams p, CC_PARAM Conv1dGrads g,
                                        CC_PARAM View dz, CC_PARAM Box box,
                                        CC_PARAM PartialSums<Real> sums, int heads) {
  const GradientFormula<Math, Real> formula{p, g, dz};
  const int length = heads ? heads : p.out_len;
  const int64_t outputs = int64_t{heads ? p.sequences : p.batch} * length;
  const int64_t share = ceil_div(outputs, box.rows);
  box.for_each([&](int part, int c, int64_t tap) {
    Real sum = 0;
    for (int64_t i = part * share; i < lesser((part + 1) * share, outputs); ++i) {
      const int line = static_cast<int>(i / length), offset = static_cast<int>(i % length);
      const Sequence s = heads ? sequence_at(p, line) : sequence_of(p, line, offset);
      if (heads && offset >= s.length()) continue;
      const int t = heads ? s.begin + offset : offset;
      sum = formula.add_filter_share(sum, s, c, t, static_cast<int>(tap));
    }
    sums.at(sums.parts - box.rows + part, static_cast<int>(tap), c) = sum;
  });
}

template <class Real>
void filter_gradients(const Conv1dParams& p, const Conv1dGrads& g, const View& dz,
                      const PartialSums<Real>& sums, int64_t parts, int heads, Context& context) {
  const Box box{parts, p.dim, sums.taps};
  launch(context, "plain_filter_gradients", filter_gradients_kernel<Real>,
         grid_for_items(box.count()), p, g, dz, box, sums, heads);
}

// Enough parts to fill a GPU, with at least `share` outputs in each.
int64_t parts_for(const Conv1dParams& p, int64_t outputs, int share) {
  constexpr int64_t kThreadsWanted = 1 << 20;
  return lesser(ceil_div(outputs, share), ceil_div(kThreadsWanted, int64_t{p.dim} * (p.width + 1)));
}

}  // namespace

void plain_forward(const Conv1dParams& p, Context& context) {
  dispatch_real(p.x.dtype, [&]<class Real>(Tag<Real>) {
    const bool one_token = is_single_step(p);
    if (!one_token) {
      const Box box = token_box(p, p.out_len);
      launch(context, "plain_forward", outputs_kernel<Real>, grid_for_items(box.count()), p, box);
    }
    store_states<Real>(p, one_token, context);
  });
}

void plain_edges_forward(const Conv1dParams& p, Context& context) {
  const Box box{p.sequences, p.dim, head_length(p)};
  launch(context, "plain_heads", heads_kernel<float>, grid_for_items(box.count()), p, box);
  store_states<float>(p, false, context);
}

void plain_states(const Conv1dParams& p, bool whole_call, Context& context) {
  store_states<float>(p, whole_call, context);
}

void plain_backward(const Conv1dParams& p, const Conv1dGrads& g, Context& context) {
  dispatch_real(p.x.dtype, [&]<class Real>(Tag<Real>) {
    View dz;
    if (p.activation != Activation::kNone) {
      const Box box = token_box(p, p.out_len);
      dz = {context.scratch<Real>(box.count()), box.channels * box.positions,
            box.channels_adjacent ? 1 : box.positions, box.channels_adjacent ? box.channels : 1,
            kDTypeOf<Real>};
      launch(context, "plain_dz", dz_kernel<Real>, grid_for_items(box.count()), p, g, dz, box);
    }
    const Box box = token_box(p, p.seqlen);
    launch(context, "plain_backward", token_gradients_kernel<Real>, grid_for_items(box.count()), p,
           g, dz, box);
    edge_gradients<Real>(p, g, dz, 0, 0, context);
    const int64_t parts = parts_for(p, int64_t{p.batch} * p.out_len, 64);
    const auto sums = PartialSums<Real>::allocate(parts, p.width, p.dim, context);
    filter_gradients(p, g, dz, sums, parts, 0, context);
    sums.reduce(g.dweight, g.dbias, p.channels_per_filter, context);
  });
}

int plain_edge_parts(const Conv1dParams& p) {
  return static_cast<int>(parts_for(p, int64_t{p.sequences} * head_length(p), 2));
}

void plain_edges_backward(const Conv1dParams& p, const Conv1dGrads& g,
                          const PartialSums<float>& sums, Context& context) {
  const int tails = g.dfinal ? lesser(p.states.final_len, p.seqlen) : 0;
  edge_gradients<float>(p, g, {}, head_length(p), tails, context);
  filter_gradients(p, g, {}, sums, plain_edge_parts(p), head_length(p), context);
}

}  // namespace causal_conv::gpu
