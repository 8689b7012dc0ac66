// The torch ops behind conv1d, conv2d and conv3d. Callers get their errors from
// causal_conv/_general/arguments.py, once the checks here have refused an eager call.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <vector>

#include "core/backends.h"
#include "ops/allocate.h"
#include "ops/torch_context.h"

namespace causal_conv::ops {
namespace {

using Integers = std::vector<int64_t>;

class ConvCall {
 public:
  const Argument x, weight;
  GeneralParams params;

  // `padding` holds what goes before each axis, then what goes after each.
  ConvCall(const Tensor& input, const Tensor& weight_, const Integers& stride,
           const Integers& padding, const Integers& dilation, int64_t groups, bool channels_last,
           bool allow_tf32)
      : x("input", input), weight("weight", weight_), channels_last_(channels_last) {
    const int rank = x.rank() - 2;
    if (rank < 1 || rank > kAxes || weight.rank() != x.rank() || std::ssize(stride) != rank ||
        std::ssize(dilation) != rank || std::ssize(padding) != 2 * rank || groups < 1 ||
        groups > INT32_MAX || weight.size(0) % groups || weight.size(1) * groups != x.size(1)) {
      fail("input ", x.shape(), ", weight ", weight.shape(), " and the options do not agree");
    }
    x.expect_floating();
    weight.expect_dtype_of(x);
    weight.expect_device_of(x);

    GeneralParams& p = params;
    p.dtype = x.dtype, p.allow_tf32 = allow_tf32;
    p.batch = x.size(0), p.groups = static_cast<int>(groups);
    p.in_channels = weight.size(1), p.out_channels = weight.size(0) / p.groups;
    output_sizes_ = {p.batch, p.filters()};
    Axis axes[kAxes];
    for (int i = 0; i < rank; ++i) {
      axes[i] = make_axis(2 + i, stride[i], dilation[i], padding[i], padding[rank + i]);
      output_sizes_.push_back(axes[i].out);
    }
    // Trivial axes go first, so that (n, c, length, 1) runs as the 1-D call that it is.
    for (int i = rank - 1, slot = kLastAxis; i >= 0; --i) {
      if (axes[i].is_trivial()) continue;
      p.axes[slot] = axes[i];
      dimensions_[slot--] = 2 + i;
    }
    p.x = volume(x);
    const Volume w = volume(weight);
    p.weight = {w.data, w.batch_stride * p.out_channels, w.batch_stride, w.channel_stride};
    std::ranges::copy(w.strides, p.weight.strides);
  }

  Sizes output_sizes() const { return output_sizes_; }

  Volume volume(const Argument& tensor) const {
    const auto stride = [&](int dimension) {
      return dimension < 0 || tensor.sizes[dimension] == 1 ? 0 : tensor.strides[dimension];
    };
    Volume result{tensor.data, stride(0), stride(1)};
    std::ranges::transform(dimensions_, result.strides, stride);
    return result;
  }

  // A tensor without gaps, by default in the call's layout.
  Tensor empty(Sizes sizes) const { return empty(sizes, channels_last_); }
  Tensor empty(Sizes sizes, bool channels_last) const {
    if (!channels_last) return empty_contiguous(x, sizes);
    Integers strides(sizes.size(), 1);
    int64_t stride = greater<int64_t>(sizes[1], 1);
    for (size_t i = sizes.size() - 1; i >= 2; --i) {
      strides[i] = stride;
      stride *= greater<int64_t>(sizes[i], 1);
    }
    strides[0] = stride;
    return empty_strided(x, sizes, strides, x.torch_dtype);
  }

  // Points the parameters at `x`, or at a copy that the kernels can read.
  void arrange_input(const Tensor& input, Context& context) {
    if (needs_copy(params.x, &Axis::in)) params.x = copy(input, x.sizes, "copy_input", context);
  }

  // Autograd picks the layout of dy. Dense kernels arrange it for themselves; the rest read it
  // beside x, and none is fast on two layouts at once.
  Volume arrange_gradient(const Tensor& gradient, Context& context) {
    const Volume dy = volume(Argument("dout", gradient));
    const bool has_layout = channels_last_ && params.filters() > 1
                                ? dy.channel_stride == 1
                                : dy.strides[kLastAxis] == 1 || params.axes[kLastAxis].out == 1;
    const bool serves = (has_layout || params.in_channels > 1) && !needs_copy(dy, &Axis::out);
    return serves || !dy ? dy : copy(gradient, output_sizes_, "copy_gradient", context);
  }

 private:
  bool needs_copy([[maybe_unused]] const Volume& input, [[maybe_unused]] int Axis::* size) const {
#ifdef CC_HAS_GPU
    return gpu::needs_copy(params, input, size, channels_last_);
#else
    return false;
#endif
  }

  Volume copy(const Tensor& tensor, Sizes sizes, const char* name, Context& context) {
    Tensor& dense = copies_.emplace_back(empty(sizes));
    if (context.announce(name)) torch::stable::copy_(dense, tensor);
    return volume(Argument(name, dense));
  }

  Axis make_axis(int dimension, int64_t stride, int64_t dilation, int64_t before,
                 int64_t after) const {
    const int in = x.size(dimension), taps = weight.size(dimension);
    const bool in_range = std::min({stride - 1, dilation - 1, before, after}) >= 0 &&
                          std::max({stride, dilation, before, after}) <= INT32_MAX && taps > 0;
    const int64_t padded = in_range ? in + before + after : 0;
    const int64_t span = in_range ? (taps - 1) * dilation + 1 : 1;
    if (padded > INT32_MAX || padded < span) {
      fail("stride, padding or dilation is out of range for input ", x.shape(), " and weight ",
           weight.shape());
    }
    return {.in = in,
            .out = static_cast<int>((padded - span) / stride + 1),
            .taps = taps,
            .stride = static_cast<int>(stride),
            .dilation = taps == 1 ? 1 : static_cast<int>(dilation),
            .pad = static_cast<int>(before)};
  }

  bool channels_last_;
  Integers output_sizes_;
  std::vector<Tensor> copies_;
  int dimensions_[kAxes] = {-1, -1, -1};  // of the tensors, for each of the parameters' axes
};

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

void implement_general(torch::stable::detail::StableLibrary& m) {
  m.impl("conv_forward_kernels", TORCH_BOX(&general_forward));
  m.impl("conv_backward_kernels", TORCH_BOX(&general_backward));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(causal_conv, m) {
  const std::string options =
      "int[] stride, int[] padding, int[] dilation, int groups, bool channels_last, ";
  m.def(("conv_forward_kernels(Tensor input, Tensor weight, Tensor? bias, " + options +
         "bool allow_tf32) -> Tensor")
            .c_str());
  m.def(("conv_backward_kernels(Tensor dout, Tensor input, Tensor weight, " + options +
         "bool wants_dx, bool wants_dweight, bool wants_dbias, bool allow_tf32) -> "
         "(Tensor, Tensor, Tensor)")
            .c_str());
}

CC_IMPLEMENT_OPS(implement_general)

}  // namespace causal_conv::ops
