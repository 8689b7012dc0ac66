// The tensors that the causal and the split ops take and allocate alike.
#pragma once

#include <tuple>

#include "ops/causal_call.h"

namespace causal_conv::ops {

inline const char* input_name(bool gated) { return gated ? "bcx" : "x"; }

// The inputs that forward and backward share, in the order of their schemas.
CausalInputs sequence_inputs(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                             const OptionalTensor& initial_states, const OptionalTensor& residual,
                             const OptionalTensor& seq_idx, const OptionalTensor& cu_seqlens,
                             int64_t dilation, int64_t activation, bool gated);

// Allocates dweight, dbias and dinitial_states, and points `g` at them.
std::tuple<Tensor, Tensor, Tensor> empty_gradients(const CausalInputs& in, DepthwiseGrads& g);

}  // namespace causal_conv::ops
