// The torch ops behind lightconv1d and dynamicconv1d. The first `past` tokens of x are context
// alone, and have no outputs: that is how the layers decode.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <array>

#include "core/backends.h"
#include "ops/allocate.h"
#include "ops/torch_context.h"

namespace causal_conv::ops {
namespace {

// The inputs that forward and backward share, checked.
struct HeadInputs {
  Argument x, weight, bias;
  int heads, width, pad_left;
  std::array<int64_t, 3> output_sizes;

  HeadInputs(const Tensor& x_, const Tensor& weight_, const OptionalTensor& bias_,
             std::optional<int64_t> padding_l, int64_t past, bool dynamic)
      : x("x", x_), weight("weight", weight_), bias("bias", bias_) {
    if (x.rank() != 3) fail("x must have shape (batch, dim, seqlen), got ", x.shape());
    const char* filters = dynamic ? "(batch, heads, width, seqlen)" : "(heads, width)";
    if (weight.rank() != (dynamic ? 4 : 2))
      fail("weight must have shape ", filters, ", got ", weight.shape());
    heads = weight.size(dynamic), width = weight.size(dynamic + 1);
    if (heads < 1 || x.size(1) % heads != 0) {
      fail("weight must have a number of heads that divides dim = ", x.size(1), ", got shape ",
           weight.shape());
    }
    if (width < 1 || width > kMaxWidth)
      fail("weight must have a width from 1 to ", kMaxWidth, ", got shape ", weight.shape());
    const int64_t padding = padding_l.value_or(width - 1);
    if (padding < 0 || padding >= width)
      fail("padding_l must be from 0 to width - 1 = ", width - 1, ", got ", padding);
    if (past < 0 || past > lesser(padding, x.sizes[2]))
      fail("past must be from 0 to padding_l, and within x, got ", past);
    pad_left = static_cast<int>(padding - past);
    output_sizes = {x.sizes[0], x.sizes[1], x.sizes[2] - past};
    if (dynamic) weight.expect_shape({x.sizes[0], heads, width, output_sizes[2]}, filters);
    bias.expect_shape({x.sizes[1]}, "one value a channel");
    for (const Argument* tensor : {&x, &weight, &bias}) {
      tensor->expect_floating();
      tensor->expect_device_of(x);
    }
  }

  DepthwiseParams light() const {
    auto p = shared_fields<DepthwiseParams>();
    p.channels_per_filter = greater(p.dim / heads, 1);
    p.weight = weight.view(-1, 0, 1);
    p.sequences = p.states.slots = p.batch;
    return p;
  }

  DynamicParams dynamic() const {
    auto p = shared_fields<DynamicParams>();
    p.heads = heads, p.channels_per_head = p.dim / heads;
    p.weight = token_filters(weight);
    return p;
  }

  static TokenFilters token_filters(const Argument& filters) {
    return {filters.view(0, 1, 3), filters.view(2, -1, -1).batch_stride};
  }

 private:
  template <class Params>
  Params shared_fields() const {
    Params p;
    p.batch = x.size(0), p.dim = x.size(1), p.seqlen = x.size(2);
    p.out_len = static_cast<int>(output_sizes[2]);
    p.width = width, p.pad_left = pad_left;
    p.x = x.view(0, 1, 2), p.bias = bias.view(-1, 0, -1);
    return p;
  }
};

template <bool kDynamic>
Tensor light_forward(Tensor x, Tensor weight, OptionalTensor bias, std::optional<int64_t> padding_l,
                     int64_t past) {
  const HeadInputs in(x, weight, bias, padding_l, past, kDynamic);
  const Tensor y = empty_like(in.x, in.output_sizes);
  const View destination = Argument("out", y, Access::kWrite).view(0, 1, 2);
  if (!destination) return y;
  TorchContext context(in.x);
  if constexpr (kDynamic) {
    DynamicParams p = in.dynamic();
    p.y = destination;
    CC_RUN(in.x, dynamic_forward, p, context);
  } else {
    DepthwiseParams p = in.light();
    p.y = destination;
    CC_RUN(in.x, depthwise_forward, p, context);
  }
  return y;
}

// Returns dx, dweight and dbias.
template <bool kDynamic>
std::tuple<Tensor, Tensor, Tensor> light_backward(Tensor dy, Tensor x, Tensor weight,
                                                  OptionalTensor bias,
                                                  std::optional<int64_t> padding_l, int64_t past) {
  const HeadInputs in(x, weight, bias, padding_l, past, kDynamic);
  const Argument incoming("dout", dy);
  incoming.expect_shape(in.output_sizes, "that of the output");
  incoming.expect_dtype_of(in.x);
  incoming.expect_device_of(in.x);

  const Tensor dx = empty_like(in.x);
  Tensor dweight = empty_like(in.weight);
  const Tensor dbias = in.bias ? empty_contiguous(in.bias, in.bias.sizes) : empty_placeholder(in.x);
  const Argument filters("dweight", dweight, Access::kWrite);
  TorchContext context(in.x);
  std::conditional_t<kDynamic, DynamicGrads, DepthwiseGrads> g;
  g.dy = context.in_layout_of(in.x, dy);
  g.dx = Argument("dx", dx, Access::kWrite).view(0, 1, 2);
  g.dbias = Argument("dbias", dbias, Access::kWrite).view(-1, 0, -1);
  if (in.x.size(1) == 0) {  // heads with no channels, which no kernel would visit
    torch::stable::zero_(dweight);
  } else if constexpr (kDynamic) {
    g.dweight = HeadInputs::token_filters(filters);
    CC_RUN(in.x, dynamic_backward, in.dynamic(), g, context);
  } else {
    g.dweight = filters.view(-1, 0, 1);
    CC_RUN(in.x, depthwise_backward, in.light(), g, context);
  }
  return {dx, dweight, dbias};
}

void implement_light(torch::stable::detail::StableLibrary& m) {
  m.impl("light_forward", TORCH_BOX(&light_forward<false>));
  m.impl("light_backward", TORCH_BOX(&light_backward<false>));
  m.impl("dynamic_forward", TORCH_BOX(&light_forward<true>));
  m.impl("dynamic_backward", TORCH_BOX(&light_backward<true>));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(causal_conv, m) {
  const std::string inputs = "Tensor x, Tensor weight, Tensor? bias, int? padding_l, int past)";
  for (const std::string kind : {"light", "dynamic"}) {
    m.def((kind + "_forward(" + inputs + " -> Tensor").c_str());
    m.def((kind + "_backward(Tensor dout, " + inputs + " -> (Tensor, Tensor, Tensor)").c_str());
  }
}

CC_IMPLEMENT_OPS(implement_light)

}  // namespace causal_conv::ops
