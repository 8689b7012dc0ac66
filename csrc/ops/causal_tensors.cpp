#include "ops/causal_tensors.h"

#include "ops/allocate.h"

namespace causal_conv::ops {

CausalInputs sequence_inputs(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                             const OptionalTensor& initial_states, const OptionalTensor& residual,
                             const OptionalTensor& seq_idx, const OptionalTensor& cu_seqlens,
                             int64_t dilation, int64_t activation, bool gated) {
  return {.x = {input_name(gated), x},
          .weight = {"weight", weight},
          .bias = {"bias", bias},
          .activation = activation,
          .gated = gated,
          .dilation = dilation,
          .residual = {"residual", residual},
          .cu_seqlens = {"cu_seqlens", cu_seqlens},
          .seq_idx = {"seq_idx", seq_idx},
          .initial_states = {"initial_states", initial_states}};
}

std::tuple<Tensor, Tensor, Tensor> empty_gradients(const CausalInputs& in, DepthwiseGrads& g) {
  const bool per_channel = in.filters == Filters::kPerChannel;
  const Tensor dweight =
      per_channel ? empty_contiguous(in.weight, in.weight.sizes) : empty_like(in.weight);
  const Tensor dbias = in.bias ? empty_contiguous(in.bias, in.bias.sizes) : empty_placeholder(in.x);
  const Tensor dinitial =
      in.initial_states ? empty_like(in.initial_states) : empty_placeholder(in.x);
  g.dweight = Argument("dweight", dweight, Access::kWrite).view(-1, 0, in.weight.rank() - 1);
  g.dbias = Argument("dbias", dbias, Access::kWrite).view(-1, 0, -1);
  g.dinitial = Argument("dinitial_states", dinitial, Access::kWrite).view(0, 1, 2);
  return {dweight, dbias, dinitial};
}

}  // namespace causal_conv::ops
