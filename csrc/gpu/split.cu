// Chooses the kernels of a split call. What no tuned kernel takes is composed, part by part, of the
// plain convolution and a pass for the norm. Either way, channel-first tensors are transposed.
#include "core/backends.h"
#include "gpu/device/transpose.cuh"
#include "gpu/generic/family.cuh"
#include "gpu/short/family.cuh"

namespace causal_conv::gpu {
namespace {

using namespace short_filter;

// The dtype that holds a result unrounded.
DType real_dtype(const DepthwiseParams& p) {
  return p.x.dtype == DType::kDouble ? DType::kDouble : DType::kFloat;
}

// An uninitialised channel-last tensor, with `channels` for each token of the call.
View scratch_tokens(const DepthwiseParams& p, int channels, DType dtype, Context& context) {
  const int64_t row = int64_t{p.seqlen} * channels;
  char* data = context.scratch<char>(p.batch * row * size_of(dtype));
  return {data, row, 1, channels, dtype};
}

View copy_of(const DepthwiseParams& p, int channels, const View& from, DType dtype,
             Context& context) {
  const View copy = scratch_tokens(p, channels, dtype, context);
  generic::copy_tokens(p, channels, from, copy, context);
  return copy;
}

// The same convolution with an unrounded result. Tuned kernels give `y` the dtype of `x`, so both
// become temporaries.
DepthwiseParams unrounded(DepthwiseParams conv, Context& context) {
  const DType real = real_dtype(conv);
  if (conv.x.dtype != real) conv.x = copy_of(conv, conv.dim, conv.x, real, context);
  conv.y = scratch_tokens(conv, conv.dim, real, context);
  return conv;
}

void composed_forward(const SplitParams& p, int part, Context& context) {
  if (p.part[part].head_size == 0) return depthwise_forward(conv_of_part(p, part), context);
  const DepthwiseParams conv = unrounded(conv_of_part(p, part), context);
  // The wide family's bits depend on the packing and the chunking, and a normalised part's may not.
  conv.width <= kMaxShortWidth ? depthwise_forward(conv, context) : generic::forward(conv, context);
  generic::normalize(p, part, conv.y, context);
}

void composed_backward(const SplitParams& p, const SplitGrads& g, int part, Context& context) {
  DepthwiseParams conv = conv_of_part(p, part);
  DepthwiseGrads grads = grads_of_part(p, g, part);
  if (p.part[part].head_size == 0) {
    conv.y = {};
    if (!grads.dy) grads.dy = copy_of(conv, conv.dim, {}, conv.x.dtype, context);
    return depthwise_backward(conv, grads, context);
  }
  conv = unrounded(conv, context);
  conv.states.final = {};
  depthwise_forward(conv, context);
  generic::normalize_backward(p, part, conv.y, grads.dy, context);

  const View dx = grads.dx;
  const bool rounds = p.conv.x.dtype != conv.x.dtype;
  if (rounds) grads.dx = scratch_tokens(conv, conv.dim, conv.x.dtype, context);
  grads.dy = conv.y;
  conv.y = {};
  depthwise_backward(conv, grads, context);
  if (rounds) generic::copy_tokens(conv, conv.dim, grads.dx, dx, context);
}

}  // namespace

void split_forward(const SplitParams& given, Context& context) {
  SplitParams p = given;
  Transposer(p.conv.batch, Inner::kChannels, context).read(p.conv.x, p.conv.dim, p.conv.seqlen);
  const SplitGrads none;
  if (p.conv.states.initial || p.conv.states.final || p.conv.dilation > 1) {
    if (takes<SplitDecode>(p, none, context)) return SplitDecode::forward(p, context);
    if (takes<SplitUpdate>(p, none, context)) return SplitUpdate::forward(p, context);
  }
  if (takes<Split>(p, none, context)) {
    Split::forward(p, context);
    return generic::edges_forward(p.conv, 0, context);
  }
  const auto compose = [&] {
    for (int part = 0; part < p.parts; ++part) composed_forward(p, part, context);
  };
  // Each part advances its own channels of the states, and a later one may find no memory.
  p.conv.states.final ? context.allocate_first(compose) : compose();
}

void split_backward(const SplitParams& given, const SplitGrads& given_grads, Context& context) {
  SplitParams p = given;
  SplitGrads g = given_grads;
  Transposer copies(p.conv.batch, Inner::kChannels, context);
  copies.read(p.conv.x, p.conv.dim, p.conv.seqlen);
  copies.write(g.conv.dx, p.conv.dim, p.conv.seqlen);
  const bool is_tuned = takes<Split>(p, g, context);
  for (int part = 0; part < p.parts; ++part) {
    copies.read(g.dy[part], p.part[part].size, p.conv.seqlen);
    if (!is_tuned) {
      composed_backward(p, g, part, context);
    } else if (!Split::reads(g.dy[part])) {
      g.dy[part] = copy_of(p.conv, p.part[part].size, g.dy[part], p.conv.x.dtype, context);
    }
  }
  if (is_tuned) Split::backward(p, g, context);
  copies.finish();
}

}  // namespace causal_conv::gpu
