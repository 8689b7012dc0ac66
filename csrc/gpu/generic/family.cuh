// The generic family: the formulas of core/, with a thread for each element. These kernels are
// slow, and take every feature, size, stride and dtype.
#pragma once

#include "core/features.h"
#include "gpu/device/partial_sums.cuh"

namespace causal_conv::gpu::generic {

void forward(const DepthwiseParams& p, Context& context);
void backward(const DepthwiseParams& p, const DepthwiseGrads& g, Context& context);

// What a tuned kernel leaves out: each sequence's first `prefix` tokens, and its final state.
void edges_forward(const DepthwiseParams& p, int prefix, Context& context);

// The steps of a split call around a plain convolution, whose unrounded result is `y`. The first
// writes the output of part `part`. The second replaces `y` by its gradient.
void normalize(const SplitParams& p, int part, const View& y, Context& context);
void normalize_backward(const SplitParams& p, int part, const View& y, const View& dy,
                        Context& context);
// Copies `channels` channels of every token, between any dtypes. An absent `from` gives zeros.
void copy_tokens(const DepthwiseParams& p, int channels, const View& from, const View& to,
                 Context& context);

void forward(const TreeParams& p, Context& context);

void forward(const DynamicParams& p, Context& context);
void bias_gradient(const DynamicParams& p, const DynamicGrads& g, Context& context);
void initial_gradient(const DynamicParams& p, const DynamicGrads& g, Context& context);
// The gradients of the input and of the filters.
void backward(const DynamicParams& p, const DynamicGrads& g, Context& context);

void forward(const GeneralParams& p, Context& context);
void weight_gradient(const GeneralParams& p, const GeneralGrads& g, Context& context);
void fill_zeros(void* data, int64_t bytes, Context& context);

}  // namespace causal_conv::gpu::generic
