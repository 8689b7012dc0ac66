// The GEMM family: dense and grouped convolution as implicit matrix products.
#pragma once

#include "core/features.h"

namespace causal_conv::gpu::gemm {

// `dy` as a row a pixel, each group's channels padded to 16 bytes: itself where it is that already.
struct GradientRows {
  Volume volume;
  bool padded;
};

struct Gemm {
  static constexpr const char* kName = "gemm";
  static constexpr Features kSupports = 0;
  static Refusal refuse(const GeneralParams& p, const GeneralGrads& g);
  static void forward(const GeneralParams& p, Context& context);
  static GradientRows gradient_rows(const GeneralParams& p, const Volume& dy, Context& context);
  static void weight_gradient(const GeneralParams& p, const GeneralGrads& g, const Volume& rows,
                              Context& context);
};

}  // namespace causal_conv::gpu::gemm
