// The way out for a layer whose output is channels-last: y = activation(sums + residual).
//
// A warp has 16 whole rows of the tile. It rounds them into its own rows of a slab, reads them back
// with a chunk of columns for each lane, and hands them to TMA. So it waits for no other warp, the
// residual's loads coalesce, and a lane needs the coefficients of a few channels only.
#pragma once

#include "gpu/device/nonlinearity.cuh"
#include "gpu/gemm/output_boxes.cuh"

namespace causal_conv::gpu::gemm {

inline constexpr int kWarpRows = 16;

// Shared memory holds the biases, the slabs, and Snake's two coefficients for each column.
struct WarpBoxes {
  static constexpr int kWordBytes = 2;  // TMA would round floats, so it moves each as two words

  tma::Map map{};
  ChannelActivation activation;
  char *residual = nullptr, *sums = nullptr;  // the second are stored without their activation
  int row_bytes = 0, rows = 0;
  int slabs = 0;  // with two, one is filled while the other leaves
  // The product's rows come in runs, of which the first `run_length` exist. No box spans two.
  Divisor run_rows;
  int run_length = 0;

  // A box must not reach into the next tile's columns.
  static bool fits(const GeneralParams& p, int width) {
    return width >= p.filters() || width * size_of(p.dtype) % kSwizzleBytes == 0;
  }
  static int shared_bytes(int slabs, const Epilogue& epilogue) {
    const bool has_snake = epilogue.activation.kind == Nonlinearity::kSnake;
    return kBiasBytes + slabs * kSlabBytes + has_snake * 2 * kMaxColumns * sizeof(float);
  }

  WarpBoxes() = default;  // for an output that is no matrix

  // The product has `padded_width` rows for each row of the output.
  WarpBoxes(const GeneralParams& p, int padded_width, int slabs, const Epilogue& epilogue,
            const Context& context)
      : activation(epilogue.activation),
        row_bytes(p.filters() * size_of(p.dtype)),
        rows(p.batch * p.axes[0].out * p.axes[1].out * padded_width),
        slabs(slabs) {
    char* const y = static_cast<char*>(p.y.data);
    if (epilogue.to_residual) residual = y + epilogue.to_residual;
    if (epilogue.to_activated) sums = y;
    const bool is_padded = padded_width != p.axes[kLastAxis].out;
    run_rows = Divisor(is_padded ? padded_width : rows);
    run_length = is_padded ? p.axes[kLastAxis].out : rows;
    const int64_t words = row_bytes / kWordBytes;
    map = tma::describe({y + epilogue.to_activated,
                         kWordBytes,
                         3,
                         {words, run_length, rows / run_rows.value()},
                         {1, words, words * run_length},
                         kWarpRows,
                         1},
                        context);
  }

  CC_INLINE explicit operator bool() const { return slabs > 0; }

  CC_DEVICE float* snake(char* shared) const {
    return reinterpret_cast<float*>(shared + kBiasBytes + slabs * kSlabBytes);
  }

  template <class T, class Sync>
  CC_DEVICE void share_snake(const Place& place, int channel, char* shared, Sync sync) const {
    if (activation.kind != Nonlinearity::kSnake) return;
    sync();  // The last tile's may still be read.
    if (const int column = threadIdx.x; column < place.columns) {
      const Snake own = snake_of<T>(activation, channel);
      snake(shared)[column] = own.frequency;
      snake(shared)[kMaxColumns + column] = own.amplitude;
    }
    sync();
  }

  // A block must not end while its shared memory is being read.
  static CC_DEVICE void await() {
    if (lane_index() == 0) tma::await_stores<0>();
  }
};

// One warp's rows of one tile.
template <class T, int kWidth>
class WarpRows {
 public:
  // This comes before the products, which then hide the residual's way from memory. Its first
  // slabs go to registers, and the others to L2.
  CC_DEVICE WarpRows(const WarpBoxes& y, const Place& place, int warp)
      : y_(y), place_(place), warp_(warp) {
    const int row = place.first_row + warp * kWarpRows;
    const auto [run, within] = y.run_rows.divide(row);
    run_ = run;
    within_ = within;
    count_ = warp * kWarpRows < place.rows && row < y.rows ? y.run_length - within : 0;
    if (!y.residual) return;
#pragma unroll
    for (int i = 0; i < kAhead; ++i) fetch(residuals_[i], i * kSlab);
    if (kWidth > kAhead * kSlab && lane_index() < lesser(count_, kWarpRows)) {
      prefetch_to_l2(y.residual + offset(lane_index(), kAhead * kSlab),
                     (place.columns - kAhead * kSlab) * int{sizeof(T)});
    }
  }

