// Chooses the kernels of dynamic convolution, from its arguments alone.
#include "core/backends.h"
#include "gpu/dynamic/family.cuh"
#include "gpu/generic/family.cuh"

namespace causal_conv::gpu {

using dynamic::Rows, dynamic::Strided, dynamic::Tiled;

void dynamic_forward(const DynamicParams& p, Context& context) {
  if (takes<Tiled>(p, DynamicGrads{}, context)) return Tiled::forward(p, context);
  if (takes<Rows>(p, DynamicGrads{}, context)) return Rows::forward(p, context);
  takes<Strided>(p, DynamicGrads{}, context) ? Strided::forward(p, context)
                                             : generic::forward(p, context);
}

void dynamic_backward(const DynamicParams& p, const DynamicGrads& g, Context& context) {
  if (takes<Tiled>(p, g, context)) return Tiled::backward(p, g, context);
  if (takes<Rows>(p, g, context)) return Rows::backward(p, g, context);
  if (g.dbias) generic::bias_gradient(p, g, context);
  takes<Strided>(p, g, context) ? Strided::backward(p, g, context)
                                : generic::backward(p, g, context);
}

}  // namespace causal_conv::gpu
