// The general way out for a forward product: adds the bias, and writes a tile through shared memory
// so that its stores coalesce. An element's address is the sum of its row's and its column's, which
// the block first writes into two tables. So the stores know no layout, and no phases of a stride.
#pragma once

#include "core/polyphase.h"
#include "gpu/device/wgmma.cuh"
#include "gpu/gemm/im2col.cuh"

namespace causal_conv::gpu::gemm {

// Numbers a product's columns: the output channels, of each phase of a group in turn.
struct OutputColumns {
  PhaseGroup phases;
  Divisor inner, along_width, along_height;
  bool phases_inside;  // as they are in a contiguous tensor

  OutputColumns(const GeneralParams& p, const PhaseGroup& phases)
      : phases(phases),
        along_width(phases.axes[2].count),
        along_height(phases.axes[1].count),
        phases_inside(p.y.channel_stride != 1) {
    inner = Divisor(phases_inside ? phases.count() : p.filters() / phases.count());
  }

  struct Meaning {
    int channel, phase[kAxes];
  };

  CC_DEVICE Meaning locate(int column) const {
    const auto [slow, fast] = inner.divide(column);
    const auto [rest, w] = along_width.divide(phases_inside ? fast : slow);
    const auto [d, h] = along_height.divide(rest);
    return {phases_inside ? slow : fast, {d, h, w}};
  }
};

// The part of the product that a block writes.
struct Place {
  int first_row, rows, first_column, columns;
};

// Its shared memory holds the biases, a slab of the tile, and the tables of rows and columns.
inline constexpr int kMaxColumns = kThreads, kBiasBytes = kMaxColumns * 4;
inline constexpr int kSlabBytes = kTileHeight * kSwizzleBytes;
inline constexpr int kOutputBytes = kBiasBytes + kSlabBytes + (kTileHeight + kMaxColumns) * 8;
static_assert(kBiasBytes % kAtomBytes == 0, "a slab starts at a whole atom");

// Rounds the thread's sums in the slab from column `first` on, and puts them in the panel.
template <int kSlab, bool kTransposed, class Sums, class T, int kLines>
CC_DEVICE void stage(const Sums& tile, int first, const Panel<T, kLines>& panel) {
  const auto at = [&](unsigned row, unsigned column) {
    return kTransposed ? panel.at(column % kSlab, row) : panel.at(row, column % kSlab);
  };
  const auto pair = [&](int m, int n, int i) {
    return Pack<T, 2>::narrow({{tile.sums[m][n][i], tile.sums[m][n][i + 1]}});
  };
  constexpr int kAtOnce = lesser(Sums::kAcross, kSlab / 8);
#pragma unroll
  for (int n0 = 0; n0 < Sums::kAcross; n0 += kAtOnce) {
    if (Sums::first_column(n0) / kSlab * kSlab != first) continue;
    if constexpr (Sums::kByWarpgroup && sizeof(T) == 2) {
      const unsigned thread = fresh_thread_index(), lane = thread % kWarp;
      const unsigned row = thread / kWarp * 16 + lane / 8 % 2 * 8 + (kTransposed ? 0 : lane % 8);
      const unsigned column = lane / 16 * 8 + (kTransposed ? lane % 8 : 0);
#pragma unroll
      for (int n = n0; n < lesser(n0 + kAtOnce, Sums::kAcross); n += 2) {
        warpgroup::store_matrices<kTransposed>(
            at(row, (n - n0) * 8 + column),
            {{pair(0, n, 0).words[0], pair(0, n, 2).words[0], pair(0, n + 1, 0).words[0],
              pair(0, n + 1, 2).words[0]}});
      }
    } else {
#pragma unroll
      for (int j = 0; j < kAtOnce * Sums::kDown * 2; ++j) {
        const int n = n0 + j / 2 / Sums::kDown, m = j / 2 % Sums::kDown, i = j % 2 * 2;
        if (n >= Sums::kAcross) break;
        const int row = Sums::row(m, i), column = Sums::column(n, 0);
        if constexpr (kTransposed) {
          *at(row, column) = pair(m, n, i)[0], *at(row, column + 1) = pair(m, n, i)[1];
        } else {
          pair(m, n, i).store(at(row, column));
        }
      }
    }
  }
}

template <class T>
class Output {
 public:
  // Where the product has `padded_width` rows for each row of the output, the others are dropped.
  Output(const GeneralParams& p, const PhaseGroup& phases, int padded_width)
      : y_(p.y),
        bias_(p.bias),
        grid_(p),
        columns_(p, phases),
        batch_(p.batch),
        has_phases_(phases.count() > 1) {
    grid_.width = Divisor(padded_width);
    for (int i = 0; i < kAxes; ++i) last_[i] = p.axes[i].out - 1;
    const auto packs_columns = [&](int count) {
      const auto aligned = [&](const Siblings& s) { return s.y_stride % count == 0; };
      return p.out_channels / phases.count() % count == 0 &&
             packs_along(p.y, p.y.channel_stride, count, p.dtype) &&
             std::ranges::all_of(phases.axes, aligned);
    };
    // Lanes follow the columns where enough of those are adjacent in memory.
    const int adjacent = p.y.channel_stride == 1 ? p.out_channels : phases.axes[kLastAxis].count;
    along_columns_ = adjacent >= 4;
    for (const int count : {kChunk<T> / 2, kChunk<T>}) {
      const bool packs_rows = phases.count() == 1 && packs_planes(p, p.y, count) &&
                              (padded_width == p.axes[kLastAxis].out ||
                               (padded_width | p.axes[kLastAxis].out) % count == 0);
      if (along_columns_ ? packs_columns(count) : packs_rows) pack_ = count;
    }
  }

