// The GEMM family: dense and grouped convolution as implicit matrix products.
#pragma once

#include "core/features.h"
#include "core/polyphase.h"
#include "core/prologue_params.h"

namespace causal_conv::gpu::gemm {

struct Gemm {
  static constexpr const char* kName = "gemm";
  static constexpr Features kSupports = 0;
  static Refusal refuse(const GeneralParams& p, const GeneralGrads& g);
  static void forward(const GeneralParams& p, const PhaseGroup& phases, Context& context);
  // Only Hopper's kernel has an epilogue. If that does not take the call, nothing has started.
  static bool try_fused(const GeneralParams& p, const PhaseGroup& phases, const Epilogue& epilogue,
                        Context& context);
  // Computes the gradients of the weight and the bias, where they are wanted. Returns `dy` in the
  // layout that the input's gradient reads fastest, which may be a channels-last copy.
  static Volume backward(const GeneralParams& p, const GeneralGrads& g, Context& context);
};

}  // namespace causal_conv::gpu::gemm
