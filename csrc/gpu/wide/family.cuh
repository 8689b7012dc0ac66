// The wide family: filters of 9 to 256 taps, which are convolved in shared memory.
// docs/internals/wide.md explains the design.
#pragma once

#include "core/features.h"

namespace causal_conv::gpu::wide {

// Computes every token, reading initial states where there are any, but stores no final state.
struct Tiles {
  static constexpr const char* kName = "wide";
  static constexpr Features kSupports =
      kFusions | kFilterShapes | kPacking | kStates | kSlotIndices;
  static Refusal refuse(const DepthwiseParams& p, const DepthwiseGrads& g);
  static void forward(const DepthwiseParams& p, Context& context);
  static void backward(const DepthwiseParams& p, const DepthwiseGrads& g, Context& context);
};

// Stores the final states. Where a sequence is a single token, it computes that token too.
struct LongStates {
  static constexpr const char* kName = "wide_states";
  static constexpr Features kSupports = kFusions | kDilation | kPacking | kStates | kSlotIndices;
  static Refusal refuse(const DepthwiseParams& p, const DepthwiseGrads& g);
  static void forward(const DepthwiseParams& p, Context& context);
};

}  // namespace causal_conv::gpu::wide
