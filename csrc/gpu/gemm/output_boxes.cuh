// The way out for a 16-bit product whose output is a plain matrix. Each warpgroup rounds its rows
// into shared memory a slab at a time, and TMA stores them from there. A thread's own stores would
// hold it up until memory has taken them, and a thin product is mostly stores.
#pragma once

#include "gpu/gemm/boxes.cuh"
#include "gpu/gemm/output.cuh"

namespace causal_conv::gpu::gemm {

// Whether the output is a dense matrix with a row for each pixel. The phases of a stride along the
// last axis are just more columns of it, if none is cropped.
inline bool has_matrix_output(const GeneralParams& p, const PhaseGroup& phases) {
  const Siblings& s = phases.axes[kLastAxis];
  const int filters = p.filters();
  const bool has_whole_rows =
      phases.count() == 1 || (phases.count() == s.count && s.begin <= 0 && s.end >= s.count &&
                              s.y_stride * s.count == filters);
  return p.groups == 1 && has_whole_rows && p.y.channel_stride == 1 &&
         has_pixel_pitch(p, p.y, filters) && filters * size_of(p.dtype) % kChunkBytes == 0 &&
         (p.batch == 1 || p.y.batch_stride == p.out_pixels() * filters) &&
         is_aligned(p.y.data, kChunkBytes);
}

class OutputBoxes {
 public:
  // After the biases come two slabs: one is filled while the other leaves.
  static constexpr int kSharedBytes = kBiasBytes + 2 * kSlabBytes;

  OutputBoxes() = default;

  // `p` describes the output of a product of `rows` rows, in tiles of `width` columns. The result
  // is false where boxes cannot store it.
  OutputBoxes(const GeneralParams& p, const PhaseGroup& phases, int rows, int width,
              const Context& context)
      : rows_(rows) {
    constexpr int kBytes = 2, kPack = kChunkBytes / kBytes, kBoxColumns = kSwizzleBytes / kBytes;
    const int filters = p.filters(), sample_rows = rows / p.batch;
    if (p.groups != 1 || phases.count() != 1) return;
    // A box must not reach into the next sample's plane, nor into the next tile's columns.
    planes_ = packs_planes(p, p.y, kPack) && (p.batch == 1 || sample_rows % kBoxRows == 0);
    const bool channels_last =
        has_matrix_output(p, phases) && width >= lesser(filters, kBoxColumns);
    if (!(usable_ = planes_ || channels_last)) return;

    sample_rows_ = Divisor(sample_rows);
    tma::Tensor tensor{p.y.data, kBytes, 3, {filters, rows, 1}, {1, filters}, kBoxRows, 1};
    if (planes_) {
      tensor.sizes[0] = p.out_pixels(), tensor.sizes[1] = filters, tensor.sizes[2] = p.batch;
      tensor.strides[1] = p.y.channel_stride, tensor.strides[2] = p.y.batch_stride;
      tensor.rows = lesser(width, kBoxColumns);
    }
    map_ = tma::describe(tensor, context);
  }

  CC_INLINE explicit operator bool() const { return usable_; }

  CC_DEVICE void prefetch() const {
    if (usable_) tma::prefetch(map_);
  }

  // `turn` says which slab is next, and lasts from tile to tile.
  template <class T, class Sums>
  CC_DEVICE void store(const Sums& tile, const Place& place, char* shared, int& turn) const {
    constexpr int kSlab = lesser(Sums::kWidth, kTileDepth<T>);
    // The shuffle shows the compiler that a warp's lanes take the same branches.
    const int half = shuffle<int>(threadIdx.x / (kThreads / 2), 0);
    const int row = place.first_row + half * kBoxRows;
    if (half * kBoxRows >= place.rows || row >= rows_) return;
    const auto [sample, pixel] = sample_rows_.divide(row);
#pragma unroll 1
    for (int first = 0; first < place.columns; first += kSlab, turn ^= 1) {
      char* slab = shared + kBiasBytes + turn * kSlabBytes;
      planes_ ? stage<kSlab, true>(tile, first, Panel<T, kSlab>{slab})
              : stage<kSlab, false>(tile, first, Panel<T, kTileHeight>{slab});
      if constexpr (Sums::kByWarpgroup) warpgroup::publish_writes();
      // This frees the other slab for the next turn.
      await();
      sync_warpgroup(half);
      const int column = place.first_column + first;
      if (is_leader()) {
        planes_ ? tma::store_tiled(slab + half * kSlab * kSwizzleBytes, map_, pixel, column, sample)
                : tma::store_tiled(slab + half * kBoxBytes, map_, column, row, 0);
      }
      sync_warp();
    }
  }

  // A block must not end while its shared memory is being read.
  static CC_DEVICE void await() {
    if (is_leader()) tma::await_stores<0>();
    sync_warp();
  }

 private:
  static CC_DEVICE bool is_leader() { return threadIdx.x % (kThreads / 2) == 0; }

  tma::Map map_{};
  bool usable_ = false, planes_ = false;
  int rows_ = 0;
  Divisor sample_rows_;
};

}  // namespace causal_conv::gpu::gemm
