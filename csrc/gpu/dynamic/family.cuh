// The dynamic family: a filter for each token. docs/internals/dynamic.md explains the design.
#pragma once

#include "core/features.h"

namespace causal_conv::gpu::dynamic {

// Heads of several 16-bit channels, on tensor cores.
struct Banded {
  static constexpr const char* kName = "banded_dynamic";
  static constexpr Features kSupports = kLookahead | kPacking | kStates;
  static Refusal refuse(const DynamicParams& p, const DynamicGrads& g);
  static bool would_lose(const DynamicParams& p, const DynamicGrads& g);
  static void forward(const DynamicParams& p, Context& context);
  static void backward(const DynamicParams& p, const DynamicGrads& g, Context& context);
};

// The same kernels for a wide `lightconv1d`, whose band repeats. It stores no final state.
struct Light {
  static constexpr const char* kName = "banded_light";
  static constexpr Features kSupports = kLookahead | kSharedFilters | kPacking | kStates;
  static Refusal refuse(const DepthwiseParams& p, const DepthwiseGrads& g);
  static bool would_lose(const DepthwiseParams& p, const DepthwiseGrads& g);
  static void forward(const DepthwiseParams& p, Context& context);
  static void backward(const DepthwiseParams& p, const DepthwiseGrads& g, Context& context);
};

// Any heads, fp32 too. Backward leaves out the bias and the initial states.
struct Strided {
  static constexpr const char* kName = "strided_dynamic";
  static constexpr Features kSupports = kLookahead | kPacking | kStates;
  static Refusal refuse(const DynamicParams& p, const DynamicGrads& g);
  static void forward(const DynamicParams& p, Context& context);
  static void backward(const DynamicParams& p, const DynamicGrads& g, Context& context);
};

}  // namespace causal_conv::gpu::dynamic
