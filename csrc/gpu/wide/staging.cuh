// Moves a few columns of a block's channels between a tensor of any layout and dtype, and *lines*
// of shared memory. A line holds one column, as a *cell* for each pack of 4 channels.
#pragma once

#include "gpu/device/async_copy.cuh"
#include "gpu/device/pack.cuh"

namespace causal_conv::gpu::wide {

inline constexpr int kStagingThreads = 256, kCellChannels = 4, kSectorBytes = 32;
// A thread's steps through a tensor must fit an int.
inline constexpr int kMaxStagedStride = kMaxStride / (kStagingThreads * kCellChannels);

using Cell = Floats<kCellChannels>;

// A tensor, with what the host knows about moving it to lines of `line_dtype`.
struct Staged : ByteView {
  DType dtype;
  bool packed;     // its cells can be copied as they are
  bool by_column;  // its columns are adjacent

  Staged(const View& view, int dim, DType line_dtype)
      : ByteView(view),
        dtype(view.dtype),
        packed(dtype == line_dtype && dim % kCellChannels == 0 &&
               packs_channels(view, kCellChannels)),
        by_column(view.time_stride == 1) {}

  CC_DEVICE explicit operator bool() const { return data != nullptr; }
};

// Columns of one row of a tensor, and the first of their lines.
struct Slab {
  int row, first_column, columns, line;
};

// A slab that moves element by element.
struct Scattered {
  char* global;
  int channel_bytes, column_bytes;
  int shared, pitch;  // in bytes
  int channels, columns;
  bool by_column;
};

// Lanes lie along the slab's inner axis in memory, and each of `kThreads` walks the outer one, a
// batch of cells at a time. The tensor has elements `T`, and the lines `E`.
template <bool kStore, int kThreads, class T, class E>
CC_RARE void move_elements(Scattered slab) {
  using Stored = Pack<E, kCellChannels>;
  constexpr int kBatch = 4;
  const bool by_column = slab.by_column;
  const int thread = threadIdx.x % kThreads, cells = ceil_div(slab.channels, kCellChannels);
  const int inner_size = by_column ? slab.columns : cells;
  const int outer_size = by_column ? cells : slab.columns;
  const int bits = ceil_log2(lesser(inner_size, kThreads));
  const int outer = thread >> bits, step = kThreads >> bits;
  const int channel_step = by_column ? step * kCellChannels : 0;
  const int global_step = by_column ? channel_step * slab.channel_bytes : step * slab.column_bytes;
  const int shared_step = step * (by_column ? Stored::kBytes : slab.pitch);
#pragma unroll 1
  for (int inner = thread & ((1 << bits) - 1); inner < inner_size; inner += kThreads) {
    const int cell = by_column ? outer : inner, column = by_column ? inner : outer;
    char* global = offset_by(offset_by(slab.global, cell * kCellChannels, slab.channel_bytes),
                             column, slab.column_bytes);
    char* shared =
        shared_memory<char>() + slab.shared + column * slab.pitch + cell * Stored::kBytes;
    int channels_left = slab.channels - cell * kCellChannels;
#pragma unroll 1
    for (int left = outer_size - outer; left > 0; left -= kBatch * step) {
      Pack<T, 1> elements[kBatch][kCellChannels];
      const auto for_each_element = [&](int i, auto body) CC_INLINE_LAMBDA {
        const int channels = i * step < left ? channels_left - i * channel_step : 0;
        char* first = offset_by(global, i, global_step);
#pragma unroll
        for (int c = 0; c < kCellChannels; ++c)
          body(c, c < channels, c ? offset_by(first, c, slab.channel_bytes) : first);
      };
#pragma unroll
      for (int i = 0; !kStore && i < kBatch; ++i) {
        for_each_element(i, [&](int c, bool exists, const char* address) CC_INLINE_LAMBDA {
          elements[i][c] = Pack<T, 1>::load_if(exists, address);
        });
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (i * step >= left) break;
        E* cell_address = reinterpret_cast<E*>(shared + i * shared_step);
        if constexpr (kStore) {
          const Stored values = Stored::load(cell_address);
          for_each_element(i, [&](int c, bool exists, char* address) CC_INLINE_LAMBDA {
            if constexpr (sizeof(E) == 2) {
              Pack<T, 1>{values[c].bits}.store_if(exists, address);
            } else {
              Pack<T, 1>::narrow({values[c]}).store_if(exists, address);
            }
          });
        } else {
          Stored::gather([&](int c) {
            if constexpr (sizeof(E) == 2) {
              return elements[i][c][0];
            } else {
              return elements[i][c].widen()[0];
            }
          }).store(cell_address);
        }
      }
      global = offset_by(global, kBatch, global_step);
      shared += kBatch * shared_step, channels_left -= kBatch * channel_step;
    }
  }
}

// Lines of `E`, which is float, or else the dtype of every tensor that moves to and from them.
template <class E>
struct Lines {
  using Stored = Pack<E, kCellChannels>;

