// A residual and the next layer's activation, applied while a channels-last tile lies in shared
// memory on its way out. A warp takes its own 16 rows, with a chunk of columns for each lane, so
// the residual's loads coalesce and a lane needs the coefficients of a few channels only.
#pragma once

#include "gpu/device/nonlinearity.cuh"
#include "gpu/gemm/output.cuh"

namespace causal_conv::gpu::gemm {

inline constexpr int kWarpRows = 16;
inline constexpr int kSnakeBytes = 2 * kMaxColumns * sizeof(float);

// A barrier must come between this and `SlabEpilogue::apply`.
CC_DEVICE void share_snake(const Epilogue& epilogue, const Place& place, float* coefficients) {
  const int column = threadIdx.x;
  if (epilogue.activation.kind != Nonlinearity::kSnake || column >= place.columns) return;
  const Snake snake = snake_of(epilogue.activation, place.first_column + column);
  coefficients[column] = snake.half_turns;
  coefficients[kMaxColumns + column] = snake.amplitude;
}

// The part of the output that a warp writes.
template <class T>
struct WarpRows {
  const T* first;
  int count, columns, pitch;
};

// It lives as long as its tile, so that the products hide the residual's way from memory.
template <class T, int kWidth>
class SlabEpilogue {
 public:
  static constexpr int kSlab = lesser(kWidth, kTileDepth<T>);

  // The first slabs of the residual go to registers, and the others to L2.
  CC_DEVICE void start(const Epilogue& epilogue, const WarpRows<T>& rows) {
#pragma unroll
    for (int ahead = 0; ahead < kAhead; ++ahead)
      fetch(residuals_[ahead], epilogue, rows, ahead * kSlab);
    const int row = lane_index() % kWarpRows;
#pragma unroll 1
    for (int column = (kAhead + lane_index() / kWarpRows) * kSlab;
         row < rows.count && column < rows.columns; column += kWarp / kWarpRows * kSlab) {
      prefetch_to_l2(residual_at(epilogue, rows, row, column));
    }
  }

  // Each stage takes all of a lane's chunks, since two warps a scheduler hide little latency.
  CC_DEVICE void apply(const Epilogue& epilogue, const WarpRows<T>& rows, int first,
                       const Panel<T, kTileHeight>& slab, const float* snake) {
    const int thread = fresh_thread_index(), column = thread % kLanes * kChunk<T>;
    const int first_row = thread / kWarp * kWarpRows + thread % kWarp / kLanes;
    Chunk chunks[kTurns];
    const auto for_each_chunk = [&](auto f) CC_INLINE_LAMBDA {
#pragma unroll
      for (int i = 0; i < kTurns; ++i)
        f(chunks[i], i, slab.at(first_row + i * kRowsAtOnce, column));
    };
    sync_warp();
    for_each_chunk([](Chunk& chunk, int, T* place) { chunk = Chunk::load(place); });
    if (epilogue.to_residual) {
      for_each_chunk([&](Chunk& chunk, int i, T*) {
        chunk = Chunk::narrow(chunk.widen() + residuals_[0][i].widen());
        residuals_[0][i] = residuals_[kAhead - 1][i];
      });
      if (kWidth > kAhead * kSlab)
        fetch(residuals_[kAhead - 1], epilogue, rows, first + kAhead * kSlab);
    }
    with_nonlinearity<kChunk<T>>(epilogue.activation.kind, snake + first + column,
                                 snake + kMaxColumns + first + column,
                                 [&](const auto& activate) CC_INLINE_LAMBDA {
                                   for_each_chunk([&](Chunk& chunk, int, T*) {
                                     chunk = Chunk::narrow(activate(chunk.widen()));
                                   });
                                 });
    for_each_chunk([](Chunk& chunk, int, T* place) { chunk.store(place); });
  }

 private:
  using Chunk = Pack<T, kChunk<T>>;
  static constexpr int kLanes = kSlab / kChunk<T>, kRowsAtOnce = kWarp / kLanes;
  static constexpr int kTurns = kWarpRows / kRowsAtOnce;

  // The slabs of the residual that registers hold: narrow tiles share theirs with a second block.
  static constexpr int kAhead = kWidth > 64 && kWidth <= 128 ? 2 : 1;

  static CC_DEVICE void fetch(Chunk (&chunks)[kTurns], const Epilogue& epilogue,
                              const WarpRows<T>& rows, int first) {
    const int lane = fresh_thread_index() % kWarp, column = first + lane % kLanes * kChunk<T>;
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      const int row = i * kRowsAtOnce + lane / kLanes;
      chunks[i] = Chunk::load_if(row < rows.count && column < rows.columns,
                                 residual_at(epilogue, rows, row, column));
    }
  }

  static CC_DEVICE const char* residual_at(const Epilogue& epilogue, const WarpRows<T>& rows,
                                           int row, int column) {
    const T* output = rows.first + int64_t{row} * rows.pitch + column;
    return reinterpret_cast<const char*>(output) + epilogue.to_residual;
  }

  static CC_DEVICE void prefetch_to_l2([[maybe_unused]] const void* address) {
#if CC_SM
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
  }

  Chunk residuals_[kAhead][kTurns] = {};
};

}  // namespace causal_conv::gpu::gemm
