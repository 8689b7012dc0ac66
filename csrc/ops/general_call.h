// Turns the tensors and options of a general convolution into its parameters.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <vector>

#include "core/backends.h"
#include "ops/allocate.h"
#include "ops/torch_context.h"

namespace causal_conv::ops {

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
    return channels_last ? empty_channels_last(x, sizes) : empty_contiguous(x, sizes);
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

}  // namespace causal_conv::ops
