// The kernel families of general convolution. conv.cu chooses among them.
#pragma once

#include "core/conv_params.h"
#include "gpu/pack.cuh"

namespace causal_conv::gpu {

// One input channel a group, on the ordinary arithmetic units.
bool direct_serves(const ConvParams& p, const ConvGrads& g);
void direct_forward(const ConvParams& p, Context& context);
void direct_weight_gradient(const ConvParams& p, const ConvGrads& g, Context& context);
// For 3 taps at stride 2, whose phases would each write every other element.
bool direct_input_gradient_serves(const ConvParams& p);
void direct_input_gradient(const ConvParams& p, const ConvGrads& g, Context& context);

// Dense and grouped convolution as matrix products.
bool gemm_serves(const ConvParams& p, const ConvGrads& g);
void gemm_forward(const ConvParams& p, Context& context);
// `dy` as a row a pixel, each group's channels padded to 16 bytes: itself where it is that already.
struct GradientRows {
  Volume volume;
  bool padded;
};
GradientRows gemm_gradient_rows(const ConvParams& p, const Volume& dy, Context& context);
void gemm_weight_gradient(const ConvParams& p, const ConvGrads& g, const Volume& rows,
                          Context& context);

// Any call at all.
void plain_conv_forward(const ConvParams& p, Context& context);
void plain_weight_gradient(const ConvParams& p, const ConvGrads& g, Context& context);
void fill_zeros(void* data, int64_t bytes, Context& context);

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
inline bool has_pixel_pitch(const ConvParams& p, const Volume& volume, int64_t pitch) {
  for (int i = kLastAxis; i >= 0; pitch *= p.axes[i--].out) {
    if (p.axes[i].out > 1 && volume.strides[i] != pitch) return false;
  }
  return true;
}

}  // namespace causal_conv::gpu
