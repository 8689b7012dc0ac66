// Stages a stretch of a row in shared memory, as the aligned 16-byte vectors that hold it. So the
// row may start anywhere, and the stretch may reach beyond its ends, where it reads as zeros.
#pragma once

#include "gpu/device/async_copy.cuh"
#include "gpu/device/pack.cuh"

namespace causal_conv::gpu {

template <class T>
inline constexpr int kVectorElements = 16 / sizeof(T);

// The elements before `address` in its vector.
template <class T>
CC_DEVICE int skew_of(const T* address) {
  return static_cast<int>(reinterpret_cast<uintptr_t>(address) % 16 / sizeof(T));
}

// The bytes of shared memory that an excerpt of `count` elements needs.
CC_INLINE int excerpt_bytes(int count, int element_bytes) {
  return round_up(count * element_bytes + 16, 16);
}

// `kCopiers` neighbouring lanes share the work.
template <class T, int kCopiers>
class Excerpt {
 public:
  // Tokens [first, first + count) of a row of `length`.
  CC_DEVICE Excerpt(const T* row, int length, int first, int count)
      : skew_(skew_of(row + first)),
        vectors_(row + first - skew_),
        count_(skew_ + count),
        begin_(skew_ - first),
        end_(begin_ + length) {}

  // Where token `first` lies in the staged copy.
  CC_DEVICE int skew() const { return skew_; }

  // Starts the copies. Nothing is read from `tensor_end` on.
  CC_DEVICE void request(T* staged, const void* tensor_end) const {
    const int first = copier() * kVector;
    const T* from = vectors_ + first;
    if (begin_ <= 0 && count_ + kVector <= end_) {
#pragma unroll 1
      for (int i = first; i < count_; i += kGap, from += kGap) copy_async(staged + i, from);
      return;
    }
#pragma unroll 1
    for (int i = first; i < count_; i += kGap, from += kGap) {
      const bool wanted = i + kVector > begin_ && i < end_;
      if (!wanted || from + kVector <= tensor_end) {
        copy_async(staged + i, from, wanted);
      } else {
#pragma unroll 1
        for (int j = 0; j < kVector; ++j) staged[i + j] = i + j < end_ ? from[j] : T{};
      }
    }
  }

  // Once the copies have landed: zeroes the tokens of other rows that came with them.
  CC_DEVICE void clip(T* staged) const {
    if (begin_ <= 0 && count_ <= end_) return;
#pragma unroll 1
    for (int n = copier(); n < 2 * kVector; n += kCopiers) {
      const int i = n < kVector ? begin_ - 1 - n : end_ + n - kVector;
      if (i >= 0 && i < count_) staged[i] = T{};
    }
  }

 private:
  static constexpr int kVector = kVectorElements<T>, kGap = kCopiers * kVector;

  static CC_DEVICE int copier() { return threadIdx.x % kCopiers; }

  int skew_;
  const T* vectors_;
  int count_, begin_, end_;  // from the first vector to the excerpt's end, and to the row's ends
};

}  // namespace causal_conv::gpu
