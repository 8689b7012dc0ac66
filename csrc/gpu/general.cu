// Chooses the kernels of a general convolution, from its arguments alone.
//
//   depthwise 1-D at stride 1     the kernels of depthwise.cu
//   dense, grouped, filter banks  gemm/
//   depthwise 2-D, usual filters  strips/
//   one input channel a group     direct/
//   whatever those do not take    generic/
//
// Families differ in the order of their sums, and a sample must have the same bits in any batch.
// So one sample decides the family of an output or an input gradient, and a batch that is too large
// for that family runs on it in pieces.
#include "core/backends.h"
#include "core/batch_pieces.h"
#include "core/polyphase.h"
#include "gpu/direct/family.cuh"
#include "gpu/gemm/family.cuh"
#include "gpu/generic/family.cuh"
#include "gpu/short/family.cuh"
#include "gpu/strips/family.cuh"
#include "gpu/wide/family.cuh"

namespace causal_conv::gpu {
namespace {

using direct::Direct, gemm::Gemm, strips::Strips;

// ---- Depthwise 1-D calls ----

bool is_depthwise_1d(const GeneralParams& p) {
  const Axis& time = p.axes[kLastAxis];
  // `as_1d` copies field by field, and would drop a feature that it does not know.
  return !(features_of(p) & ~kFp64) && p.in_channels == 1 && p.out_channels == 1 &&
         p.axes[0].is_trivial() && p.axes[1].is_trivial() && time.stride == 1 &&
         time.taps <= kMaxWidth && p.x;
}

View as_sequence(const Volume& volume, DType dtype) {
  return {volume.data, volume.batch_stride, volume.channel_stride, volume.strides[kLastAxis],
          dtype};
}

DepthwiseParams as_1d(const GeneralParams& p) {
  const Axis& time = p.axes[kLastAxis];
  DepthwiseParams q;
  q.batch = q.sequences = q.states.slots = p.batch, q.dim = p.groups;
  q.batch_invariant = true;
  q.seqlen = time.in, q.out_len = time.out;
  q.width = time.taps, q.dilation = time.dilation, q.pad_left = time.pad;
  q.x = as_sequence(p.x, p.dtype), q.y = as_sequence(p.y, p.dtype);
  q.weight = {p.weight.data, 0, p.weight.group_stride, p.weight.strides[kLastAxis], p.dtype};
  q.bias = p.bias;
  return q;
}

// Whether a sample would run on tuned kernels, while the batch may be too large for them. All short
// kernels sum in one order, and ChannelLast is their last resort in any layout.
bool needs_pieces_1d(const GeneralParams& p, const GeneralGrads&) {
  using namespace short_filter;
  const auto fits = [](const DepthwiseParams& q) {
    return !ChannelLast::refuse(q, {}) || !wide::Tiles::refuse(q, {});
  };
  if (fits(as_1d(p))) return false;
  const DepthwiseParams sample = as_1d(with_batch(p, 1));
  return fits(sample) || !ChannelFirstAny::refuse(sample, {});
}

void backward_1d(const GeneralParams& p, const GeneralGrads& g, Context& context) {
  const DepthwiseParams q = as_1d(p);
  // Those kernels compute every gradient in one pass, wanted or not.
  const auto spare = [&](int64_t count) { return context.scratch<char>(count * size_of(p.dtype)); };
  DepthwiseGrads grads;
  grads.dy = as_sequence(g.dy, p.dtype);
  grads.dx = as_sequence(g.dx, p.dtype);
  if (!g.dx) {
    const bool by_channel = q.x.channel_stride == 1;
    grads.dx = {spare(int64_t{q.batch} * q.dim * q.seqlen), int64_t{q.dim} * q.seqlen,
                by_channel ? 1 : q.seqlen, by_channel ? q.dim : 1, p.dtype};
  }
  grads.dweight = g.dweight;
  if (!g.dweight) grads.dweight = {spare(int64_t{q.dim} * q.width), 0, q.width, 1, p.dtype};
  grads.dbias = g.dbias;
  depthwise_backward(q, grads, context);
}

// ---- Forward ----

template <class Family, class... Options>
bool try_forward(const GeneralParams& p, Context& context, const Options&... options) {
  if (!takes<Family>(with_batch(p, 1), GeneralGrads{}, context)) return false;
  for_each_piece(p, {}, Family::refuse,
                 [&](auto& q, auto&) { Family::forward(q, options..., context); });
  return true;
}

void run_forward(const GeneralParams& p, const PhaseGroup& phases, Context& context) {
  if (try_forward<Gemm>(p, context, phases) || try_forward<Strips>(p, context)) return;
  if (!try_forward<Direct>(p, context)) generic::forward(p, context);
}

// ---- The input's gradient ----

// Gradients run as forward calls on copies of `p`, which would apply a new feature to them too.
void expect_bare(const GeneralParams& p) {
  if (features_of(p) & ~kFp64) throw UnbuiltVariant();
}

// Only the GEMM family runs sibling phases together, so it must take them all.
std::vector<PhaseConvolution> plan_phases(const GeneralParams& p, const GeneralGrads& g,
                                          const Context& context) {
  const auto is_product = [&](const PhaseConvolution& convolution) {
    return !refusal_of<Gemm>(with_batch(convolution.params, 1), GeneralGrads{}, context);
  };
  if (p.groups == 1) {
    auto together = phase_convolutions(p, g.dy, g.dx, true);
    if (std::ranges::all_of(together, is_product)) return together;
  }
  return phase_convolutions(p, g.dy, g.dx, false);
}

void input_gradient(const GeneralParams& p, const GeneralGrads& g, Context& context) {
  if (is_depthwise_1d(p)) {
    return for_each_piece(p, g, needs_pieces_1d,
                          [&](auto&... piece) { backward_1d(piece..., context); });
  }
  if (g.dy && !refusal_of<Strips>(with_batch(p, 1), g, context)) {
    return for_each_piece(p, g, Strips::refuse,
                          [&](auto&... piece) { Strips::input_gradient(piece..., context); });
  }
  if (!g.dy || !std::ranges::all_of(p.axes, phases_cover)) {
    const int64_t count = p.in_pixels() * p.batch * p.groups * p.in_channels;
    generic::fill_zeros(g.dx.data, count * size_of(p.dtype), context);
  }
  if (!g.dy) return;
  for (const auto& [params, phases] : plan_phases(p, g, context))
    run_forward(params, phases, context);
}

}  // namespace

bool needs_copy(const GeneralParams& p, const Volume& input, int Axis::* size, bool channels_last) {
  return input && Strips::needs_copy(p, input, size, channels_last);
}

void general_forward(const GeneralParams& p, Context& context) {
  if (!p.y) return;
  if (!is_depthwise_1d(p)) return run_forward(p, {}, context);
  for_each_piece(p, {}, needs_pieces_1d,
                 [&](auto& q, auto&) { depthwise_forward(as_1d(q), context); });
}

bool try_fused(const GeneralParams& p, bool transposed, const Epilogue& epilogue,
               Context& context) {
  auto all = transposed ? plan_phases(p, {p.y, p.x, {}, {}}, context)
                        : std::vector<PhaseConvolution>{{p, {}}};
  if (all.size() != 1 || is_depthwise_1d(p)) return false;
  auto& [q, phases] = all[0];
  q.bias = p.bias;
  return !refusal_of<Gemm>(q, GeneralGrads{}, context) &&
         Gemm::try_fused(q, phases, epilogue, context);
}

void general_transposed(const GeneralParams& p, Context& context) {
  expect_bare(p);
  for (auto [params, phases] : plan_phases(p, {p.y, p.x, {}, {}}, context)) {
    params.bias = p.bias;
    run_forward(params, phases, context);
  }
}

void general_backward(const GeneralParams& p, const GeneralGrads& g, Context& context) {
  expect_bare(p);
  Volume dy = g.dy;
  if (is_depthwise_1d(p)) {
    if (g.dweight) backward_1d(p, g, context);
    // That pass has also computed dx, which stands unless the batch needs pieces.
    if (g.dweight && !needs_pieces_1d(p, g)) return;
  } else if (takes<Gemm>(p, g, context)) {
    dy = Gemm::backward(p, g, context);
  } else if (takes<Strips>(p, g, context)) {
    if (g.dweight) Strips::weight_gradient(p, g, context);
  } else if (takes<Direct>(p, g, context)) {
    if (g.dweight) Direct::weight_gradient(p, g, context);
  } else if (g.dweight || g.dbias) {
    generic::weight_gradient(p, g, context);
  }
  if (g.dx) input_gradient(p, {dy, g.dx, {}, {}}, context);
}

}  // namespace causal_conv::gpu
