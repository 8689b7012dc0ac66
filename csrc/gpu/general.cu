// Chooses the kernels of a general convolution, from its arguments alone.
//
//   depthwise 1-D at stride 1     the kernels of depthwise.cu
//   one input channel a group     direct/
//   dense and grouped             gemm/
//   whatever those do not take    generic/
#include "core/backends.h"
#include "core/general_split.h"
#include "gpu/direct/family.cuh"
#include "gpu/gemm/family.cuh"
#include "gpu/generic/family.cuh"

namespace causal_conv::gpu {
namespace {

using direct::Direct, gemm::Gemm;

// ---- Depthwise 1-D calls ----

bool is_depthwise_1d(const GeneralParams& p) {
  const Axis& time = p.axes[kLastAxis];
  return p.in_channels == 1 && p.out_channels == 1 && p.axes[0].is_trivial() &&
         p.axes[1].is_trivial() && time.stride == 1 && time.taps <= kMaxWidth && p.x;
}

View as_sequence(const Volume& volume, DType dtype) {
  return {volume.data, volume.batch_stride, volume.channel_stride, volume.strides[kLastAxis],
          dtype};
}

DepthwiseParams as_1d(const GeneralParams& p) {
  const Axis& time = p.axes[kLastAxis];
  DepthwiseParams q;
  q.batch = q.sequences = q.states.slots = p.batch, q.dim = p.groups;
  q.seqlen = time.in, q.out_len = time.out;
  q.width = time.taps, q.dilation = time.dilation, q.pad_left = time.pad;
  q.x = as_sequence(p.x, p.dtype), q.y = as_sequence(p.y, p.dtype);
  q.weight = {p.weight.data, 0, p.weight.group_stride, p.weight.strides[kLastAxis], p.dtype};
  q.bias = p.bias;
  return q;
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
  if (!g.dweight) grads.dweight.data = spare(int64_t{q.dim} * q.width);
  grads.dbias = g.dbias;
  depthwise_backward(q, grads, context);
}

// ---- All other calls ----

void run_forward(const GeneralParams& p, Context& context) {
  if (takes<Direct>(p, GeneralGrads{}, context)) return Direct::forward(p, context);
  if (takes<Gemm>(p, GeneralGrads{}, context)) return Gemm::forward(p, context);
  generic::forward(p, context);
}

void input_gradient(const GeneralParams& p, const GeneralGrads& g, Context& context) {
  if (Direct::has_input_gradient(p, g)) return Direct::input_gradient(p, g, context);
  if (!g.dy || !std::ranges::all_of(p.axes, phases_cover)) {
    const int64_t count = p.in_pixels() * p.batch * p.groups * p.in_channels;
    generic::fill_zeros(g.dx.data, count * size_of(p.dtype), context);
  }
  if (g.dy) for_each_phase(p, g.dy, g.dx, [&](const auto& phase) { run_forward(phase, context); });
}

}  // namespace

void general_forward(const GeneralParams& p, Context& context) {
  if (!p.y) return;
  is_depthwise_1d(p) ? depthwise_forward(as_1d(p), context) : run_forward(p, context);
}

void general_backward(const GeneralParams& p, const GeneralGrads& g, Context& context) {
  if (is_depthwise_1d(p)) return backward_1d(p, g, context);
  Volume dy = g.dy;
  if (takes<Direct>(p, g, context)) {
    if (g.dweight) Direct::weight_gradient(p, g, context);
  } else if (takes<Gemm>(p, g, context)) {
    dy = Gemm::backward(p, g, context);
  } else if (g.dweight || g.dbias) {
    generic::weight_gradient(p, g, context);
  }
  if (g.dx) input_gradient(p, {dy, g.dx, {}, {}}, context);
}

}  // namespace causal_conv::gpu
