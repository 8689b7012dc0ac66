// The epilogue of a product with a channels-last output, which adds a residual and activates.
// A warp has 16 whole rows of the tile. It turns them from fragments into chunks through its own
// rows of a slab, so it waits for no other warp, and a row may go anywhere or be dropped.
#pragma once

#include "gpu/gemm/output.cuh"

namespace causal_conv::gpu::gemm {

template <class T>
class OutputRows {
 public:
  // A warp makes this before the products, while which its residual comes to L2.
  CC_DEVICE OutputRows(const Output<T>& output, const Epilogue& epilogue, const Place& place)
      : output_(output), epilogue_(epilogue), place_(place) {
    if (!epilogue.to_residual) return;
    const Entry row = own_row();
    if (row & Output<T>::kNoRow) return;
    for (int column = lane_index() / kRows * kTileDepth<T>; column < place.columns;
         column += kWarp / kRows * kTileDepth<T>) {
      prefetch_to_l2(target(row, 0) + (place.first_column + column) * int64_t{sizeof(T)} +
                     epilogue.to_residual);
    }
  }

  // Snake's coefficients take the place of Output's tables. A barrier must follow.
  CC_DEVICE void share_coefficients(char* shared) const {
    const int column = threadIdx.x;
    if (epilogue_.activation.kind != Nonlinearity::kSnake || column >= place_.columns) return;
    const Snake snake = snake_of(epilogue_.activation, place_.first_column + column);
    coefficients(shared)[column] = snake.half_turns;
    coefficients(shared)[kMaxColumns + column] = snake.amplitude;
  }

  template <class Sums>
  CC_DEVICE void store(const Sums& tile, char* shared) const {
    constexpr int kSlab = lesser(Sums::kWidth, kTileDepth<T>);
    constexpr int kLanes = kSlab / kChunk<T>, kRowsAtOnce = kWarp / kLanes;
    constexpr int kTurns = kRows / kRowsAtOnce;
    using Chunk = Pack<T, kChunk<T>>;
    const int thread = fresh_thread_index(), first_row = thread / kWarp * kRows;
    const int within = thread % kLanes * kChunk<T>, down = thread % kWarp / kLanes;
    const Panel<T, kTileHeight> panel{shared + kBiasBytes};
    const Entry own = own_row();
#pragma unroll 1
    for (int first = 0; first < place_.columns; first += kSlab) {
      const int column = first + within;
      const Entry entry =
          output_.column_entry(place_.first_column + column, column < place_.columns);
      char* targets[kTurns];
      Chunk residuals[kTurns];
#pragma unroll
      for (int i = 0; i < kTurns; ++i) {
        const Entry row = shuffle<long long>(own, i * kRowsAtOnce + down);
        targets[i] = row & entry & (Output<T>::kFlags - 1) ? nullptr : target(row, entry);
        residuals[i] =
            Chunk::load_if(targets[i] && epilogue_.to_residual, targets[i] + epilogue_.to_residual);
      }
      stage<kSlab, false>(tile, first, panel);
      sync_warp();
      const float* snake = coefficients(shared) + column;
#pragma unroll
      for (int i = 0; i < kTurns; ++i) {
        Chunk chunk = Chunk::load(panel.at(first_row + i * kRowsAtOnce + down, within));
        if (epilogue_.to_residual) chunk = Chunk::narrow(chunk.widen() + residuals[i].widen());
        if (const Nonlinearity kind = epilogue_.activation.kind; kind != Nonlinearity::kNone) {
          chunk = Chunk::narrow(activate(kind, chunk.widen(), snake, snake + kMaxColumns));
        }
        chunk.store_if(targets[i], targets[i]);
      }
      sync_warp();
    }
  }

 private:
  using Entry = typename Output<T>::Entry;
  static constexpr int kRows = 16;

  static CC_DEVICE float* coefficients(char* shared) {
    return reinterpret_cast<float*>(Output<T>::row_table(shared));
  }

  // Lanes i and i + 16 hold the warp's row i.
  CC_DEVICE Entry own_row() const {
    const int thread = fresh_thread_index(), row = thread / kWarp * kRows + thread % kRows;
    return output_.row_entry(place_.first_row + row, row < place_.rows);
  }

  CC_DEVICE char* target(Entry row, Entry column) const {
    return reinterpret_cast<char*>(static_cast<T*>(output_.y_.data) + (row >> 8) + (column >> 8));
  }

  static CC_DEVICE void prefetch_to_l2([[maybe_unused]] const void* address) {
#if CC_SM
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
  }

  const Output<T>& output_;
  const Epilogue& epilogue_;
  const Place place_;
};

}  // namespace causal_conv::gpu::gemm
