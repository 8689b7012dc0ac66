// General convolution by its definition in core/general_params.h, for any dtype, size and strides.
//
// Grid:    forward, one thread for each output. For the weight's gradient, one warp for each
//          weight.
// Thread:  loops over the whole sum, and reads every tensor through its run-time dtype.
// Memory:  no shared memory.
// Why:     it serves fp64, and the calls that are too large or too empty for the other families.
#include "core/general_formula.h"
#include "gpu/device/grid_stride.cuh"
#include "gpu/generic/family.cuh"

namespace causal_conv::gpu::generic {
namespace {

// Takes the fastest-changing index off a flat one.
CC_DEVICE int take(int64_t& index, int size) {
  const int64_t rest = index / size;
  const int taken = static_cast<int>(index - rest * size);
  index = rest;
  return taken;
}

template <class Real>
__global__ void generic_conv_kernel(CC_PARAM GeneralParams p) {
  const Axis &depth = p.axes[0], &height = p.axes[1], &width = p.axes[2];
  for_each_item(p.out_pixels() * p.batch * p.filters(), [&](int64_t index) {
    const int w = take(index, width.out), h = take(index, height.out), d = take(index, depth.out);
    const int filter = take(index, p.filters());
    compute_output<Math, Real>(p, static_cast<int>(index), filter, d, h, w);
  });
}

// A filter's bias counts as its last weight, whose input is 1. Each lane takes every 32nd pixel.
template <class Real>
__global__ void generic_weight_gradient_kernel(CC_PARAM GeneralParams p, CC_PARAM GeneralGrads g) {
  const Axis &depth = p.axes[0], &height = p.axes[1], &width = p.axes[2];
  const int64_t weights = p.taps() * p.in_channels;
  for_each_item((weights + 1) * p.filters() * kWarp, [&](int64_t index) {
    const int lane = take(index, kWarp), filter = take(index, p.filters());
    const bool is_bias = index == weights;
    const int64_t tap = index % p.taps();
    const int kw = take(index, width.taps), kh = take(index, height.taps);
    const int kd = take(index, depth.taps);
    const int channel = filter / p.out_channels * p.in_channels + static_cast<int>(index);
    Real sum = 0;
#pragma unroll 1
    for (int64_t pixel = lane; pixel < p.out_pixels() * p.batch; pixel += kWarp) {
      int64_t rest = pixel;
      const int w = take(rest, width.out), h = take(rest, height.out), d = take(rest, depth.out);
      const int sample = static_cast<int>(rest);
      const int sd = depth.source(d, kd), sh = height.source(h, kh), sw = width.source(w, kw);
      if (!is_bias && !(depth.holds(sd) && height.holds(sh) && width.holds(sw))) continue;
      const int64_t source = p.x.offset(sample, channel, sd, sh, sw);
      const Real x = is_bias ? 1 : load_element<Math, Real>(p.dtype, p.x.data, source);
      const int64_t output = g.dy.offset(sample, filter, d, h, w);
      sum = Math::fma(load_element<Math, Real>(p.dtype, g.dy.data, output), x, sum);
    }
    sum = warp_sum(sum);
    const View& target = is_bias ? g.dbias : g.dweight;
    if (lane == 0 && target) store_any<Math>(target, is_bias ? 0 : index, filter, tap, sum);
  });
}

__global__ void fill_zeros_kernel(char* data, int64_t bytes) {
  for_each_item(ceil_div(bytes, 16), [&](int64_t index) {
    if (16 * index + 16 <= bytes) return store_vector(data + 16 * index, uint4{0, 0, 0, 0});
    for (int64_t i = 16 * index; i < bytes; ++i) data[i] = 0;
  });
}

}  // namespace

void forward(const GeneralParams& p, Context& context) {
  dispatch_real(p.dtype, [&]<class Real>(Tag<Real>) {
    launch(context, "generic_conv", generic_conv_kernel<Real>,
           grid_for_items(p.out_pixels() * p.batch * p.filters()), p);
  });
}

void weight_gradient(const GeneralParams& p, const GeneralGrads& g, Context& context) {
  dispatch_real(p.dtype, [&]<class Real>(Tag<Real>) {
    launch(context, "generic_weight_gradient", generic_weight_gradient_kernel<Real>,
           grid_for_items((p.taps() * p.in_channels + 1) * p.filters() * kWarp), p, g);
  });
}

void fill_zeros(void* data, int64_t bytes, Context& context) {
  launch(context, "fill_zeros", fill_zeros_kernel, grid_for_items(ceil_div(bytes, 16)),
         static_cast<char*>(data), bytes);
}

}  // namespace causal_conv::gpu::generic
