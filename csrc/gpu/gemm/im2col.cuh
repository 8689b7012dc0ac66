// The im2col matrix of an implicit GEMM, and the loaders that bring its tiles to shared memory.
//
// That matrix has a row for each output pixel, and a column for each (tap, channel). It is never
// stored: blocks read their tiles of it straight from `x`. Each tap's channels are padded to whole
// chunks of 16 bytes, so no chunk spans two taps.
#pragma once

#include "gpu/device/volume.cuh"
#include "gpu/gemm/panels.cuh"

namespace causal_conv::gpu::gemm {

// What a row or a column of the matrix adds to an address in `x`, and to the position along each
// axis. A row or column beyond the matrix lies at kNowhere, so that it reads as padding.
struct Displacement {
  static constexpr int kNowhere = -kMaxLength;

  int64_t offset;
  int along[kAxes];
};

struct Column : Displacement {
  int channels_left;
};

template <class T>
struct Im2col {
  GeneralParams p;
  Divisor out_width{p.axes[2].out}, out_height{p.axes[1].out}, out_depth{p.axes[0].out};
  Divisor filter_width{p.axes[2].taps}, filter_height{p.axes[1].taps};
  Divisor tap_chunks{ceil_div(p.in_channels, kChunk<T>)};
  // The matrix has `pixels` rows of `chunks` chunks. `Gemm::refuse` ensures that all these fit.
  int pixels = int(p.out_pixels() * p.batch), chunks = int(p.taps() * tap_chunks.value());
  int channel_stride = int(p.x.channel_stride);
  int strides[kAxes] = {int(p.x.strides[0]), int(p.x.strides[1]), int(p.x.strides[2])};

  // Whether each group's `channels` make aligned chunks, in `x` or in the output.
  bool has_chunks(const Volume& v, int channels) const {
    return channels % kChunk<T> == 0 && packs_along(v, v.channel_stride, kChunk<T>, p.dtype);
  }

  CC_DEVICE Pixel pixel(int index) const {
    const auto [rest, w] = out_width.divide(index);
    const auto [plane, h] = out_height.divide(rest);
    const auto [sample, d] = out_depth.divide(plane);
    return {sample, d, h, w};
  }

  // The first channel of a pixel, in a tensor shaped like the output.
  CC_DEVICE int64_t offset_in(const Volume& volume, int index) const {
    const Pixel at = pixel(index);
    return volume.offset(at.sample, 0, at.d, at.h, at.w);
  }

  // An offset within a sample of `x`. Its strides fit in an int, which makes each term one
  // instruction.
  CC_DEVICE int64_t offset(int channel, int d, int h, int w) const {
    return int64_t{channel} * channel_stride + int64_t{d} * strides[0] + int64_t{h} * strides[1] +
           int64_t{w} * strides[2];
  }

  CC_DEVICE Displacement row(int index) const {
    const Pixel at = pixel(lesser(index, pixels - 1));
    const int d = p.axes[0].source(at.d, 0), h = p.axes[1].source(at.h, 0);
    const int w = p.axes[2].source(at.w, 0);
    return {at.sample * p.x.batch_stride + offset(0, d, h, w),
            {d, h, index < pixels ? w : Displacement::kNowhere}};
  }

  struct Tap {
    int d, h, w, channel;
  };

  CC_DEVICE Tap tap(int chunk) const {
    const auto [index, within_tap] = tap_chunks.divide(chunk);
    const auto [rest, w] = filter_width.divide(index);
    const auto [d, h] = filter_height.divide(rest);
    return {d, h, w, within_tap * kChunk<T>};
  }

  CC_DEVICE Column column(int group, int chunk) const {
    const Tap at = tap(lesser(chunk, chunks - 1));
    const int d = at.d * p.axes[0].dilation, h = at.h * p.axes[1].dilation;
    const int w = at.w * p.axes[2].dilation;
    return {{offset(group * p.in_channels + at.channel, d, h, w),
             {d, h, chunk < chunks ? w : Displacement::kNowhere}},
            p.in_channels - at.channel};
  }