  // That of the tile's column which has the thread's number.
  CC_DEVICE int64_t own_channel(const Place& place) const {
    const int column = place.first_column + threadIdx.x;
    return has_phases_ ? columns_.locate(column).channel : column;
  }

  // A thread fetches one column's bias before the products, which hide the wait for it.
  CC_DEVICE Pack<T, 1> fetch_bias(const Place& place) const {
    const int64_t channel = own_channel(place);
    return Pack<T, 1>::load_if(bias_ && static_cast<int>(threadIdx.x) < place.columns,
                               static_cast<const T*>(bias_.data) + channel * bias_.channel_stride);
  }

  // `shared` must be free from here until `store` returns.
  template <int kWidth>
  CC_DEVICE void write_tables(const Place& place, char* shared) const {
    // Rows take longer, so where the width allows it they have warps to themselves.
    const int column = fresh_thread_index(), row = kThreads - 1 - column;
    if (row < kTileHeight)
      row_table(shared)[row] = row_entry(place.first_row + row, row < place.rows);
    if (column < round_up(kWidth, kTileDepth<T>)) {  // the last slab is read whole
      column_table(shared)[column] =
          column_entry(place.first_column + column, column < place.columns);
    }
  }

  // `sync` is the threads' barrier.
  template <class Sync>
  CC_DEVICE void share_bias(Pack<T, 1> bias, char* shared, Sync sync) const {
    if (!bias_) return;
    sync();  // The last tile's may still be read.
    reinterpret_cast<float*>(shared)[threadIdx.x] = bias.widen()[0];
    sync();
  }

  template <class Sums>
  CC_DEVICE void add_bias(Sums& tile, const char* shared) const {
    if (!bias_) return;
    const float* biases = reinterpret_cast<const float*>(shared);
#pragma unroll
    for (int n = 0; n < Sums::kAcross; ++n) {
      const auto pair = Pack<float, 2>::load(biases + Sums::column(n, 0));
#pragma unroll
      for (auto& sums : tile.sums)
        sums[n] = sums[n] + FragmentC{{pair[0], pair[1], pair[0], pair[1]}};
    }
  }

