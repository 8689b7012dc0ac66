// Dynamic convolution with its inputs in registers. dynamic.cu serves the calls that these do not.
#pragma once

#include "core/dynamic_params.h"
#include "gpu/partial_sums.cuh"

namespace causal_conv::gpu {

// Forward, `g` is empty.
bool tiled_dynamic_serves(const DynamicParams& p, const DynamicGrads& g);
void tiled_dynamic_forward(const DynamicParams& p, Context& context);
// Writes dx and dweight.
void tiled_dynamic_backward(const DynamicParams& p, const DynamicGrads& g, Context& context);
// The sums of a filter with no taps.
PartialSums<float> tiled_dynamic_dbias(const DynamicParams& p, const View& dy, Context& context);

}  // namespace causal_conv::gpu
