// The loaders with which a block's own threads bring tiles of the im2col matrix to shared memory.
#pragma once

#include "gpu/gemm/im2col.cuh"

namespace causal_conv::gpu::gemm {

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
      const int chunk = tile_.chunk + step * kSwizzleChunks + own_chunk(j);
      columns_[j] = x_.template column<false>(tile_.group, chunk);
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
    Run run = run_from(column_);
#pragma unroll
    for (int i = 0; i < kThreadChunks; ++i) {
      if (i > 0 && run.left <= 0) {
        // A first layer's matrix is so narrow that half of its steps' chunks may lie beyond it.
        if (own_chunk(step) + i >= x_.chunks) {
#pragma unroll
          for (uint32_t& element : held_[i]) element = 0;
          continue;
        }
        run = run_from(column(own_chunk(step) + i));
      }
      const auto load = [&](int begin, int end) CC_INLINE_LAMBDA {
#pragma unroll
        for (int c = 0; c < kChunk<T>; ++c) {
          held_[i][c] = Pack<T, 1>::load_if(begin <= c && c < end, run.at(c)).words[0];
        }
      };
      run.begin <= 0 && run.end >= kChunk<T> ? load(0, kChunk<T>) : load(run.begin, run.end);
      run.first = run.at(kChunk<T>);
      run.left -= kChunk<T>, run.begin -= kChunk<T>, run.end -= kChunk<T>;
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
  // The `left` elements that remain of a run. Those from `begin` to `end` are loaded.
  struct Run {
    const void* first;
    int stride, left, begin, end;

    CC_DEVICE const void* at(int c) const { return offset_by(first, stride, c * sizeof(T)); }
  };

  CC_DEVICE Run run_from(const Column& column) const {
    const int left = column.left_in_run, w = row_.along[kLastAxis] + column.along[kLastAxis];
    const Axis& last = x_.p.axes[kLastAxis];
    const bool inside = x_.template holds<kLastAxis>(row_, column) && (x_.folded || last.holds(w));
    return {inside ? x_.address(row_, column) : static_cast<const void*>(&zero_word),
            inside ? x_.run_stride : 0, left, x_.folded ? -w : 0,
            x_.folded ? lesser(left, last.in - w) : left};
  }

  CC_DEVICE Column column(int chunk) const { return x_.template column<true>(tile_.group, chunk); }

  static CC_DEVICE int own_row() { return threadIdx.x % kRows; }
  static CC_DEVICE int first_own_chunk() { return threadIdx.x / kRows * kThreadChunks; }
  CC_DEVICE int own_chunk(int step) const {
    return tile_.chunk + (kAlongRows ? 0 : step * kSwizzleChunks) + first_own_chunk();
  }

  CC_DEVICE void seek_row(int step) { row_ = x_.row(tile_.row + step * kRows + own_row()); }
  CC_DEVICE void seek_column(int step) { column_ = column(own_chunk(step)); }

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
    origin_ = p_.x.template at<T>(0, origin.group * p_.in_channels, 0, 0, 0) + x.row(pixel).offset;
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
