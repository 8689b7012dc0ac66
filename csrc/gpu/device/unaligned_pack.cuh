// Consecutive elements at an address of any alignment, cut out of the aligned 16-byte vectors that
// hold them.
#pragma once

#include "gpu/device/pack.cuh"

namespace causal_conv::gpu {

template <class T>
inline constexpr int kVectorElements = 16 / sizeof(T);

// The elements before `address` in its vector.
template <class T>
CC_DEVICE int skew_of(const T* address) {
  return static_cast<int>(reinterpret_cast<uintptr_t>(address) % 16 / sizeof(T));
}

template <class T, int N>
struct UnalignedPack {
  static constexpr int kVectors = N / kVectorElements<T> + 1;
  using Vector = Pack<T, kVectorElements<T>>;

  Vector vectors[kVectors]{};
  int skew = 0;

  // It may touch a vector's worth on either side of the elements.
  static CC_DEVICE UnalignedPack load_if(bool wanted, const T* address) {
    UnalignedPack pack;
    pack.skew = skew_of(address);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      pack.vectors[i] = Vector::load_if(wanted && (i + 1 < kVectors || pack.skew != 0),
                                        address - pack.skew + i * kVectorElements<T>);
    }
    return pack;
  }

  // Registers cannot be indexed at run time, but the lanes on one row agree on the branch.
  CC_DEVICE Pack<T, N> get() const {
    const uint32_t bytes = skew * sizeof(T);
    if (bytes < 8) return bytes < 4 ? from_word<0>() : from_word<1>();
    return bytes < 12 ? from_word<2>() : from_word<3>();
  }

 private:
  template <int kFirst>
  CC_DEVICE Pack<T, N> from_word() const {
    const auto word = [&](int i) { return vectors[i / 4].words[i % 4]; };
    Pack<T, N> pack;
#pragma unroll
    for (int i = 0; i < pack.kWords; ++i) {
      const uint64_t pair = uint64_t{word(kFirst + i + 1)} << 32 | word(kFirst + i);
      pack.words[i] = static_cast<uint32_t>(pair >> (sizeof(T) == 2 ? (skew & 1) * 16 : 0));
    }
    return pack;
  }
};

}  // namespace causal_conv::gpu