  int first_channel, channels;  // up to 128
  int cell_bits;                // a line has 2 to this power of cells
  int offset;                   // in shared memory

  // With an odd pitch in cells, lanes meet no bank twice whether they lie along a line or across.
  static CC_INLINE int pitch_for(int cell_bits) { return (1 << cell_bits | 1) * Stored::kBytes; }
  CC_DEVICE int pitch() const { return pitch_for(cell_bits); }

  // A lane has one cell of any line, and a *rank* among the lanes of that cell. What follows from
  // these is cheap, and must not hold registers from one chunk to the next.
  CC_DEVICE int own_cell() const { return fresh_thread_index() & ((1 << cell_bits) - 1); }
  CC_DEVICE int own_rank() const { return (fresh_thread_index() & (kWarp - 1)) >> cell_bits; }
  CC_DEVICE int ranks() const { return kWarp >> cell_bits; }

  // A lane's cell in some line, and the bytes to the next line that it takes.
  struct Cursor {
    char* address;
    int step;

    CC_DEVICE E* cell(int steps = 0) const { return reinterpret_cast<E*>(address + steps * step); }
    CC_DEVICE Cell get(int steps = 0) const { return Stored::load(cell(steps)).widen(); }
    CC_DEVICE void set(const Cell& values) const { Stored::narrow(values).store(cell()); }
    CC_DEVICE void advance(int steps = 1) { address += steps * step; }
  };

  CC_DEVICE Cursor at(int line, int stride = 1) const {
    return {shared_memory<char>() + offset + own_cell() * Stored::kBytes + line * pitch(),
            stride * pitch()};
  }

  // A warp calls this. A load may still be on its way until `await_loads`.
  template <bool kStore>
  CC_DEVICE void move(const Staged& view, const Slab& slab) const {
    if (!view.packed) return scatter<kStore, kWarp>(view, slab);
    constexpr int kBatch = kStore ? 4 : 1;  // copies need no company to be in flight together
    const int channel = own_cell() * kCellChannels, rank = own_rank();
    const int step = view.column_bytes * ranks();
    char* global = offset_by(view.at(slab.row, first_channel + channel), slab.first_column + rank,
                             view.column_bytes);
    Cursor cursor = at(slab.line + rank, ranks());
    int left = channel < channels ? (slab.columns - rank + ranks() - 1) >> (5 - cell_bits) : 0;
#pragma unroll 1
    for (; left > 0; left -= kBatch, cursor.advance(kBatch), global += kBatch * step) {
      if constexpr (kStore) {
        Stored cells[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) cells[i] = Stored::load(cursor.cell(i < left ? i : 0));
#pragma unroll
        for (int i = 0; i < kBatch; ++i) cells[i].store_if(i < left, offset_by(global, i, step));
      } else {
        copy_cached_async<Stored::kBytes>(cursor.cell(), global, true);
      }
    }
  }

  static CC_DEVICE void await_loads() {
    commit_copies();
    await_copies();
    sync_warp();
  }

  // Moves the slab element by element, among `kThreads`.
  template <bool kStore, int kThreads>
  CC_DEVICE void scatter(const Staged& view, const Slab& slab) const {
    if (slab.columns <= 0) return;
    const Scattered scattered{
        offset_by(view.at(slab.row, first_channel), slab.first_column, view.column_bytes),
        view.channel_bytes,
        view.column_bytes,
        offset + slab.line * pitch(),
        pitch(),
        channels,
        slab.columns,
        view.by_column && slab.columns > 1};
    if constexpr (sizeof(E) == 2) {
      move_elements<kStore, kThreads, Half, Half>(scattered);
    } else if (view.dtype == DType::kFloat) {
      move_elements<kStore, kThreads, float, float>(scattered);
    } else if (view.dtype == DType::kHalf) {
      move_elements<kStore, kThreads, Half, float>(scattered);
    } else {
      move_elements<kStore, kThreads, BFloat16, float>(scattered);
    }
  }

  // Asks the cache for the first `columns` of a row, if these channels have little else between
  // them. Elements pass through registers, so `scatter` has few of them in flight.
  template <int kThreads>
  CC_DEVICE void announce(const Staged& view, int row, int columns) const {
    const int bytes = columns * size_of(view.dtype);
    if (view.channel_bytes > 2 * bytes || (columns > 1 && !view.by_column)) return;
    const char* first = view.at(row, first_channel);
#pragma unroll 1
    for (int at = threadIdx.x % kThreads * kSectorBytes;
         at < (channels - 1) * view.channel_bytes + bytes; at += kThreads * kSectorBytes) {
      prefetch_if(true, first + at);
    }
  }
};

}  // namespace causal_conv::gpu::wide
