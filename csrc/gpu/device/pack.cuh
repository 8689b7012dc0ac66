// Consecutive elements that move as one access, and stay in their storage type until used.
#pragma once

#include "core/view.h"
#include "gpu/device/math.cuh"

namespace causal_conv::gpu {

// Held as 32-bit words: an array of 16-bit values would take a register for each.
template <class T, int N>
struct Pack {
  static constexpr int kBytes = N * sizeof(T);
  static constexpr int kWords = ceil_div(kBytes, 4);
  static constexpr int kAccessBytes = lesser(kBytes & -kBytes, 16);  // and so its alignment

  uint32_t words[kWords];

  static CC_DEVICE Pack load(const T* address) {
    Pack pack;
    if constexpr (kBytes == 2) {
      pack.words[0] = load_vector<uint16_t>(address);
    } else if constexpr (kBytes == 4) {
      pack.words[0] = load_vector<uint32_t>(address);
    } else if constexpr (kBytes == 8) {
      const uint2 v = load_vector<uint2>(address);
      pack.words[0] = v.x, pack.words[1] = v.y;
    } else {
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        const uint4 v = load_vector<uint4>(reinterpret_cast<const char*>(address) + 4 * i);
        pack.words[i] = v.x, pack.words[i + 1] = v.y, pack.words[i + 2] = v.z,
        pack.words[i + 3] = v.w;
      }
    }
    return pack;
  }

  // For memory of any kind. What is not loaded is zero.
  static CC_DEVICE Pack load_branching(bool wanted, const T* address) {
    Pack pack{};
    if (wanted) pack = load(address);
    return pack;
  }

  CC_DEVICE void store(T* address) const {
    if constexpr (kBytes == 2) {
      store_vector(address, static_cast<uint16_t>(words[0]));
    } else if constexpr (kBytes == 4) {
      store_vector(address, words[0]);
    } else if constexpr (kBytes == 8) {
      store_vector(address, uint2{words[0], words[1]});
    } else {
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        store_vector(reinterpret_cast<char*>(address) + 4 * i,
                     uint4{words[i], words[i + 1], words[i + 2], words[i + 3]});
      }
    }
  }

  // These two are for global memory only, and use a predicate instead of a branch.
  static CC_DEVICE Pack load_if(bool wanted, const void* address) {
    Pack pack{};
#pragma unroll
    for (int i = 0; i < kBytes; i += kAccessBytes) {
      load_global_if<kAccessBytes>(wanted, static_cast<const char*>(address) + i,
                                   pack.words + i / 4);
    }
    return pack;
  }

  CC_DEVICE void store_if(bool wanted, void* address) const {
#pragma unroll
    for (int i = 0; i < kBytes; i += kAccessBytes) {
      store_global_if<kAccessBytes>(wanted, static_cast<char*>(address) + i, words + i / 4);
    }
  }

  CC_DEVICE T operator[](int i) const {
    if constexpr (sizeof(T) == 4) {
      return bit_cast<T>(words[i]);
    } else if constexpr (sizeof(T) == 2) {
      return {static_cast<uint16_t>(words[i / 2] >> i % 2 * 16)};
    } else {
      return static_cast<T>(words[i / 4] >> i % 4 * 8);
    }
  }

  // The pack whose element `i` is `element(i)`, bit for bit.
  template <class F>
  static CC_DEVICE Pack gather(F element) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (sizeof(T) == 4) {
        pack.words[i] = bit_cast<uint32_t>(element(i));
      } else {
        pack.words[i] = element(2 * i).bits | uint32_t{element(2 * i + 1).bits} << 16;
      }
    }
    return pack;
  }

  // The same for single elements as they were loaded, whose unused bits need no mask.
  static CC_DEVICE Pack join(const Pack<T, 1>* loaded) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      pack.words[i] = sizeof(T) == 4 ? loaded[i].words[0]
                                     : loaded[2 * i].words[0] + (loaded[2 * i + 1].words[0] << 16);
    }
    return pack;
  }

  CC_DEVICE Floats<N> widen() const {
    Floats<N> result;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if constexpr (std::is_same_v<T, BFloat16>) {
        result[i] = bit_cast<float>(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
      } else {
        result[i] = Math::widen((*this)[i]);
      }
    }
    return result;
  }

  static CC_DEVICE Pack narrow(const Floats<N>& values) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (sizeof(T) == 4) {
        pack.words[i] = bit_cast<uint32_t>(values[i]);
      } else {
        pack.words[i] = round_pair<T>(values[2 * i], values[lesser(2 * i + 1, N - 1)]);
      }
    }
    return pack;
  }
};

// `View::at` for indices that are not negative, which halves the multiplications.
template <class T>
CC_DEVICE T* element(const View& view, uint32_t row, uint32_t channel, uint32_t t = 0) {
  return view.at<T>(row, channel, t);
}

// A View whose strides count bytes, for kernels that are short of instructions.
struct ByteView {
  char* data;
  int64_t row_bytes;
  int channel_bytes, column_bytes;

  static bool fits(const View& view) {
    return greater(view.channel_stride, view.time_stride) <= kMaxStride;
  }

  explicit ByteView(const View& view)
      : data(static_cast<char*>(view.data)),
        row_bytes(view.batch_stride * size_of(view.dtype)),
        channel_bytes(static_cast<int>(view.channel_stride * size_of(view.dtype))),
        column_bytes(static_cast<int>(view.time_stride * size_of(view.dtype))) {}

  CC_DEVICE char* at(uint32_t row, int channel) const {
    return offset_by(data + row * row_bytes, channel, channel_bytes);
  }
};

// `bytes` is a power of two.
CC_INLINE bool is_aligned(const void* address, int64_t bytes) {
  return (reinterpret_cast<uintptr_t>(address) & (bytes - 1)) == 0;
}

// Whether `count` channels of any token of `view` make one aligned pack. True of an absent view.
CC_INLINE bool packs_channels(const View& view, int count) {
  if (!view || count == 1) return true;
  return view.channel_stride == 1 && view.batch_stride % count == 0 &&
         view.time_stride % count == 0 && is_aligned(view.data, count * size_of(view.dtype));
}

}  // namespace causal_conv::gpu
