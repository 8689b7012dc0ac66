// Moves a few columns of a block's channels between a tensor of any layout and dtype, and *lines*
// of shared memory. A line holds one column in fp32, as a *cell* for each pack of 4 channels.
#pragma once

#include "gpu/device/pack.cuh"

namespace causal_conv::gpu::wide {

inline constexpr int kStagingThreads = 128, kCellChannels = 4;
// A thread's steps through a tensor must fit an int.
inline constexpr int kMaxStagedStride = kMaxStride / (kStagingThreads * kCellChannels);

using Cell = Floats<kCellChannels>;

// Columns of one row of a tensor, and the first of their lines.
struct Slab {
  int row, first_column, columns, line;
};

struct Lines {
  int first_channel, channels;  // up to 128
  int pitch;                    // in floats

  // With an odd pitch in cells, lanes meet no bank twice whether they lie along a line or across.
  static constexpr int pitch_for(int cells) { return (cells | 1) * kCellChannels; }

  CC_DEVICE float* at(int line, int cell) const {
    return shared_memory<float>() + line * pitch + cell * kCellChannels;
  }
  CC_DEVICE Cell get(int line, int cell) const { return read(at(line, cell)); }
  CC_DEVICE void set(int line, int cell, const Cell& values) const {
    write(at(line, cell), values);
  }

  template <bool kStore>
  CC_DEVICE void move(const View& view, const Slab& slab) const {
    // One column has a cell for each lane of one warp at most, and the others need not look.
    if (slab.columns <= 0 || (slab.columns == 1 && threadIdx.x >= kWarp)) return;
    const auto as = [&]<class T>(Tag<T>) CC_INLINE_LAMBDA {
      const bool packed = channels % kCellChannels == 0 && packs_channels(view, kCellChannels);
      packed ? move_as<kStore, T, kCellChannels>(view, slab) : move_as<kStore, T, 1>(view, slab);
    };
    if (view.dtype == DType::kBFloat16) return as(Tag<BFloat16>{});
    view.dtype == DType::kHalf ? as(Tag<Half>{}) : as(Tag<float>{});
  }

 private:
  using Stored = Pack<float, kCellChannels>;
  static CC_DEVICE Cell read(const float* cell) { return Stored::load(cell).widen(); }
  static CC_DEVICE void write(float* cell, const Cell& values) {
    Stored::narrow(values).store(cell);
  }

  // Lanes lie along the slab's inner axis in memory, and a thread walks the outer one, a batch of
  // cells at a time. An access moves `kPack` channels.
  template <bool kStore, class T, int kPack>
  CC_DEVICE void move_as(const View& view, const Slab& slab) const {
    constexpr int kAccesses = kCellChannels / kPack, kBatch = kPack > 1 ? 8 : 4;
    const bool by_column = kPack == 1 && view.time_stride == 1 && slab.columns > 1;
    const int cells = ceil_div(channels, kCellChannels);
    const int inner_size = by_column ? slab.columns : cells,
              outer_size = by_column ? cells : slab.columns;
    const int bits = ceil_log2(lesser(inner_size, kStagingThreads));
    const int outer = threadIdx.x >> bits, step = kStagingThreads >> bits;
    const int channel_bytes = static_cast<int>(view.channel_stride * sizeof(T));
    const int channel_step = by_column ? step * kCellChannels : 0;
    const int global_step = by_column ? channel_step * channel_bytes
                                      : step * static_cast<int>(view.time_stride * sizeof(T));
    const int shared_step = by_column ? channel_step : step * pitch;
#pragma unroll 1
    for (int inner = threadIdx.x & ((1 << bits) - 1); inner < inner_size;
         inner += kStagingThreads) {
      const int cell = by_column ? outer : inner, column = by_column ? inner : outer;
      const void* global = element<T>(view, slab.row, first_channel + cell * kCellChannels,
                                      slab.first_column + column);
      float* shared = at(slab.line + column, cell);
      int channels_left = channels - cell * kCellChannels;
#pragma unroll 1
      for (int left = outer_size - outer; left > 0; left -= kBatch * step) {
        const auto is_ours = [&](int i) { return i * step < left; };
        const auto exists = [&](int i, int a) {
          return is_ours(i) && (a == 0 || a < channels_left - i * channel_step);
        };
        const auto address = [&](int i, int a) {
          char* first = offset_by(global, i, global_step);
          return a ? offset_by(first, a, channel_bytes) : first;
        };
        [[maybe_unused]] Pack<T, kPack> packs[kBatch][kAccesses];
        if constexpr (!kStore) {
#pragma unroll
          for (int n = 0; n < kBatch * kAccesses; ++n) {
            const int i = n / kAccesses, a = n % kAccesses;
            packs[i][a] = Pack<T, kPack>::load_if(exists(i, a), address(i, a));
          }
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (!is_ours(i)) break;
          float* cell_address = shared + i * shared_step;
          if constexpr (kStore && kPack > 1) {
            Pack<T, kPack>::narrow(read(cell_address)).store_if(true, address(i, 0));
          } else if constexpr (kStore) {
            const Cell values = read(cell_address);
#pragma unroll
            for (int a = 0; a < kAccesses; ++a)
              Pack<T, 1>::narrow({values[a]}).store_if(exists(i, a), address(i, a));
          } else {
            Cell values;
#pragma unroll
            for (int c = 0; c < kCellChannels; ++c)
              values[c] = packs[i][c / kPack].widen()[c % kPack];
            write(cell_address, values);
          }
        }
        global = offset_by(global, kBatch, global_step);
        shared += kBatch * shared_step, channels_left -= kBatch * channel_step;
      }
    }
  }
};

}  // namespace causal_conv::gpu::wide
