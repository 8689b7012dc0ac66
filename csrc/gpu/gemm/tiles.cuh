// The operands of an implicit GEMM, and how they reach shared memory.
//
// A convolution multiplies the *unfolded* input, which has a row for each output pixel and a column
// for each (tap, channel), by the filters. That matrix is never stored: blocks read their tiles of
// it straight from `x`. Columns come in *chunks* of 16 bytes, each within one tap.
#pragma once

#include "gpu/device/mma.cuh"
#include "gpu/device/volume.cuh"
#include "gpu/gemm/family.cuh"

namespace causal_conv::gpu::gemm {

inline constexpr int kGemmThreads = 256;
inline constexpr int kTileHeight = 128;
inline constexpr int kChunkBytes = 16, kLineBytes = 128, kLineChunks = kLineBytes / kChunkBytes;
// A thread's share of one step's tile of the unfolded input.
inline constexpr int kThreadChunks = kTileHeight * kLineChunks / kGemmThreads;

template <class T>
inline constexpr int kChunk = kChunkBytes / sizeof(T);
// A product advances along its inner dimension by steps of one line.
template <class T>
inline constexpr int kLine = kLineBytes / sizeof(T);

// Eight rows of a line each hold a column of chunks in eight different groups of banks. It is the
// 128-byte swizzle that Hopper's tensor cores read.
CC_INLINE unsigned swizzled(unsigned row, unsigned byte) {
  return row * kLineBytes + (byte ^ row % kLineChunks * kChunkBytes);
}

// A matrix in shared memory, as slabs of `kRows` lines.
template <class T, int kRows>
struct Panel {
  static constexpr int kSlabBytes = kRows * kLineBytes;

  char* data;

  CC_DEVICE T* at(unsigned row, unsigned column) const {
    const unsigned byte = column * sizeof(T);
    return reinterpret_cast<T*>(data + byte / kLineBytes * kSlabBytes +
                                swizzled(row, byte % kLineBytes));
  }
};

// Where a row or a column of the unfolded input starts. Their sum is an element of `x`.
struct Displacement {
  static constexpr int kNowhere = -(1 << 30);

  int64_t offset;
  int along[kAxes];
};

struct Column : Displacement {
  int channels_left;
};

template <class T>
struct Unfolded {
  GeneralParams p;
  Divisor out_width, out_height, out_depth, filter_width, filter_height, tap_chunks;
  int pixels, chunks;
  int channel_stride, strides[kAxes];

  explicit Unfolded(const GeneralParams& p)
      : p(p),
        out_width(p.axes[2].out),
        out_height(p.axes[1].out),
        out_depth(p.axes[0].out),
        filter_width(p.axes[2].taps),
        filter_height(p.axes[1].taps),
        tap_chunks(ceil_div(p.in_channels, kChunk<T>)),
        pixels(static_cast<int>(p.out_pixels() * p.batch)),
        chunks(static_cast<int>(p.taps() * tap_chunks.value())),
        channel_stride(static_cast<int>(p.x.channel_stride)) {
    for (int i = 0; i < kAxes; ++i) strides[i] = static_cast<int>(p.x.strides[i]);
  }

  bool packs_channels() const {
    return p.in_channels % kChunk<T> == 0 &&
           packs_along(p.x, p.x.channel_stride, kChunk<T>, p.dtype);
  }

  struct Pixel {
    int sample, d, h, w;
  };

  CC_DEVICE Pixel pixel(int index) const {
    const auto [line, w] = out_width.divide(index);
    const auto [plane, h] = out_height.divide(line);
    const auto [sample, d] = out_depth.divide(plane);
    return {sample, d, h, w};
  }

  // The first channel of a pixel, in a tensor shaped like the output.
  CC_DEVICE int64_t offset_in(const Volume& volume, int index) const {
    const Pixel at = pixel(index);
    return volume.offset(at.sample, 0, at.d, at.h, at.w);
  }

  // Within a sample of `x`. Its strides fit in an int, which makes each term one instruction.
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
    const auto [index, place] = tap_chunks.divide(chunk);
    const auto [line, w] = filter_width.divide(index);
    const auto [d, h] = filter_height.divide(line);
    return {d, h, w, place * kChunk<T>};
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

// A block's first tile of the unfolded input. Forward moves on from there along the columns, and
// the weight's gradient along the rows.
struct Corner {
  int group, row, chunk;
};

// A loader fills a panel with the tile of each step in turn. An asynchronous one does that in
// `start`, some steps ahead. One that goes through registers fills those in `fetch`, a step ahead,
// and empties them in `finish`. `kTransposed` says that a panel's lines run across the product's
// inner dimension, not along it.
struct Loader {
  static constexpr bool kHoldsTile = false;

