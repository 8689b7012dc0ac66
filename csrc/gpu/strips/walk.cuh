// A thread's walk down a strip of an image. It reads each row under the strip once, several rows
// before it needs it. docs/internals/strips.md explains the design.
#pragma once

#include <utility>

#include "gpu/device/pack.cuh"

namespace causal_conv::gpu::strips {

inline constexpr int kThreads = 128;

// What a kernel is compiled for. A strip is made of cells: of one output each, or of 2 x 2 where
// the input is `kSpread`, as if a zero stood between each two of its elements. That makes a
// convolution the input's gradient of one at stride 2.
template <int kFilterSide, int kStep, int kSpreadBy, bool kInPlanes>
struct Variant {
  static constexpr int kSide = kFilterSide, kStride = kStep, kSpread = kSpreadBy;
  static constexpr bool kPlanes = kInPlanes;
  // The inputs along one side of a cell's filter.
  static constexpr int kTaps = ceil_div(kSide, kSpread);
  // The rows of cells that an input row can reach.
  static constexpr int kOpen = ceil_div(kTaps, kStride);
  // In planes, an odd count of cells spreads a warp's accesses over the banks of shared memory.
  static constexpr int kColumns = kPlanes ? (kStride * kSpread > 1 ? 3 : 7) : 4 / kSpread;
  static constexpr int kSpan = (kColumns - 1) * kStride + kTaps;
  static constexpr int kChannels = kPlanes ? 1 : 2;
  // A small filter has little arithmetic to hide a load behind, so it reads further ahead.
  static constexpr int kAhead = kSide == 3 ? kOpen : 1;

  using Values = Floats<kChannels>;

  // As many blocks as leave a thread the registers for its filter, its open rows and its loads.
  // The weight's gradient also reads dy.
  template <class T>
  static constexpr int resident_blocks(bool reads_dy) {
    const int floats = kSide * kSide + kOpen * kColumns * kSpread * kSpread + kSpan;
    const int loads = kAhead * (kStride * kSpan + reads_dy * kColumns) * Pack<T, kChannels>::kWords;
    const int others = reads_dy ? 32 : 24;
    return clamp(65536 / kThreads / (floats * kChannels + loads + others), 2, 6);
  }
};

// A thread's channels of a tensor, in global or in shared memory.
template <class T>
struct Image {
  T* data;
  int pitch, step;  // from row to row, and from column to column
};

// A place in an image that moves down, row by row, over `kCount` adjacent columns.
template <class T, class V, int kCount>
class Cursor {
 public:
  using Element = Pack<T, V::kChannels>;

  // The rows from `end` on do not exist, nor do negative ones.
  CC_DEVICE Cursor(const Image<T>& image, int row, int end, int column, int width)
      : first_(image.data + (Offset{row} * image.pitch + Offset{column} * image.step)),
        pitch_(image.pitch),
        step_(image.step),
        row_(row),
        end_(greater(end, 0)) {
    const auto first = [](int count) { return (1u << clamp(count, 0, kCount)) - 1; };
    columns_ = opaque(first(width - column) & ~first(-column));
  }

  CC_DEVICE bool holds_row(int below = 0) const { return unsigned(row_ + below) < end_; }
  CC_DEVICE int rows_left() const { return static_cast<int>(end_) - row_; }
  CC_DEVICE bool holds_column(int i) const { return columns_ >> i & 1; }

  // Leaves as they are the elements that do not exist.
  CC_DEVICE void read(Element (&row)[kCount]) {
    visit([&](int i, bool exists, const T* address) {
      if constexpr (!V::kPlanes)
        return load_global_if<Element::kBytes>(exists, address, row[i].words);
      if (exists) row[i] = Element::load(address);
    });
  }

  CC_DEVICE void write(const typename V::Values (&row)[kCount]) {
    visit([&](int i, bool exists, T* address) {
      const Element element = Element::narrow(row[i]);
      if constexpr (!V::kPlanes) return element.store_if(exists, address);
      if (exists) element.store(address);
    });
  }

 private:
  using Offset = std::conditional_t<V::kPlanes, int, int64_t>;

  template <class F>
  CC_DEVICE void visit(F f) {
    // One instruction turns the bits of a register into predicates.
    const uint32_t columns = opaque(holds_row() ? columns_ : 0);
    T* address = first_;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      f(i, V::kPlanes ? columns >> i & 1 : opaque(columns & 1 << i), address);
      address += V::kPlanes ? 1 : step_;
    }
    ++row_;
    first_ += pitch_;
  }

  T* first_;
  int pitch_, step_, row_;
  uint32_t end_, columns_;
};

// A cursor that has `kDepth` rows on their way. A column outside the image is never loaded, and so
// stays zero.
template <class T, class V, int kCount, int kDepth>
class Reader {
 public:
  Cursor<T, V, kCount> cursor;

  CC_DEVICE explicit Reader(const Cursor<T, V, kCount>& top) : cursor(top) {}

  CC_DEVICE void start() {
#pragma unroll
    for (auto& row : rows_) cursor.read(row);
  }

  // Returns whether the row exists. `turn` counts the calls, and may start anew after any multiple
  // of the depth.
  CC_DEVICE bool next(int turn, typename V::Values (&row)[kCount]) {
    const bool exists = cursor.holds_row(-kDepth);
    // The compiler would widen anew in each branch, and so keep the next loads from these
    // registers.
    const auto keep = [](float value) {
      return bit_cast<float>(opaque(bit_cast<uint32_t>(value)));
    };
#pragma unroll
    for (int i = 0; i < kCount; ++i) row[i] = Math::map(keep, rows_[turn % kDepth][i].widen());
    cursor.read(rows_[turn % kDepth]);
    return exists;
  }

 private:
  Pack<T, V::kChannels> rows_[kDepth][kCount]{};
};

// A step opens a row of cells, takes `kStride` input rows, and completes the oldest open row.
// Calls `body(step, turn)` for each. `turn` is the step modulo `kUnrolled`, as a constant, so that
// it can choose among registers.
template <int kUnrolled, class Body>
CC_DEVICE void walk(int steps, Body body) {
  [&]<int... kTurns>(std::integer_sequence<int, kTurns...>) CC_INLINE_LAMBDA {
    int step = 0;
#pragma unroll 1
    while (((body(step, std::integral_constant<int, kTurns>{}), ++step < steps) && ...)) continue;
  }(std::make_integer_sequence<int, kUnrolled>{});
}

}  // namespace causal_conv::gpu::strips
