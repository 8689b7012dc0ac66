// The values in index tensors. Only the CPU's are checked: reading a GPU's would stall the host.
#pragma once

#include "core/conv1d_params.h"

namespace causal_conv::ops {

void check_boundaries(const Conv1dParams& p);
void check_slots(const Conv1dParams& p);

}  // namespace causal_conv::ops
