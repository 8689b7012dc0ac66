// Tests of how a general convolution's tensors lie in memory.
#pragma once

#include "core/general_params.h"
#include "gpu/device/pack.cuh"

namespace causal_conv::gpu {

// Whether every run of `count` elements that starts at a multiple of `count` along the axis of
// `inner_stride`, one of the volume's own strides, is one aligned pack.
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
