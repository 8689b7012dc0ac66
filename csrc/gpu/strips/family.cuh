// The strips family: depthwise convolution of images, with the square filters that models use.
#pragma once

#include "core/features.h"

namespace causal_conv::gpu::strips {

struct Strips {
  static constexpr const char* kName = "strips";
  static constexpr Features kSupports = 0;
  static Refusal refuse(const GeneralParams& p, const GeneralGrads& g);
  // Whether the family would take the call, if only this input were dense and aligned.
  static bool needs_copy(const GeneralParams& p, const Volume& volume, int Axis::* size,
                         bool channels_last);
  static void forward(const GeneralParams& p, Context& context);
  static void input_gradient(const GeneralParams& p, const GeneralGrads& g, Context& context);
  static void weight_gradient(const GeneralParams& p, const GeneralGrads& g, Context& context);
};

}  // namespace causal_conv::gpu::strips
