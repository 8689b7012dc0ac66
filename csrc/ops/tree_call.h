// Checks what a tree of drafts adds to an update, and runs the two together.
#pragma once

#include "ops/causal_call.h"

namespace causal_conv::ops {

// Each is optional, and is described at its namesake in TreeParams.
struct TreeArguments {
  Argument parents{}, first_child{}, next_sibling{}, parents_out{};  // (batch, seqlen)
  Argument windows{};                                                // (rows, seqlen, dim, history)
  Argument window_rows{};                                            // (batch,)
};

// `chain` is complete, its output included.
void run_tree(const Argument& x, CausalCall& chain, const TreeArguments& tree);

}  // namespace causal_conv::ops
