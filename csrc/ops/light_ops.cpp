// The torch ops behind lightconv1d and dynamicconv1d. A light filter is a depthwise one that the
// channels of a head share, and runs on those kernels.
#include <torch/csrc/stable/ops.h>

#include "core/backends.h"
#include "ops/allocate.h"
#include "ops/causal_tensors.h"
#include "ops/torch_context.h"

namespace causal_conv::ops {
namespace {

CausalInputs head_inputs(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                         const OptionalTensor& initial_states, const OptionalTensor& seq_idx,
                         const OptionalTensor& cu_seqlens, std::optional<int64_t> padding_l,
                         bool dynamic) {
  CausalInputs in =
      sequence_inputs(x, weight, bias, initial_states, {}, seq_idx, cu_seqlens, 1, 0, false);
  in.filters = dynamic ? Filters::kPerToken : Filters::kPerHead;
  in.padding_l = padding_l;
  return in;
}

TokenFilters token_filters(const Argument& filters) {
  return {filters.view(0, 1, 3), filters.view(2, -1, -1).batch_stride};
}

DynamicParams dynamic_params(const DepthwiseParams& p, const Argument& weight) {
  const int heads = weight.size(1);
  return {p, {heads, p.dim / heads, p.x, p.y, token_filters(weight), p.bias}};
}

Tensor run_heads(const CausalInputs& in, CausalCall& call) {
  const Tensor y = empty_like(in.x);
  DepthwiseParams& p = call.params;
  p.y = Argument("out", y, Access::kWrite).view(0, 1, 2);
  if (p.dim == 0) return y;
  TorchContext context(in.x);
  context.skip_padding(p);
  if (in.filters == Filters::kPerHead) {
    CC_RUN(in.x, depthwise_forward, p, context);
    return y;
  }
  if (p.y) CC_RUN(in.x, dynamic_forward, dynamic_params(p, in.weight), context);
  if (p.states.final) CC_RUN(in.x, store_final_states, p, context);
  return y;
}

// The final states have `final_len` columns: `width - 1` or more, or 0 where none are wanted.
std::tuple<Tensor, Tensor> heads_forward(Tensor x, Tensor weight, OptionalTensor bias,
                                         OptionalTensor initial_states, OptionalTensor seq_idx,
                                         OptionalTensor cu_seqlens,
                                         std::optional<int64_t> padding_l, bool dynamic,
                                         int64_t final_len,
                                         std::optional<torch::headeronly::ScalarType> final_dtype) {
  const auto in =
      head_inputs(x, weight, bias, initial_states, seq_idx, cu_seqlens, padding_l, dynamic);
  CausalCall call(in);
  const Tensor final_states = call.allocate_final_states(final_len, final_dtype);
  return {run_heads(in, call), final_states};
}

Tensor heads_forward_into(Tensor x, Tensor weight, OptionalTensor bias,
                          OptionalTensor initial_states, OptionalTensor seq_idx,
                          OptionalTensor cu_seqlens, std::optional<int64_t> padding_l, bool dynamic,
                          Tensor final_states_out) {
  const auto in =
      head_inputs(x, weight, bias, initial_states, seq_idx, cu_seqlens, padding_l, dynamic);
  CausalCall call(in);
  const Argument destination("final_states_out", final_states_out, Access::kWrite);
  call.set_final_states(destination);
  return run_heads(in, call);
}

// Returns dx, dweight, dbias and dinitial_states.
std::tuple<Tensor, Tensor, Tensor, Tensor> heads_backward(
    Tensor dy, OptionalTensor dfinal_states, Tensor x, Tensor weight, OptionalTensor bias,
    OptionalTensor initial_states, OptionalTensor seq_idx, OptionalTensor cu_seqlens,
    std::optional<int64_t> padding_l, bool dynamic) {
  const auto in =
      head_inputs(x, weight, bias, initial_states, seq_idx, cu_seqlens, padding_l, dynamic);
  CausalCall call(in);
  const Argument incoming("dout", dy), dfinal("dfinal_states", dfinal_states);
  DepthwiseParams& p = call.params;
  DepthwiseGrads g;
  call.read_like_output(incoming);
  g.dfinal = call.read_final_gradient(dfinal);

  const Tensor dx = empty_like(in.x);
  g.dx = Argument("dx", dx, Access::kWrite).view(0, 1, 2);
  auto [dweight, dbias, dinitial] = empty_gradients(in, g);
  TorchContext context(in.x);
  g.dy = context.in_layout_of(in.x, dy);
  context.skip_padding(p);
  if (p.dim == 0) {  // No kernel would visit heads that have no channels.
    torch::stable::zero_(dweight);
  } else if (dynamic) {
    const TokenFilters dfilters = token_filters(Argument("dweight", dweight, Access::kWrite));
    const DynamicGrads grads{g.dy, g.dfinal, g.dx, g.dbias, g.dinitial, dfilters};
    CC_RUN(in.x, dynamic_backward, dynamic_params(p, in.weight), grads, context);
  } else {
    CC_RUN(in.x, depthwise_backward, p, g, context);
  }
  return {dx, dweight, dbias, dinitial};
}

void implement_light(Library& m) {
  m.impl("heads_forward", TORCH_BOX(&heads_forward));
  m.impl("heads_forward_into", TORCH_BOX(&heads_forward_into));
  m.impl("heads_backward", TORCH_BOX(&heads_backward));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(causal_conv, m) {
  const std::string inputs =
      "Tensor x, Tensor weight, Tensor? bias, Tensor? initial_states, Tensor? seq_idx, "
      "Tensor? cu_seqlens, int? padding_l, bool dynamic";
  define(m, "heads_forward", inputs + ", int final_len, ScalarType? final_dtype",
         "(Tensor, Tensor)");
  define(m, "heads_forward_into", inputs + ", Tensor(a!) final_states_out");
  define(m, "heads_backward", "Tensor dout, Tensor? dfinal_states, " + inputs,
         "(Tensor, Tensor, Tensor, Tensor)");
}

CC_IMPLEMENT_OPS(implement_light)

}  // namespace causal_conv::ops
