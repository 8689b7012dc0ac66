// Compiled once for each instruction set, and once for fp64: see vector.h and cmake/cpu.cmake.
#include "cpu/kernels.h"

#include "cpu/simd/backward.h"
#include "cpu/simd/dynamic.h"
#include "cpu/simd/forward.h"
#include "cpu/simd/norm.h"
#include "cpu/simd/tree.h"

namespace causal_conv::cpu::CC_ISA {

// A constant, so that no code of this build runs before the processor has been asked.
constinit const Kernels kKernels = {
    .name = CC_SET_NAME,
    .real_size = sizeof(Real),
    .forward = forward,
    .backward = backward,
    .final_states = final_states,
    .initial_gradients = initial_gradients,
    .tree_forward = tree_forward,
    .dynamic_forward = dynamic_forward,
    .dynamic_backward = dynamic_backward,
    .dynamic_initial_gradients = dynamic_initial_gradients,
    .normalise = normalise,
    .norm_gradients = norm_gradients,
};

}  // namespace causal_conv::cpu::CC_ISA
