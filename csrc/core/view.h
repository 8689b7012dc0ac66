// A tensor as kernels see it: a pointer, three strides and a dtype.
#pragma once

#include "core/dispatch.h"

namespace causal_conv {

// Strides count elements. An axis that the tensor lacks, or has only one of, has stride 0.
struct View {
  void* data = nullptr;
  int64_t batch_stride = 0;
  int64_t channel_stride = 0;
  int64_t time_stride = 0;
  DType dtype = DType::kOther;

  CC_INLINE explicit operator bool() const { return data != nullptr; }

  template <class T>
  CC_INLINE T* at(int64_t row, int64_t channel, int64_t t) const {
    return static_cast<T*>(data) + row * batch_stride + channel * channel_stride + t * time_stride;
  }

  // One value of an index tensor.
  CC_INLINE int64_t integer(int64_t row, int64_t t = 0) const {
    if (dtype == DType::kInt32) return *at<int32_t>(row, 0, t);
    if (dtype == DType::kInt64) return *at<int64_t>(row, 0, t);
    return *at<uint8_t>(row, 0, t);
  }
};

// Access through the run-time dtype, for whatever is off the hot path. `Math` converts 16-bit
// floats in the back end's own way.
template <class Math, class Real>
CC_INLINE Real load_any(const View& view, int64_t row, int64_t channel, int64_t t) {
  switch (view.dtype) {
    case DType::kHalf: return Math::widen(*view.at<Half>(row, channel, t));
    case DType::kBFloat16: return Math::widen(*view.at<BFloat16>(row, channel, t));
    case DType::kFloat: return *view.at<float>(row, channel, t);
    default: return static_cast<Real>(*view.at<double>(row, channel, t));
  }
}

template <class Math, class Real>
CC_INLINE void store_any(const View& view, int64_t row, int64_t channel, int64_t t, Real value) {
  const float single = static_cast<float>(value);
  switch (view.dtype) {
    case DType::kHalf: *view.at<Half>(row, channel, t) = Math::to_half(single); break;
    case DType::kBFloat16: *view.at<BFloat16>(row, channel, t) = Math::to_bfloat16(single); break;
    case DType::kFloat: *view.at<float>(row, channel, t) = single; break;
    default: *view.at<double>(row, channel, t) = value;
  }
}

}  // namespace causal_conv