  CC_DEVICE bool holds(const Displacement& row, const Displacement& column) const {
    bool inside = true;
#pragma unroll
    for (int i = 0; i < kAxes; ++i) inside &= p.axes[i].holds(row.along[i] + column.along[i]);
    return inside;
  }

  CC_DEVICE const T* address(const Displacement& row, const Displacement& column) const {
    return static_cast<const T*>(p.x.data) + row.offset + column.offset;
  }
};

// A block's first tile of the im2col matrix. Forward moves on from there along the columns, and
// the weight's gradient along the rows.
struct TileOrigin {
  int group, row, chunk;
};

// A loader fills a panel with the tile of each step in turn. An asynchronous one does that in
// `start`, some steps ahead. One that goes through registers fills those in `fetch`, a step ahead,
// and empties them in `finish`. `kTransposed` says that a panel's rows run across the product's
// inner dimension, not along it. With `kAlongRows`, steps move down the im2col matrix.
struct Loader {
  static constexpr bool kHoldsTile = false;

  CC_DEVICE void start(int, char*) {}
  CC_DEVICE void fetch(int) {}
  CC_DEVICE void finish(char*) const {}
};

// For channels-last input. A chunk is one asynchronous copy, and eight lanes copy 128 bytes.
template <class T, bool kAlongRows>
class CopyLoader : public Loader {
  static constexpr int kRows = kAlongRows ? kTileDepth<T> : kTileHeight;
  static constexpr int kRowStep = kThreads / kSwizzleChunks;
  static constexpr int kOwnRows = kRows / kRowStep, kOwnColumns = kThreadChunks / kOwnRows;

 public:
  static constexpr bool kTransposed = kAlongRows;

  CC_DEVICE CopyLoader(const Im2col<T>& x, TileOrigin origin) : x_(x), tile_(origin) {
    kAlongRows ? seek_columns(0) : seek_rows(0);
  }

  CC_DEVICE void start(int step, char* to) {
    kAlongRows ? seek_rows(step) : seek_columns(step);
#pragma unroll
    for (int n = 0; n < kThreadChunks; ++n) {
      const int i = n / kOwnColumns, j = n % kOwnColumns;
      copy_async(Panel<T, kRows>{to}.at(own_row(i), own_chunk(j) * kChunk<T>),
                 x_.address(rows_[i], columns_[j]), x_.holds(rows_[i], columns_[j]));
    }
  }

 private:
  static CC_DEVICE int own_row(int i) { return threadIdx.x / kSwizzleChunks + i * kRowStep; }
  static CC_DEVICE int own_chunk(int j) {
    return threadIdx.x % kSwizzleChunks + j * kSwizzleChunks;
  }

  CC_DEVICE void seek_rows(int step) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) rows_[i] = x_.row(tile_.row + step * kRows + own_row(i));
  }
  CC_DEVICE void seek_columns(int step) {
#pragma unroll
    for (int j = 0; j < kOwnColumns; ++j) {
      columns_[j] = x_.column(tile_.group, tile_.chunk + step * kSwizzleChunks + own_chunk(j));
    }
  }

  const Im2col<T>& x_;
  TileOrigin tile_;
  Displacement rows_[kOwnRows];
  Column columns_[kOwnColumns];
};

[[maybe_unused]] static __device__ uint32_t zero_word = 0;

// For any strides. Lanes take neighbouring pixels, so a contiguous `x` is read in whole sectors,
// and is transposed on its way through registers. This loader is bound by its instruction count, so
// for padding it reads `zero_word` at stride 0 and tests nothing for each element.
template <class T, bool kAlongRows>
class GatherLoader : public Loader {
  static constexpr int kRows = kAlongRows ? kTileDepth<T> : kTileHeight;

 public:
  static constexpr bool kTransposed = kAlongRows, kHoldsTile = true;

  CC_DEVICE GatherLoader(const Im2col<T>& x, TileOrigin origin) : x_(x), tile_(origin) {
    kAlongRows ? seek_column(0) : seek_row(0);
  }

