// Depthwise 1-D convolution by its definition (core/depthwise_formula.h). These kernels serve the
// calls that no tuned family takes, and the few tokens next to a state in those that one does.
//
// Grid:    a thread for each element of the result, of a state or of a gradient.
// Thread:  finds its sequence, and sums its element's terms straight from global memory.
#include "core/depthwise_gradient.h"
#include "gpu/device/grid_stride.cuh"
#include "gpu/generic/family.cuh"

namespace causal_conv::gpu::generic {
namespace {

Box token_box(const DepthwiseParams& p, int length) {
  return {p.batch, p.dim, length, p.x.time_stride != 1};
}

// The threads of `edges` each take a channel of a sequence: its first `prefix` tokens, and then its
// state, which no other thread of the launch reads. The threads of `tokens` take the other tokens.
template <class Real>
__global__ void forward_kernel(CC_PARAM DepthwiseParams p, CC_PARAM Box tokens, CC_PARAM Box edges,
                               int prefix) {
  const Formula<Math, Real> formula{p};
  edges.for_each([&](int index, int c, int64_t) {
    const Sequence s = sequence_at(p, index);
    const int count = lesser(prefix, s.length());
    // The first output is stored last, because `y` may be `x` where it is the only one.
    const Real first = count > 0 ? formula.output(s, c, s.begin) : 0;
    for (int t = s.begin + 1; t < s.begin + count; ++t)
      formula.store(p.y, s.row, c, t, formula.output(s, c, t));
    formula.store_state(s, c);
    if (count > 0) formula.store(p.y, s.row, c, s.begin, first);
  });
  tokens.for_each([&](int row, int c, int64_t t) {
    const Sequence s = sequence_of(p, row, static_cast<int>(t));
    if (t < s.begin || t - s.begin >= lesser(prefix, s.length()))
      formula.store(p.y, row, c, t, formula.output(s, c, t));
  });
}

void launch_forward(const char* name, const DepthwiseParams& p, int tokens, bool edges, int prefix,
                    Context& context) {
  const Box token_threads = token_box(p, tokens), edge_threads{edges ? p.sequences : 0, p.dim, 1};
  const Grid grid = grid_for_items(greater(token_threads.count(), edge_threads.count()));
  dispatch_real(p.x.dtype, [&]<class Real>(Tag<Real>) {
    launch(context, name, forward_kernel<Real>, grid, p, token_threads, edge_threads, prefix);
  });
}

template <class Real>
__global__ void dz_kernel(CC_PARAM DepthwiseParams p, CC_PARAM DepthwiseGrads g, CC_PARAM View dz,
                          CC_PARAM Box box) {
  const GradientFormula<Math, Real> formula{p, g};
  box.for_each([&](int row, int c, int64_t t) {
    *dz.at<Real>(row, c, t) = formula.compute_dz(sequence_of(p, row, static_cast<int>(t)), c, t);
  });
}

template <class Real>
__global__ void token_gradients_kernel(CC_PARAM DepthwiseParams p, CC_PARAM DepthwiseGrads g,
                                       CC_PARAM View dz, CC_PARAM Box box) {
  const GradientFormula<Math, Real> formula{p, g, dz};
  box.for_each([&](int row, int c, int64_t t) {
    formula.store_token(sequence_of(p, row, static_cast<int>(t)), row, c, t);
  });
}

template <class Real>
__global__ void initial_gradients_kernel(CC_PARAM DepthwiseParams p, CC_PARAM DepthwiseGrads g,
                                         CC_PARAM View dz, CC_PARAM Box box) {
  const GradientFormula<Math, Real> formula{p, g, dz};
  box.for_each([&](int index, int c, int64_t column) {
    formula.store_initial(sequence_at(p, index), c, static_cast<int>(column));
  });
}

// A thread sums one tap of one channel over a part's outputs. The parts are the box's rows.
template <class Real>
__global__ void filter_gradients_kernel(CC_PARAM DepthwiseParams p, CC_PARAM DepthwiseGrads g,
                                        CC_PARAM View dz, CC_PARAM Box box,
                                        CC_PARAM PartialSums<Real> sums) {
  const GradientFormula<Math, Real> formula{p, g, dz};
  const int64_t outputs = int64_t{p.batch} * p.out_len, share = ceil_div(outputs, box.rows);
  box.for_each([&](int part, int c, int64_t tap) {
    Real sum = 0;
    for (int64_t i = part * share; i < lesser((part + 1) * share, outputs); ++i) {
      const int row = static_cast<int>(i / p.out_len), t = static_cast<int>(i % p.out_len);
      sum = formula.add_filter_share(sum, sequence_of(p, row, t), c, t, static_cast<int>(tap));
    }
    sums.at(part, static_cast<int>(tap), c) = sum;
  });
}

// Enough parts to fill a GPU, unless that leaves each too few outputs.
int64_t count_parts(const DepthwiseParams& p) {
  constexpr int64_t kThreadsWanted = 1 << 20, kLeastOutputs = 64;
  return lesser(ceil_div(int64_t{p.batch} * p.out_len, kLeastOutputs),
                ceil_div(kThreadsWanted, int64_t{p.dim} * (p.width + 1)));
}

}  // namespace

void forward(const DepthwiseParams& p, Context& context) {
  // A wide filter's prefix is too much for one thread, so its states get a launch of their own.
  const bool with_edges = p.states.final && (p.width <= kMaxShortWidth || is_single_step(p));
  launch_forward("generic_forward", p, p.out_len, with_edges,
                 with_edges ? greater(prefix_length(p), 1) : 0, context);
  if (!with_edges) edges_forward(p, 0, context);
}

void edges_forward(const DepthwiseParams& p, int prefix, Context& context) {
  launch_forward("generic_edges", p, 0, prefix > 0 || p.states.final, prefix, context);
}

void backward(const DepthwiseParams& p, const DepthwiseGrads& g, Context& context) {
  dispatch_real(p.x.dtype, [&]<class Real>(Tag<Real>) {
    // `dx` may be the caller's, so it is not written before the last allocation.
    const auto sums = PartialSums<Real>::allocate(count_parts(p), p.width, p.dim, context);
    View dz;
    if (p.activation != Activation::kNone) {
      const Box box = token_box(p, p.out_len);
      dz = {context.scratch<Real>(box.count()), box.channels * box.positions,
            box.channels_adjacent ? 1 : box.positions, box.channels_adjacent ? box.channels : 1,
            kDTypeOf<Real>};
      launch(context, "generic_dz", dz_kernel<Real>, grid_for_items(box.count()), p, g, dz, box);
    }
    const Box box = token_box(p, p.seqlen);
    launch(context, "generic_backward", token_gradients_kernel<Real>, grid_for_items(box.count()),
           p, g, dz, box);
    const Box columns{p.sequences, p.dim, p.states.initial_len};
    launch(context, "generic_initial_gradients", initial_gradients_kernel<Real>,
           grid_for_items(columns.count()), p, g, dz, columns);
    const Box taps{sums.parts, p.dim, sums.taps};
    launch(context, "generic_filter_gradients", filter_gradients_kernel<Real>,
           grid_for_items(taps.count()), p, g, dz, taps, sums);
    sums.reduce(g.dweight, g.dbias, p.channels_per_filter, context);
  });
}

}  // namespace causal_conv::gpu::generic
