// The values in index tensors. Only the CPU's are checked: reading a GPU's would stall the host.
#pragma once

#include "core/tree_params.h"
#include "ops/tree_call.h"

namespace causal_conv::ops {

// The values come from `p`. The arguments only lend their names to an error.
void check_boundaries(const DepthwiseParams& p, const Argument& cu_seqlens);
void check_slots(const DepthwiseParams& p, const CausalInputs& in);
void check_trees(const TreeParams& p, const TreeArguments& tree);

}  // namespace causal_conv::ops