  CC_DEVICE void fetch(int step) {
    kAlongRows ? seek_row(step) : seek_column(step);
    TapChannels channels = channels_from(column_);
#pragma unroll
    for (int i = 0; i < kThreadChunks; ++i) {
      if (i > 0 && channels.length <= 0)
        channels = channels_from(x_.column(tile_.group, own_chunk(step) + i));
      const auto load = [&](int count) CC_INLINE_LAMBDA {
#pragma unroll
        for (int c = 0; c < kChunk<T>; ++c) {
          held_[i][c] = Pack<T, 1>::load_if(c < count, channels.at(c)).words[0];
        }
      };
      channels.length >= kChunk<T> ? load(kChunk<T>) : load(channels.length);
      channels.first = channels.at(kChunk<T>), channels.length -= kChunk<T>;
    }
  }

  CC_DEVICE void finish(char* to) const {
#pragma unroll
    for (int i = 0; i < kThreadChunks; ++i) {
      Pack<T, kChunk<T>> pack;
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        if constexpr (sizeof(T) == 4) {
          pack.words[word] = held_[i][word];
        } else {
          pack.words[word] = held_[i][2 * word] + (held_[i][2 * word + 1] << 16);
        }
      }
      pack.store(Panel<T, kRows>{to}.at(own_row(), (first_own_chunk() + i) * kChunk<T>));
    }
  }

 private:
  // The channels that are left of one tap.
  struct TapChannels {
    const void* first;
    int stride, length;

    CC_DEVICE const void* at(int c) const { return offset_by(first, stride, c * sizeof(T)); }
  };

  CC_DEVICE TapChannels channels_from(const Column& column) const {
    const bool inside = x_.holds(row_, column);
    return {inside ? x_.address(row_, column) : static_cast<const void*>(&zero_word),
            inside ? x_.channel_stride : 0, column.channels_left};
  }

  static CC_DEVICE int own_row() { return threadIdx.x % kRows; }
  static CC_DEVICE int first_own_chunk() { return threadIdx.x / kRows * kThreadChunks; }
  CC_DEVICE int own_chunk(int step) const {
    return tile_.chunk + (kAlongRows ? 0 : step * kSwizzleChunks) + first_own_chunk();
  }

  CC_DEVICE void seek_row(int step) { row_ = x_.row(tile_.row + step * kRows + own_row()); }
  CC_DEVICE void seek_column(int step) { column_ = x_.column(tile_.group, own_chunk(step)); }

  const Im2col<T>& x_;
  TileOrigin tile_;
  Displacement row_;
  Column column_;
  uint32_t held_[kThreadChunks][kChunk<T>];
};

// For a 1x1 filter on a contiguous `x`, which already is the transpose of the im2col matrix.
template <class T>
class PlaneLoader : public Loader {
  static constexpr int kRowChunks = kTileHeight / kChunk<T>, kRowStep = kThreads / kRowChunks;

 public:
  static constexpr bool kTransposed = true;

  CC_DEVICE PlaneLoader(const Im2col<T>& x, TileOrigin origin) : p_(x.p) {
    const int pixel = origin.row + threadIdx.x % kRowChunks * kChunk<T>;
    channels_ = pixel < x.pixels ? p_.in_channels : 0;
    origin_ =
        p_.x.template at<T>(0, origin.group * p_.in_channels, 0, 0, 0) + x.offset_in(p_.x, pixel);
  }

  CC_DEVICE void start(int step, char* to) const {
    const Panel<T, kTileDepth<T>> panel{to};
#pragma unroll
    for (int i = 0; i < kThreadChunks; ++i) {
      const int row = threadIdx.x / kRowChunks + i * kRowStep, channel = step * kTileDepth<T> + row;
      copy_async(panel.at(row, threadIdx.x % kRowChunks * kChunk<T>),
                 origin_ + channel * p_.x.channel_stride, channel < channels_);
    }
  }

 private:
  const GeneralParams& p_;
  const T* origin_;
  int channels_;
};

}  // namespace causal_conv::gpu::gemm
