// The direct family: general convolution with one input channel a group, on the ordinary
// arithmetic units.
#pragma once

#include "core/features.h"

namespace causal_conv::gpu::direct {

struct Direct {
  static constexpr const char* kName = "direct";
  static constexpr Features kSupports = 0;
  static Refusal refuse(const GeneralParams& p, const GeneralGrads& g);
  static void forward(const GeneralParams& p, Context& context);
  static void weight_gradient(GeneralParams p, GeneralGrads g, Context& context);
};

}  // namespace causal_conv::gpu::direct
