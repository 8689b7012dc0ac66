// How a general convolution's tensors lie in memory, for the direct and GEMM families.
#pragma once

#include "core/features.h"
#include "gpu/device/pack.cuh"

namespace causal_conv::gpu {

struct Pixel {
  int sample, d, h, w;
};

CC_DEVICE void prefetch_to_l2([[maybe_unused]] const void* address, [[maybe_unused]] int bytes) {
#if CC_SM
  constexpr int kLineBytes = 128;
#pragma unroll 1
  for (int i = 0; i < bytes; i += kLineBytes) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(address) + i));
  }
#endif
}

inline bool has_int_strides(const Volume& v) {
  return greater(v.strides[0], greater(v.strides[1], v.strides[2])) <= INT32_MAX;
}

// The limits that the direct and GEMM families share. Their kernels hold positions and the strides
// along an axis in an int, and look up to kOvershoot outputs beyond the end of an axis.
inline Refusal refuse_extents(const GeneralParams& p, const GeneralGrads& g) {
  constexpr int64_t kOvershoot = 16;
  if (!p.x || !p.weight.data) return "an empty tensor";
  for (const Volume* volume : {&p.x, &p.y, &g.dy, &g.dx}) {
    if (!has_int_strides(*volume)) return "a stride of 2^31 elements or more";
  }
  for (const Axis& a : p.axes) {
    const int64_t reach = (a.out + kOvershoot) * a.stride + int64_t{a.taps} * a.dilation;
    if (greater<int64_t>(a.in, reach + greater(a.pad, -a.pad)) >= kMaxLength)
      return "an axis this long";
  }
  return nullptr;
}

// Whether the volume can be read along one axis in aligned packs of `count` elements. That axis is
// named by a reference to its stride, which must be one of the volume's own members.
inline bool packs_along(const Volume& volume, const int64_t& inner_stride, int count, DType dtype) {
  for (const int64_t* stride : {&volume.batch_stride, &volume.channel_stride, &volume.strides[0],
                                &volume.strides[1], &volume.strides[2]}) {
    if (stride == &inner_stride ? *stride != 1 : *stride % count != 0) return false;
  }
  return is_aligned(volume.data, count * size_of(dtype));
}

// Whether a sample's pixels, as many as the output has, follow each other `pitch` elements apart.
inline bool has_pixel_pitch(const GeneralParams& p, const Volume& volume, int64_t pitch) {
  for (int i = kLastAxis; i >= 0; pitch *= p.axes[i--].out) {
    if (p.axes[i].out > 1 && volume.strides[i] != pitch) return false;
  }
  return true;
}

}  // namespace causal_conv::gpu
