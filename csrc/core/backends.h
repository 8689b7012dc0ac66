// The entry points of each back end. Arguments have been checked, and outputs allocated.
#pragma once

#include "core/context.h"
#include "core/depthwise_params.h"
#include "core/dynamic_params.h"
#include "core/general_params.h"
#include "core/prologue_params.h"
#include "core/split_params.h"
#include "core/tree_params.h"

namespace causal_conv {

namespace cpu {
void count_padding(const Sequences& p, int* counts, Context& context);
void depthwise_forward(const DepthwiseParams& p, Context& context);
void store_final_states(const DepthwiseParams& p, Context& context);
void depthwise_backward(const DepthwiseParams& p, const DepthwiseGrads& g, Context& context);
void tree_forward(const TreeParams& p, Context& context);
void dynamic_forward(const DynamicParams& p, Context& context);
void dynamic_backward(const DynamicParams& p, const DynamicGrads& g, Context& context);
void split_forward(const SplitParams& p, Context& context);
void split_backward(const SplitParams& p, const SplitGrads& g, Context& context);
}  // namespace cpu

namespace gpu {
void count_padding(const Sequences& p, int* counts, Context& context);
void depthwise_forward(const DepthwiseParams& p, Context& context);
void store_final_states(const DepthwiseParams& p, Context& context);
void depthwise_backward(const DepthwiseParams& p, const DepthwiseGrads& g, Context& context);
void tree_forward(const TreeParams& p, Context& context);
void dynamic_forward(const DynamicParams& p, Context& context);
void dynamic_backward(const DynamicParams& p, const DynamicGrads& g, Context& context);
void split_forward(const SplitParams& p, Context& context);
void split_backward(const SplitParams& p, const SplitGrads& g, Context& context);
// Whether a general call must get a dense copy of `x` or `dy`, whose `size` is &Axis::in or ::out.
bool needs_copy(const GeneralParams& p, const Volume& input, int Axis::* size, bool channels_last);
void general_forward(const GeneralParams& p, Context& context);
// Runs the call with its epilogue, if one kernel can do both. Otherwise it starts nothing.
bool try_fused(const GeneralParams& p, bool transposed, const Epilogue& epilogue, Context& context);
// The transposed convolution, from `p.y` to `p.x`. Some tap must meet every element of that.
void general_transposed(const GeneralParams& p, Context& context);
void prologue(const PrologueParams& p, Context& context);
// Fills the samples of `p.y` that have no slot: with 0 if they are padding, and else with NaN.
void fill_unserved(const PrologueParams& p, Context& context);
void general_backward(const GeneralParams& p, const GeneralGrads& g, Context& context);
}  // namespace gpu

}  // namespace causal_conv
