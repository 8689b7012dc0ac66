// Chooses the kernels of dynamic convolution, from its arguments alone.
#include "core/backends.h"
#include "gpu/device/platform.cuh"
#include "gpu/dynamic/family.cuh"
#include "gpu/generic/family.cuh"

namespace causal_conv::gpu {
namespace {

using dynamic::Banded, dynamic::Strided;

bool is_banded(const DynamicParams& p, const DynamicGrads& g, Context& context) {
  if (has_tensor_cores(context)) return takes<Banded>(p, g, context);
  context.decline(Banded::kName, "a GPU without tensor cores");
  return false;
}

}  // namespace

void dynamic_forward(const DynamicParams& p, Context& context) {
  if (is_banded(p, {}, context)) return Banded::forward(p, context);
  takes<Strided>(p, DynamicGrads{}, context) ? Strided::forward(p, context)
                                             : generic::forward(p, context);
}

void dynamic_backward(const DynamicParams& p, const DynamicGrads& g, Context& context) {
  if (is_banded(p, g, context)) return Banded::backward(p, g, context);
  if (g.dinitial) generic::initial_gradient(p, g, context);
  if (g.dbias) generic::bias_gradient(p, g, context);
  takes<Strided>(p, g, context) ? Strided::backward(p, g, context)
                                : generic::backward(p, g, context);
}

}  // namespace causal_conv::gpu
