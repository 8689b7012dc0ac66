// One output of a general convolution, by its definition.
#pragma once

#include "core/general_params.h"

// The host's pass over GPU code would warn of this pragma.
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
#define CC_NO_UNROLL _Pragma("unroll 1")
#else
#define CC_NO_UNROLL
#endif

namespace causal_conv {

// A general tensor has more axes than a View, so it is read as a flat array at a computed offset.
CC_INLINE View flat_view(void* data, DType dtype) {
  return {.data = data, .batch_stride = 1, .dtype = dtype};
}

template <class Math, class Real>
CC_INLINE Real load_element(DType dtype, void* data, int64_t offset) {
  return load_any<Math, Real>(flat_view(data, dtype), offset, 0, 0);
}

template <class Math, class Real>
CC_INLINE void compute_output(const GeneralParams& p, int sample, int filter, int d, int h, int w) {
  const Axis &depth = p.axes[0], &height = p.axes[1], &width = p.axes[2];
  const int group = filter / p.out_channels, out = filter % p.out_channels;
  Real sum = p.bias ? load_any<Math, Real>(p.bias, 0, filter, 0) : 0;
  CC_NO_UNROLL
  for (int kd = 0; kd < depth.taps; ++kd) {
    CC_NO_UNROLL
    for (int kh = 0; kh < height.taps; ++kh) {
      CC_NO_UNROLL
      for (int kw = 0; kw < width.taps; ++kw) {
        const int sd = depth.source(d, kd), sh = height.source(h, kh), sw = width.source(w, kw);
        if (!depth.holds(sd) || !height.holds(sh) || !width.holds(sw)) continue;
        CC_NO_UNROLL
        for (int in = 0; in < p.in_channels; ++in) {
          const int64_t tap = p.weight.offset(group, out, in, kd, kh, kw);
          const int64_t source = p.x.offset(sample, group * p.in_channels + in, sd, sh, sw);
          sum = Math::fma(load_element<Math, Real>(p.dtype, p.weight.data, tap),
                          load_element<Math, Real>(p.dtype, p.x.data, source), sum);
        }
      }
    }
  }
  store_any<Math>(flat_view(p.y.data, p.dtype), p.y.offset(sample, filter, d, h, w), 0, 0, sum);
}

}  // namespace causal_conv
