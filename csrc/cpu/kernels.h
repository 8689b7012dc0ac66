// The only door between baseline code and the builds of simd/kernels.cpp.
#pragma once

#include "core/depthwise_params.h"
#include "core/dynamic_params.h"
#include "core/tree.h"
#include "cpu/plan.h"

namespace causal_conv::cpu {

// Whole heads before their norm, channel-last and in the type that arithmetic is done in.
struct Heads {
  View y;  // each token has room for a whole number of vectors
  int channels, size;
  double eps;
};

struct Kernels {
  const char* name;
  int real_size;  // bytes of the type that arithmetic is done in

  // In a single step it stores the states too.
  void (*forward)(const DepthwiseParams&, const Share&);
  // Leaves each span's filter gradient in `partial_sums`: (span, tap, channel), the bias's last.
  void (*backward)(const DepthwiseParams&, const DepthwiseGrads&, void* partial_sums, const Share&);
  // The items of these three are (sequence, block).
  void (*final_states)(const DepthwiseParams&, const Share&);
  void (*initial_gradients)(const DepthwiseParams&, const DepthwiseGrads&, const Share&);
  void (*tree_forward)(const TreeParams&, const int* parents, const Share&);

  // A block of these three is a head. `partial_sums` is the bias's gradient: (span, channel).
  void (*dynamic_forward)(const DynamicParams&, const Share&);
  void (*dynamic_backward)(const DynamicParams&, const DynamicGrads&, void* partial_sums,
                           const Share&);
  void (*dynamic_initial_gradients)(const DynamicParams&, const DynamicGrads&, const Share&);

  // The items of these two are tokens. Both overwrite `y`: the second with its gradient.
  void (*normalise)(const Heads&, const View& out, const Share&);
  void (*norm_gradients)(const Heads&, const View& dy, const Share&);
};

// clang-format off
namespace baseline { extern const Kernels kKernels; }  // SSE2, NEON, or what the compiler targets
namespace avx2 { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
namespace fp64 { extern const Kernels kKernels; }  // on the baseline's instructions
// clang-format on

}  // namespace causal_conv::cpu
