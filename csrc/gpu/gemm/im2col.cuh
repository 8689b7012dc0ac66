// The im2col matrix of an implicit GEMM. It has a row for each output pixel, and a column for each
// tap and input channel. Its columns come in runs, which are padded to whole chunks of 16 bytes. A
// run is the channels of one tap. Where they are too few to fill a chunk, the matrix is folded: a
// run is then the taps along the last axis, of one channel.
#pragma once

#include <algorithm>

#include "gpu/device/volume.cuh"
#include "gpu/gemm/panels.cuh"

namespace causal_conv::gpu::gemm {

// Numbers a batch's pixels.
struct PixelGrid {
  Divisor width, height, depth;

  explicit PixelGrid(const GeneralParams& p)
      : width(p.axes[2].out), height(p.axes[1].out), depth(p.axes[0].out) {}

  CC_DEVICE Pixel locate(int index) const {
    const auto [rest, w] = width.divide(index);
    const auto [plane, h] = height.divide(rest);
    const auto [sample, d] = depth.divide(plane);
    return {sample, d, h, w};
  }
};

// What a row or a column of the matrix adds to an address in `x`, and to the position along each
// axis. A row or column beyond the matrix lies at kNowhere, so that it reads as padding.
struct Displacement {
  static constexpr int kNowhere = -kMaxLength;

  int64_t offset;
  int along[kAxes];
};

struct Column : Displacement {
  int left_in_run;
};

struct Tap {
  int d, h, w, channel;
};

template <class T>
struct Im2col {
  GeneralParams p;
  PixelGrid grid{p};
  bool folded = folds(p);
  int run = folded ? p.axes[2].taps : p.in_channels;
  Divisor run_chunks{ceil_div(run, kChunk<T>)};
  Divisor row_runs{folded ? p.in_channels : p.axes[2].taps}, filter_height{p.axes[1].taps};
  // The matrix has `pixels` rows of `chunks` chunks. `Gemm::refuse` ensures that all these fit.
  int pixels = int(p.out_pixels() * p.batch);
  int chunks = p.axes[0].taps * p.axes[1].taps * row_runs.value() * run_chunks.value();
  int channel_stride = int(p.x.channel_stride);
  int strides[kAxes] = {int(p.x.strides[0]), int(p.x.strides[1]), int(p.x.strides[2])};
  int run_stride = folded ? strides[kLastAxis] : channel_stride;

  static bool folds(const GeneralParams& p) {
    const Axis& last = p.axes[kLastAxis];
    return p.in_channels < kChunk<T> && last.dilation == 1 &&
           int64_t{p.in_channels} * ceil_div(last.taps, kChunk<T>) < last.taps;
  }

  // Whether every chunk is 16 aligned bytes of `x`.
  bool has_chunks() const {
    return p.in_channels % kChunk<T> == 0 &&
           packs_along(p.x, p.x.channel_stride, kChunk<T>, p.dtype);
  }

  // An offset within a sample of `x`. Its strides fit in an int, which makes each term one
  // instruction.
  CC_DEVICE int64_t offset(int channel, int d, int h, int w) const {
    return int64_t{channel} * channel_stride + int64_t{d} * strides[0] + int64_t{h} * strides[1] +
           int64_t{w} * strides[2];
  }

  CC_DEVICE Displacement row(int index) const {
    const Pixel at = grid.locate(lesser(index, pixels - 1));
    const int d = p.axes[0].source(at.d, 0), h = p.axes[1].source(at.h, 0);
    const int w = p.axes[2].source(at.w, 0);
    return {at.sample * p.x.batch_stride + offset(0, d, h, w),
            {index < pixels ? d : Displacement::kNowhere, h, w}};
  }

  // The first element of a chunk. With `kMayFold` false, the matrix is known not to be folded.
  template <bool kMayFold = true>
  CC_DEVICE Tap tap(int chunk) const {
    const auto [index, within_run] = run_chunks.divide(chunk);
    const auto [rest, within_row] = row_runs.divide(index);
    const auto [d, h] = filter_height.divide(rest);
    const int element = within_run * kChunk<T>;
    return kMayFold && folded ? Tap{d, h, element, within_row} : Tap{d, h, within_row, element};
  }

  // The column of an element. `row` counts a filter's rows along the depth and the height.
  CC_DEVICE int index_of(int row, int w, int channel) const {
    const int index = row * row_runs.value() + (folded ? channel : w);
    return index * run_chunks.value() * kChunk<T> + (folded ? w : channel);
  }

  template <bool kMayFold>
  CC_DEVICE Column column(int group, int chunk) const {
    const Tap at = tap<kMayFold>(lesser(chunk, chunks - 1));
    const int d = at.d * p.axes[0].dilation, h = at.h * p.axes[1].dilation;
    const int w = at.w * p.axes[2].dilation;
    return {{offset(group * p.in_channels + at.channel, d, h, w),
             {chunk < chunks ? d : Displacement::kNowhere, h, w}},
            run - (kMayFold && folded ? at.w : at.channel)};
  }

  // Whether an element lies inside `x` along the first `kCount` axes.
  template <int kCount = kAxes>
  CC_DEVICE bool holds(const Displacement& row, const Displacement& column) const {
    bool inside = true;
#pragma unroll
    for (int i = 0; i < kCount; ++i) inside &= p.axes[i].holds(row.along[i] + column.along[i]);
    return inside;
  }

  CC_DEVICE const T* address(const Displacement& row, const Displacement& column) const {
    return static_cast<const T*>(p.x.data) + row.offset + column.offset;
  }
};

// Whether each channel's pixels, as many as the output has, make aligned packs of `count`.
inline bool packs_planes(const GeneralParams& p, const Volume& volume, int count) {
  return has_pixel_pitch(p, volume, 1) && p.out_pixels() % count == 0 &&
         volume.batch_stride % count == 0 && volume.channel_stride % count == 0 &&
         is_aligned(volume.data, count * size_of(p.dtype));
}

// The 1x1 convolution whose im2col matrix is `volume`. `size` is &Axis::in or &Axis::out.
inline GeneralParams pointwise_on(GeneralParams p, const Volume& volume, int channels,
                                  int Axis::* size) {
  p.x = volume, p.in_channels = channels;
  for (Axis& axis : p.axes) axis = {.in = axis.*size, .out = axis.*size};
  return p;
}

// Whether the im2col matrix is the transpose of each sample, in aligned chunks.
template <class T>
bool has_planes(const GeneralParams& p) {
  return sizeof(T) == 2 && std::ranges::all_of(p.axes, &Axis::is_identity) &&
         packs_planes(p, p.x, kChunk<T>);
}

}  // namespace causal_conv::gpu::gemm
