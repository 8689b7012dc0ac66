// The wide family: filters of 9 taps and more, which are convolved in shared memory.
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

// Short sequences with their states, in one launch.
struct Steps {
  static constexpr const char* kName = "wide_step";
  static constexpr Features kSupports =
      kFusions | kDilation | kSharedFilters | kCuSeqlens | kStates | kSlotIndices;
  static Refusal refuse(const DepthwiseParams& p, const DepthwiseGrads& g);
  static bool would_lose(const DepthwiseParams& p, const DepthwiseGrads& g);
  static void forward(const DepthwiseParams& p, Context& context);
};

// Only the final states: after `Tiles`, or after a dynamic filter of any width.
struct FinalStates {
  static constexpr const char* kName = "wide_states";
  static constexpr Features kSupports =
      kFusions | kDilation | kSharedFilters | kPacking | kStates | kSlotIndices;
  static Refusal refuse(const DepthwiseParams& p, const DepthwiseGrads& g);
  static void forward(const DepthwiseParams& p, Context& context);
};

}  // namespace causal_conv::gpu::wide
