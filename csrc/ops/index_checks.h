// The values in index tensors. Only the CPU's are checked: reading a GPU's would stall the host.
#pragma once

#include "core/depthwise_params.h"

namespace causal_conv::ops {

void check_boundaries(const DepthwiseParams& p);
void check_slots(const DepthwiseParams& p);

}  // namespace causal_conv::ops
