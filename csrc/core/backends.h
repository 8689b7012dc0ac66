// The entry points of each back end. Arguments have been checked, and outputs allocated.
#pragma once

#include "core/context.h"
#include "core/conv1d_params.h"
#include "core/conv_params.h"
#include "core/dynamic_params.h"

namespace causal_conv {

namespace cpu {
void conv1d_forward(const Conv1dParams& p, Context& context);
void conv1d_backward(const Conv1dParams& p, const Conv1dGrads& g, Context& context);
void dynamic_forward(const DynamicParams& p, Context& context);
void dynamic_backward(const DynamicParams& p, const DynamicGrads& g, Context& context);
}  // namespace cpu

namespace gpu {
void conv1d_forward(const Conv1dParams& p, Context& context);
void conv1d_backward(const Conv1dParams& p, const Conv1dGrads& g, Context& context);
void dynamic_forward(const DynamicParams& p, Context& context);
void dynamic_backward(const DynamicParams& p, const DynamicGrads& g, Context& context);
void conv_forward(const ConvParams& p, Context& context);
void conv_backward(const ConvParams& p, const ConvGrads& g, Context& context);
}  // namespace gpu

}  // namespace causal_conv
