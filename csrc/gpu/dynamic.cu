// Chooses the kernels of dynamic convolution, from its arguments alone.
#include "core/backends.h"
#include "gpu/dynamic/family.cuh"
#include "gpu/generic/family.cuh"

namespace causal_conv::gpu {

void dynamic_forward(const DynamicParams& p, Context& context) {
  if (takes<dynamic::Tiled>(p, DynamicGrads{}, context)) return dynamic::Tiled::forward(p, context);
  generic::forward(p, context);
}

void dynamic_backward(const DynamicParams& p, const DynamicGrads& g, Context& context) {
  if (takes<dynamic::Tiled>(p, g, context)) return dynamic::Tiled::backward(p, g, context);
  generic::backward(p, g, context);
}

}  // namespace causal_conv::gpu