  // `turn` says which slab is next, and lasts from tile to tile.
  template <class Sums>
  CC_DEVICE void store(const Sums& tile, char* shared, int& turn) {
    if (count_ <= 0) return;
    // With one slab the compiler must see one turn, to free the sums' registers in it.
    const int columns = kWidth == kSlab ? 1 : place_.columns;
#pragma unroll 1
    for (int first = 0; first < columns; first += kSlab, turn ^= y_.slabs - 1) {
      const Panel<T, kTileHeight> slab{shared + kBiasBytes + turn * kSlabBytes};
      // Only lane 0 has stores to wait for, but a branch would cost more than the others' waiting.
      y_.slabs > 1 ? tma::await_stores<1>() : tma::await_stores<0>();
      sync_warp();
      stage<kSlab, false>(tile, first, slab);
      if (y_.residual || y_.activation.kind != Nonlinearity::kNone) {
        finish(slab, first, y_.snake(shared));
      }
      if constexpr (Sums::kByWarpgroup) warpgroup::publish_writes();
      sync_warp();
      if (lane_index() == 0) {
        const int word = (place_.first_column + first) * int{sizeof(T) / WarpBoxes::kWordBytes};
        tma::store_tiled(slab.at(warp_ * kWarpRows, 0), y_.map, word, within_, run_);
      }
      sync_warp();
    }
  }

 private:
  using Chunk = Pack<T, kChunk<T>>;
  static constexpr int kSlab = lesser(kWidth, kTileDepth<T>);
  static constexpr int kLanes = kSlab / kChunk<T>, kRowsAtOnce = kWarp / kLanes;
  static constexpr int kTurns = kWarpRows / kRowsAtOnce;
  // The slabs of the residual that registers hold. Narrow tiles share theirs with a second block.
  static constexpr int kAhead = kWidth > 64 && kWidth <= 128 ? 2 : 1;

  CC_DEVICE int64_t offset(int row, int column) const {
    return (int64_t{run_} * y_.run_length + within_ + row) * y_.row_bytes +
           (place_.first_column + column) * int{sizeof(T)};
  }

  // Calls `f(i, exists, address)` for each of the lane's chunks in the slab from column `first` on.
  template <class F>
  CC_DEVICE void for_each_chunk(char* matrix, int first, F f) const {
    const int lane = fresh_thread_index() % kWarp;
    const int row = lane / kLanes, column = first + lane % kLanes * kChunk<T>;
    const int count = column < place_.columns ? count_ - row : 0;
    matrix += offset(row, column);
#pragma unroll
    for (int i = 0; i < kTurns; ++i)
      f(i, i * kRowsAtOnce < count, offset_by(matrix, i * kRowsAtOnce, y_.row_bytes));
  }

  CC_DEVICE void fetch(Chunk (&chunks)[kTurns], int first) const {
    for_each_chunk(y_.residual, first, [&](int i, bool exists, char* at) CC_INLINE_LAMBDA {
      chunks[i] = Chunk::load_if(exists, at);
    });
  }

  // Each stage takes all of a lane's chunks, since two warps a scheduler hide little latency.
  CC_DEVICE void finish(const Panel<T, kTileHeight>& slab, int first, const float* snake) {
    const int lane = fresh_thread_index() % kWarp;
    const int row = warp_ * kWarpRows + lane / kLanes, column = lane % kLanes * kChunk<T>;
    Chunk chunks[kTurns];
    sync_warp();
#pragma unroll
    for (int i = 0; i < kTurns; ++i)
      chunks[i] = Chunk::load(slab.at(row + i * kRowsAtOnce, column));
    if (y_.residual) {
#pragma unroll
      for (int i = 0; i < kTurns; ++i) {
        chunks[i] = Chunk::narrow(chunks[i].widen() + residuals_[0][i].widen());
        residuals_[0][i] = residuals_[kAhead - 1][i];
      }
      if (kWidth > kAhead * kSlab) fetch(residuals_[kAhead - 1], first + kAhead * kSlab);
    }
    if (y_.sums) {
      for_each_chunk(y_.sums, first, [&](int i, bool exists, char* at) CC_INLINE_LAMBDA {
        chunks[i].store_if(exists, at);
      });
    }
    const auto apply = [&](const auto& activate) CC_INLINE_LAMBDA {
#pragma unroll
      for (Chunk& chunk : chunks) chunk = Chunk::narrow(activate(chunk.widen()));
    };
    snake += first + column;
    with_nonlinearity<T, kChunk<T>>(y_.activation.kind, snake, snake + kMaxColumns, apply);
#pragma unroll
    for (int i = 0; i < kTurns; ++i) chunks[i].store(slab.at(row + i * kRowsAtOnce, column));
  }

  const WarpBoxes& y_;
  const Place place_;
  const int warp_;
  int run_, within_, count_;  // the last may be more than a warp has
  Chunk residuals_[kAhead][kTurns] = {};
};

}  // namespace causal_conv::gpu::gemm
