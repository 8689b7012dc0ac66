// The GPU's arithmetic, in the form that the formulas in core/ take.
#pragma once

#include "core/activation.h"
#include "gpu/device/platform.cuh"

namespace causal_conv::gpu {

// A few fp32 values in registers, which take each step of a formula together.
template <int N>
struct Floats {
  float values[N];

  CC_DEVICE float& operator[](int i) { return values[i]; }
  CC_DEVICE float operator[](int i) const { return values[i]; }
};

struct Math {
  // `f` of each element of the arguments.
  template <class F, int N, class... Others>
  static CC_DEVICE Floats<N> map(F f, Floats<N> first, const Others&... others) {
#pragma unroll
    for (int i = 0; i < N; ++i) first[i] = f(first[i], others[i]...);
    return first;
  }
  template <class F, class... Numbers>
  static CC_DEVICE auto map(F f, Numbers... numbers)
    requires(std::is_floating_point_v<Numbers> && ...)
  {
    return f(numbers...);
  }

  static CC_DEVICE float widen(float value) { return value; }
  static CC_DEVICE float widen(double value) { return static_cast<float>(value); }
  static CC_DEVICE float widen(Half value) { return half_to_float(value.bits); }
  static CC_DEVICE float widen(BFloat16 value) { return portable::widen(value); }

  template <class T>
  static CC_DEVICE T narrow(float value) {
    if constexpr (sizeof(T) == 4) {
      return value;
    } else {
      return {static_cast<uint16_t>(round_pair<T>(value, 0))};
    }
  }
  static CC_DEVICE Half to_half(float value) { return narrow<Half>(value); }
  static CC_DEVICE BFloat16 to_bfloat16(float value) { return narrow<BFloat16>(value); }

  static CC_DEVICE double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
  template <class V>
  static CC_DEVICE V fma(const V& a, const V& b, const V& c) {
    return map([](float x, float y, float z) { return __builtin_fmaf(x, y, z); }, a, b, c);
  }

  static CC_DEVICE double rsqrt(double x) { return 1 / sqrt(x); }
  static CC_DEVICE float rsqrt(float x) { return fast_rsqrt(x); }

  static CC_DEVICE double sigmoid(double z) { return 1 / (1 + exp(-z)); }
  // Not by tanh, which is one instruction fewer but loses the negative tail.
  template <class V>
  static CC_DEVICE V sigmoid(const V& z) {
    constexpr float kLog2E = 1.4426950408889634f;
    return map([](float x) { return fast_reciprocal(1 + fast_exp2(-kLog2E * x)); }, z);
  }
};

template <int N>
CC_DEVICE Floats<N> operator-(const Floats<N>& a) {
  return Math::map([](float x) { return -x; }, a);
}

template <int N>
CC_DEVICE Floats<N> operator*(const Floats<N>& a, const Floats<N>& b) {
  return Math::map([](float x, float y) { return x * y; }, a, b);
}

template <int N>
CC_DEVICE Floats<N> operator+(const Floats<N>& a, const Floats<N>& b) {
  return Math::map([](float x, float y) { return x + y; }, a, b);
}

// a * b + c, or c.
template <int N>
CC_DEVICE Floats<N> fma_if(bool wanted, const Floats<N>& a, const Floats<N>& b,
                           const Floats<N>& c) {
  return Math::map([=](float x, float y, float z) { return fma_if(wanted, x, y, z); }, a, b, c);
}

template <int N>
CC_DEVICE Floats<N> splat(float value) {
  return Math::map([=](float) { return value; }, Floats<N>{});
}

// `a`, or +0. Masks select and never multiply, because 0 * NaN is NaN.
template <int N>
CC_DEVICE Floats<N> keep_if(bool keep, const Floats<N>& a) {
  return Math::map([=](float x) { return keep ? x : 0.0f; }, a);
}

// The sum over a warp, in every lane, in a fixed order.
template <class Real>
CC_DEVICE Real warp_sum(Real value) {
#pragma unroll
  for (int lanes = kWarp / 2; lanes > 0; lanes /= 2) value += shuffle_xor(value, lanes);
  return value;
}

// Division of numbers in [0, 2^31) by a launch-time constant, as a multiply and a shift.
class Divisor {
 public:
  struct Result {
    int quotient, remainder;
  };

  explicit Divisor(int64_t divisor = 1) : value_(static_cast<int>(divisor)) {
    while ((int64_t{1} << shift_) < divisor) ++shift_;
    multiplier_ = static_cast<uint32_t>(ceil_div(uint64_t{1} << (31 + shift_), divisor));
  }

  CC_INLINE int value() const { return value_; }

  CC_INLINE Result divide(int n) const {
    const auto high =
        static_cast<uint32_t>(uint64_t{2 * static_cast<uint32_t>(n)} * multiplier_ >> 32);
    const int quotient = static_cast<int>(high >> shift_);
    return {quotient, n - quotient * value_};
  }

 private:
  int value_;
  uint32_t multiplier_ = 0;
  int shift_ = 0;
};

}  // namespace causal_conv::gpu
