// New tensors, on the device of an argument.
#pragma once

#include "ops/argument.h"

namespace causal_conv::ops {

Tensor empty_strided(const Argument& on, Sizes sizes, Sizes strides, int32_t torch_dtype);

Tensor empty_contiguous(const Argument& like, Sizes sizes);

Tensor empty_channels_last(const Argument& like, Sizes sizes);

// What torch.empty_like gives for a tensor of `like`'s dtype and strides and these sizes. A trip
// through the dispatcher would add a fifth to the host time of a decode call.
Tensor empty_like(const Argument& like, Sizes sizes);

inline Tensor empty_like(const Argument& like) { return empty_like(like, like.sizes); }

// An op cannot return None, so a tensor of no elements stands for the gradient of an absent input.
Tensor empty_placeholder(const Argument& like);

}  // namespace causal_conv::ops
