// The dynamic family: a filter for each token, with the inputs in registers.
// docs/internals/dynamic.md explains the design.
#pragma once

#include "core/features.h"

namespace causal_conv::gpu::dynamic {

// Heads of several channels, in aligned packs.
struct Tiled {
  static constexpr const char* kName = "dynamic";
  static constexpr Features kSupports = 0;
  static Refusal refuse(const DynamicParams& p, const DynamicGrads& g);
  static void forward(const DynamicParams& p, Context& context);
  static void backward(const DynamicParams& p, const DynamicGrads& g, Context& context);
};

// The other channel-first rows, with heads of several channels.
struct Rows {
  static constexpr const char* kName = "rows_dynamic";
  static constexpr Features kSupports = 0;
  static Refusal refuse(const DynamicParams& p, const DynamicGrads& g);
  static void forward(const DynamicParams& p, Context& context);
  static void backward(const DynamicParams& p, const DynamicGrads& g, Context& context);
};

// Every other layout. Backward leaves out the bias.
struct Strided {
  static constexpr const char* kName = "strided_dynamic";
  static constexpr Features kSupports = 0;
  static Refusal refuse(const DynamicParams& p, const DynamicGrads& g);
  static void forward(const DynamicParams& p, Context& context);
  static void backward(const DynamicParams& p, const DynamicGrads& g, Context& context);
};

}  // namespace causal_conv::gpu::dynamic