  CC_DEVICE void start(int, char*) {}
  CC_DEVICE void fetch(int) {}
  CC_DEVICE void finish(char*) const {}
};

// Channels-last: a chunk is one asynchronous copy, and eight lanes copy a line.
template <class T, bool kAlongRows>
class CopyLoader : public Loader {
  static constexpr int kRows = kAlongRows ? kLine<T> : kTileHeight;
  static constexpr int kRowStep = kGemmThreads / kLineChunks;
  static constexpr int kOwnRows = kRows / kRowStep, kOwnColumns = kThreadChunks / kOwnRows;

 public:
  static constexpr bool kTransposed = kAlongRows;

  CC_DEVICE CopyLoader(const Unfolded<T>& x, Corner corner) : x_(x), corner_(corner) {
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
  static CC_DEVICE int own_row(int i) { return threadIdx.x / kLineChunks + i * kRowStep; }
  static CC_DEVICE int own_chunk(int j) { return threadIdx.x % kLineChunks + j * kLineChunks; }

  CC_DEVICE void seek_rows(int step) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) rows_[i] = x_.row(corner_.row + step * kRows + own_row(i));
  }
  CC_DEVICE void seek_columns(int step) {
#pragma unroll
    for (int j = 0; j < kOwnColumns; ++j) {
      columns_[j] = x_.column(corner_.group, corner_.chunk + step * kLineChunks + own_chunk(j));
    }
  }

  const Unfolded<T>& x_;
  Corner corner_;
  Displacement rows_[kOwnRows];
  Column columns_[kOwnColumns];
};

[[maybe_unused]] static __device__ uint32_t zero_word = 0;

// Any strides. Lanes take neighbouring pixels, so a contiguous `x` is read in whole sectors and
// transposed for nothing. Instructions bound it: padding is read from a zero, not tested for.
template <class T, bool kAlongRows>
class GatherLoader : public Loader {
  static constexpr int kRows = kAlongRows ? kLine<T> : kTileHeight;

 public:
  static constexpr bool kTransposed = kAlongRows, kHoldsTile = true;

  CC_DEVICE GatherLoader(const Unfolded<T>& x, Corner corner) : x_(x), corner_(corner) {
    kAlongRows ? seek_column(0) : seek_row(0);
  }

  CC_DEVICE void fetch(int step) {
    kAlongRows ? seek_row(step) : seek_column(step);
    Run run = run_from(column_);
#pragma unroll
    for (int i = 0; i < kThreadChunks; ++i) {
      if (i > 0 && run.length <= 0) run = run_from(x_.column(corner_.group, own_chunk(step) + i));
      const auto load = [&](int count) CC_INLINE_LAMBDA {
#pragma unroll
        for (int c = 0; c < kChunk<T>; ++c) {
          held_[i][c] = Pack<T, 1>::load_if(c < count, run.at(c)).words[0];
        }
      };
      run.length >= kChunk<T> ? load(kChunk<T>) : load(run.length);
      run.first = run.at(kChunk<T>), run.length -= kChunk<T>;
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
  struct Run {
    const void* first;
    int stride, length;

    CC_DEVICE const void* at(int c) const { return offset_by(first, stride, c * sizeof(T)); }
  };

  CC_DEVICE Run run_from(const Column& column) const {
    const bool inside = x_.holds(row_, column);
    return {inside ? x_.address(row_, column) : static_cast<const void*>(&zero_word),
            inside ? x_.channel_stride : 0, column.channels_left};
  }

  static CC_DEVICE int own_row() { return threadIdx.x % kRows; }
  static CC_DEVICE int first_own_chunk() { return threadIdx.x / kRows * kThreadChunks; }
  CC_DEVICE int own_chunk(int step) const {
    return corner_.chunk + (kAlongRows ? 0 : step * kLineChunks) + first_own_chunk();
  }

  CC_DEVICE void seek_row(int step) { row_ = x_.row(corner_.row + step * kRows + own_row()); }
  CC_DEVICE void seek_column(int step) { column_ = x_.column(corner_.group, own_chunk(step)); }

  const Unfolded<T>& x_;
  Corner corner_;
  Displacement row_;
  Column column_;
  uint32_t held_[kThreadChunks][kChunk<T>];
};

// A 1x1 filter on a contiguous `x`, which is then the unfolded input's transpose as it stands.
template <class T>
class PlaneLoader : public Loader {
  static constexpr int kRowChunks = kTileHeight / kChunk<T>, kRowStep = kGemmThreads / kRowChunks;

 public:
  static constexpr bool kTransposed = true;

  CC_DEVICE PlaneLoader(const Unfolded<T>& x, Corner corner) : p_(x.p) {
    const int pixel = corner.row + threadIdx.x % kRowChunks * kChunk<T>;
    channels_ = pixel < x.pixels ? p_.in_channels : 0;
    origin_ =
        p_.x.template at<T>(0, corner.group * p_.in_channels, 0, 0, 0) + x.offset_in(p_.x, pixel);
  }

  CC_DEVICE void start(int step, char* to) const {
    const Panel<T, kLine<T>> panel{to};
#pragma unroll
    for (int i = 0; i < kThreadChunks; ++i) {
      const int row = threadIdx.x / kRowChunks + i * kRowStep, channel = step * kLine<T> + row;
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
