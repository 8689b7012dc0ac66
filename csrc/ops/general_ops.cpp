// The torch ops behind conv1d, conv2d and conv3d. Callers get their errors from
// causal_conv/_general/arguments.py, once the checks here have refused an eager call.
#include "ops/general_call.h"

namespace causal_conv::ops {
namespace {

void expect_gpu(const Argument& x) {
  if (!runs_gpu_kernels(x)) fail("general convolution has no CPU op: call conv1d, 2d or 3d");
}

Tensor general_forward(Tensor input, Tensor weight, OptionalTensor bias_, Integers stride,
                       Integers padding, Integers dilation, int64_t groups, bool channels_last,
                       bool allow_tf32) {
  ConvCall call(input, weight, stride, padding, dilation, groups, channels_last, allow_tf32);
  GeneralParams& p = call.params;
  const Argument bias("bias", bias_);
  bias.expect_shape({p.filters()}, "one value an output channel");
  bias.expect_dtype_of(call.x);
  bias.expect_device_of(call.x);
  expect_gpu(call.x);

  const Tensor y = call.empty(call.output_sizes());
  p.bias = bias.view(-1, 0, -1);
  p.y = call.volume(Argument("output", y, Access::kWrite));
  TorchContext context(call.x);
  call.arrange_input(input, context);
#ifdef CC_HAS_GPU
  gpu::general_forward(p, context);
#endif
  return y;
}

// Returns dx, dweight and dbias. A placeholder stands for each one that is not wanted.
std::tuple<Tensor, Tensor, Tensor> general_backward(Tensor dy, Tensor input, Tensor weight,
                                                    Integers stride, Integers padding,
                                                    Integers dilation, int64_t groups,
                                                    bool channels_last, bool wants_dx,
                                                    bool wants_dweight, bool wants_dbias,
                                                    bool allow_tf32) {
  ConvCall call(input, weight, stride, padding, dilation, groups, channels_last, allow_tf32);
  const GeneralParams& p = call.params;
  const Argument incoming("dout", dy);
  incoming.expect_shape(call.output_sizes(), "that of the output");
  incoming.expect_dtype_of(call.x);
  incoming.expect_device_of(call.x);
  if (wants_dbias && !wants_dweight) fail("the bias's gradient comes only with the weight's");
  expect_gpu(call.x);

  const auto none = [&] { return empty_placeholder(call.x); };
  const Tensor dx = wants_dx ? call.empty(call.x.sizes) : none();
  const bool channels_inside = p.in_channels > 1 && p.weight.in_stride == 1;
  const Tensor dweight = wants_dweight ? call.empty(call.weight.sizes, channels_inside) : none();
  const Tensor dbias = wants_dbias ? empty_contiguous(call.x, call.weight.sizes.first(1)) : none();
  GeneralGrads g;
  if (wants_dx) g.dx = call.volume(Argument("dx", dx, Access::kWrite));
  g.dweight = {Argument("dweight", dweight, Access::kWrite).data, channels_inside ? 1 : p.taps(),
               p.in_channels * p.taps(), channels_inside ? p.in_channels : 1, p.dtype};
  g.dbias = Argument("dbias", dbias, Access::kWrite).view(-1, 0, -1);

  TorchContext context(call.x);
  call.arrange_input(input, context);
  g.dy = call.arrange_gradient(dy, context);
#ifdef CC_HAS_GPU
  gpu::general_backward(p, g, context);
#endif
  return {dx, dweight, dbias};
}

void implement_general(Library& m) {
  m.impl("conv_forward_kernels", TORCH_BOX(&general_forward));
  m.impl("conv_backward_kernels", TORCH_BOX(&general_backward));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(causal_conv, m) {
  const std::string options =
      "int[] stride, int[] padding, int[] dilation, int groups, bool channels_last, ";
  define(m, "conv_forward_kernels",
         "Tensor input, Tensor weight, Tensor? bias, " + options + "bool allow_tf32");
  define(m, "conv_backward_kernels",
         "Tensor dout, Tensor input, Tensor weight, " + options +
             "bool wants_dx, bool wants_dweight, bool wants_dbias, bool allow_tf32",
         "(Tensor, Tensor, Tensor)");
}

CC_IMPLEMENT_OPS(implement_general)

}  // namespace causal_conv::ops