  template <class Sums, class Sync>
  CC_DEVICE void store(const Sums& tile, const Place& place, char* shared, Sync sync) const {
    constexpr int kSlab = lesser(Sums::kWidth, kTileDepth<T>);
#pragma unroll 1
    for (int first = 0; first < place.columns; first += kSlab) {
      const Entry *rows = row_table(shared), *columns = column_table(shared) + first;
      if (along_columns_) {
        const Panel<T, kTileHeight> panel{shared + kBiasBytes};
        stage<kSlab, false>(tile, first, panel);
        sync();
        write<kTileHeight, kSlab>(panel, rows, columns);
      } else {
        const Panel<T, kSlab> panel{shared + kBiasBytes};
        stage<kSlab, true>(tile, first, panel);
        sync();
        write<kSlab, kTileHeight>(panel, columns, rows);
      }
      sync();
    }
  }

 private:
  // An offset in `y`, above 8 flags. An element is dropped if its row and its column share a flag.
  using Entry = int64_t;
  enum Flag { kNoRow = 1, kNoColumn = 2, kFirstAlong = 4, kLastAlong = 32, kFlags = 256 };

  static CC_DEVICE Entry* row_table(char* shared) {
    return reinterpret_cast<Entry*>(shared + kBiasBytes + kSlabBytes);
  }
  static CC_DEVICE Entry* column_table(char* shared) { return row_table(shared) + kTileHeight; }

  CC_DEVICE Entry row_entry(int index, bool exists) const {
    const Pixel at = grid_.locate(index);
    const int along[] = {at.d, at.h, at.w};
    int flags = kNoColumn | (!exists || at.sample >= batch_ || at.w > last_[kLastAxis]) * kNoRow;
#pragma unroll
    for (int i = 0; i < kAxes; ++i) {
      flags |= ((along[i] == 0) * kFirstAlong | (along[i] == last_[i]) * kLastAlong) << i;
    }
    return y_.offset(at.sample, 0, at.d, at.h, at.w) * kFlags + flags;
  }

  CC_DEVICE Entry column_entry(int column, bool exists) const {
    int flags = kNoRow | !exists * kNoColumn;
    if (!has_phases_) return column * y_.channel_stride * kFlags + flags;
    const auto at = columns_.locate(column);
    int64_t offset = at.channel * y_.channel_stride;
#pragma unroll
    for (int i = 0; i < kAxes; ++i) {
      const Siblings& s = columns_.phases.axes[i];
      offset += at.phase[i] * s.y_stride;
      flags |= ((at.phase[i] < s.begin) * kFirstAlong | (at.phase[i] >= s.end) * kLastAlong) << i;
    }
    return offset * kFlags + flags;
  }

  // Lanes run along a panel's lines, which are the product's rows or its columns.
  template <int kLines, int kLength>
  CC_DEVICE void write(const Panel<T, kLines>& panel, const Entry* lines,
                       const Entry* along) const {
    const auto in_packs = [&]<int kPack>(Pack<T, kPack>) CC_INLINE_LAMBDA {
      constexpr int kLanes = kLength / kPack, kLinesAtOnce = kThreads / kLanes;
      const unsigned thread = fresh_thread_index(), position = thread % kLanes * kPack;
      const Entry own = along[position];
      T* target = static_cast<T*>(y_.data) + (own >> 8);
#pragma unroll 4
      for (int i = 0; i < kLines; i += kLinesAtOnce) {
        const int line = i + thread / kLanes;
        const auto pack = Pack<T, kPack>::load(panel.at(line, position));
        pack.store_if((lines[line] & own & (kFlags - 1)) == 0, target + (lines[line] >> 8));
      }
    };
    if (pack_ == kChunk<T>) return in_packs(Pack<T, kChunk<T>>{});
    pack_ > 1 ? in_packs(Pack<T, kChunk<T> / 2>{}) : in_packs(Pack<T, 1>{});
  }

  Volume y_;
  View bias_;
  PixelGrid grid_;
  OutputColumns columns_;
  int batch_, last_[kAxes];
  bool has_phases_, along_columns_;
  int pack_ = 1;  // the elements of one store
};

}  // namespace causal_conv::gpu::gemm
