// Small helpers that host and device code share.
#pragma once

#include <cstdint>

// Forced inline, so that a copy compiled for one CPU instruction set is never linked into another.
#if defined(__CUDACC__) || defined(__HIPCC__)
#define CC_INLINE __host__ __device__ inline __attribute__((always_inline))
#else
#define CC_INLINE inline __attribute__((always_inline))
#endif

namespace causal_conv {

// Tuned kernels count tokens in an int, and look a tile and a filter's reach beyond both ends of a
// row. These limits leave room for that.
inline constexpr int kMaxLength = 1 << 30, kMaxReach = 1 << 20;
// The largest stride, in elements of up to 4 bytes, whose bytes fit an int.
inline constexpr int kMaxStride = INT32_MAX / 4;

template <class T>
CC_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
CC_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
CC_INLINE constexpr T clamp(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

template <class T, class U>
CC_INLINE constexpr T ceil_div(T a, U b) {
  return (a + b - 1) / b;
}

template <class T, class U>
CC_INLINE constexpr T round_up(T a, U multiple) {
  return ceil_div(a, multiple) * multiple;
}

template <class To, class From>
CC_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

}  // namespace causal_conv
