// The way out for a product whose output is a plain matrix. The sums are rounded into shared memory
// a slab at a time, and TMA stores them from there. A thread's own stores would hold it up until
// memory has taken them, and a thin product is mostly stores.
#pragma once

#include "gpu/gemm/boxes.cuh"
#include "gpu/gemm/epilogue.cuh"

namespace causal_conv::gpu::gemm {

class OutputBoxes {
 public:
  // After the biases come the slabs. With two, one is filled while the other leaves.
  static CC_INLINE constexpr int shared_bytes(int slabs) { return kBiasBytes + slabs * kSlabBytes; }

  // Whether the output is a dense matrix with a row for each pixel. The phases of a stride along
  // the last axis are just more columns of it, if none is cropped.
  static bool is_channels_last(const GeneralParams& p, const PhaseGroup& phases) {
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

  // A box must not reach into the next tile's columns.
  static bool fits_tiles(const GeneralParams& p, int width) {
    return width >= p.filters() || width * size_of(p.dtype) % kSwizzleBytes == 0;
  }

  OutputBoxes() = default;

  // `p` describes the output of a product in tiles of `width` columns, with `padded_width` rows for
  // each row of the output. The result is false where boxes cannot store it.
  OutputBoxes(const GeneralParams& p, const PhaseGroup& phases, int padded_width, int width,
              int slabs, bool has_epilogue, const Context& context)
      : data_(p.y.data), pitch_(p.filters()), slabs_(slabs) {
    constexpr int kWord = 2;  // TMA would round floats, so it moves each as two of these
    const int bytes = size_of(p.dtype), out_width = p.axes[kLastAxis].out;
    const int sample_lines = p.axes[0].out * p.axes[1].out;
    const bool is_padded = padded_width != out_width;
    rows_ = p.batch * sample_lines * padded_width;
    // A box of planes must not reach into the next sample.
    planes_ = bytes == kWord && p.groups == 1 && phases.count() == 1 && !has_epilogue &&
              packs_planes(p, p.y, kChunkBytes / kWord) && (!is_padded || sample_lines == 1) &&
              (p.batch == 1 || sample_lines * padded_width % kBoxRows == 0) &&
              (width < kBoxRows || fits_tiles(p, width));
    usable_ = planes_ || (is_channels_last(p, phases) && fits_tiles(p, width));
    if (!usable_) return;

    tma::Tensor tensor{p.y.data, kWord, 3, {}, {1}, lesser(width, kBoxRows), 1};
    if (planes_) {
      run_rows_ = Divisor(sample_lines * padded_width);
      run_length_ = static_cast<int>(p.out_pixels());
      tensor.sizes[0] = run_length_, tensor.sizes[1] = pitch_, tensor.sizes[2] = p.batch;
      tensor.strides[1] = p.y.channel_stride, tensor.strides[2] = p.y.batch_stride;
    } else {
      run_rows_ = Divisor(is_padded ? padded_width : rows_);
      run_length_ = is_padded ? out_width : rows_;
      tensor.rows = box_rows_ = is_padded || has_epilogue ? kWarpRows : kBoxRows;
      tensor.sizes[0] = tensor.strides[1] = pitch_ * bytes / kWord;
      tensor.sizes[1] = run_length_, tensor.strides[2] = run_length_ * tensor.strides[1];
      tensor.sizes[2] = rows_ / run_rows_.value();
    }
    map_ = tma::describe(tensor, context);
  }

  CC_INLINE explicit operator bool() const { return usable_; }

  CC_INLINE int shared_bytes() const { return usable_ ? shared_bytes(slabs_) : 0; }

  CC_DEVICE void prefetch() const {
    if (usable_) tma::prefetch(map_);
  }

  template <class T>
  CC_DEVICE WarpRows<T> own_rows(const Place& place) const {
    const Box box = own_box(place);
    const int64_t row = int64_t{box.run} * run_length_ + box.within;
    return {static_cast<const T*>(data_) + row * pitch_ + place.first_column, box.rows,
            place.columns, pitch_};
  }

  // `turn` says which slab is next, and lasts from tile to tile. `finish(slab, first_column)` may
  // change a warp's own rows before they leave.
  template <class T, class Sums, class Finish>
  CC_DEVICE void store(const Sums& tile, const Place& place, char* shared, int& turn,
                       Finish finish) const {
    constexpr int kSlab = lesser(Sums::kWidth, kTileDepth<T>);
    const Box box = own_box(place);
    if (box.rows <= 0) return;
#pragma unroll 1
    for (int first = 0; first < place.columns; first += kSlab, turn ^= slabs_ - 1) {
      char* slab = shared + kBiasBytes + turn * kSlabBytes;
      if (is_leader()) slabs_ > 1 ? tma::await_stores<1>() : tma::await_stores<0>();
      sync(box);
      sizeof(T) == 2 && planes_ ? stage<kSlab, true>(tile, first, Panel<T, kSlab>{slab})
                                : stage<kSlab, false>(tile, first, Panel<T, kTileHeight>{slab});
      finish(slab, first);
      if constexpr (Sums::kByWarpgroup) warpgroup::publish_writes();
      sync(box);
      if (!is_leader()) continue;
      const int column = place.first_column + first;
      const char* from = slab + box.index * (planes_ ? kSlab : box_rows_) * kSwizzleBytes;
      planes_ ? tma::store_tiled(from, map_, box.within, column, box.run)
              : tma::store_tiled(from, map_, column * int{sizeof(T) / 2}, box.within, box.run);
    }
    sync_warp();
  }

  // A block must not end while its shared memory is being read.
  CC_DEVICE void await() const {
    if (is_leader()) tma::await_stores<0>();
    sync_warp();
  }

 private:
  // The rows of a tile that a warp, or a warpgroup, stores together.
  struct Box {
    int index, run, within, rows;
  };

  CC_DEVICE Box own_box(const Place& place) const {
    // The shuffle shows the compiler that a warp's lanes take the same branches.
    const int warp = shuffle<int>(fresh_thread_index() / kWarp, 0);
    const int index = box_rows_ == kWarpRows ? warp : warp / (kBoxRows / kWarpRows);
    const int row = place.first_row + index * box_rows_;
    const auto [run, within] = run_rows_.divide(row);
    const bool exists = index * box_rows_ < place.rows && row < rows_;
    return {index, run, within, exists ? lesser(box_rows_, run_length_ - within) : 0};
  }

  CC_DEVICE bool is_leader() const {
    return (threadIdx.x & (box_rows_ / kWarpRows * kWarp - 1)) == 0;
  }
  CC_DEVICE void sync(const Box& box) const {
    sync_warp();
    if (box_rows_ != kWarpRows) sync_warpgroup(box.index);
  }

  tma::Map map_{};
  const void* data_ = nullptr;
  bool usable_ = false, planes_ = false;
  int pitch_ = 0, slabs_ = 0, rows_ = 0, box_rows_ = kBoxRows;
  // The product's rows come in runs, of which the first `run_length_` exist. No box spans two.
  Divisor run_rows_;
  int run_length_ = 0;
};

}  // namespace causal_conv::gpu::gemm
