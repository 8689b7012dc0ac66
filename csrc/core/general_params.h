// General convolution in one, two or three dimensions. A lower rank has leading axes of size 1.
//
//   y[n, g * out_channels + o, p] = bias[g * out_channels + o] +
//       sum_{i, k} weight[g, o, i, k] * x[n, g * in_channels + i, p * stride + k * dilation - pad]
//
// where `p` and `k` run over the three axes, and `x` is zero outside its bounds.
#pragma once

#include "core/view.h"

namespace causal_conv {

inline constexpr int kAxes = 3;
inline constexpr int kLastAxis = kAxes - 1;

struct Axis {
  int in = 1, out = 1, taps = 1;
  int stride = 1, dilation = 1;
  int pad = 0;  // before the input; `out` implies the padding after it

  CC_INLINE int source(int position, int tap) const {
    return position * stride - pad + tap * dilation;
  }
  CC_INLINE bool holds(int source) const {
    return static_cast<unsigned>(source) < static_cast<unsigned>(in);
  }
  bool is_identity() const { return taps == 1 && stride == 1 && pad == 0 && in == out; }
  bool is_trivial() const { return is_identity() && in == 1; }
};

// An input, an output or the gradient of one. As in a View, an axis of size 1 has stride 0.
struct Volume {
  void* data = nullptr;
  int64_t batch_stride = 0, channel_stride = 0, strides[kAxes] = {};

  CC_INLINE explicit operator bool() const { return data != nullptr; }

  CC_INLINE int64_t offset(int sample, int channel, int d, int h, int w) const {
    return sample * batch_stride + channel * channel_stride + d * strides[0] + h * strides[1] +
           w * strides[2];
  }
  template <class T>
  CC_INLINE T* at(int sample, int channel, int d, int h, int w) const {
    return static_cast<T*>(data) + offset(sample, channel, d, h, w);
  }
};

// Strides may be negative: the input's gradient is a convolution with the filters reversed.
struct Filters {
  void* data = nullptr;
  int64_t group_stride = 0, out_stride = 0, in_stride = 0, strides[kAxes] = {};

  CC_INLINE int64_t offset(int group, int out, int in, int d, int h, int w) const {
    return group * group_stride + out * out_stride + in * in_stride + d * strides[0] +
           h * strides[1] + w * strides[2];
  }
};

struct GeneralParams {
  DType dtype = DType::kOther;  // of every tensor
  bool allow_tf32 = false;
  int batch = 0, groups = 1;
  int in_channels = 0, out_channels = 0;  // of one group
  Axis axes[kAxes];

  Volume x, y;
  Filters weight;
  View bias;  // (-, channel, -)

  CC_INLINE int filters() const { return groups * out_channels; }
  CC_INLINE int64_t taps() const { return int64_t{axes[0].taps} * axes[1].taps * axes[2].taps; }
  // Of one sample.
  CC_INLINE int64_t in_pixels() const { return int64_t{axes[0].in} * axes[1].in * axes[2].in; }
  CC_INLINE int64_t out_pixels() const { return int64_t{axes[0].out} * axes[1].out * axes[2].out; }
};

// Only the gradients that are wanted are present. Neither `dx` nor `dweight` has gaps.
struct GeneralGrads {
  Volume dy, dx;
  View dweight;  // (input channel, filter, tap), laid out as the weight is
  View dbias;    // (-, channel, -); never without `dweight`
};

}  // namespace causal_conv
