// The GPU's arithmetic, in the form that the formulas in core/ take.
#pragma once

#include "core/activation.h"
#include "gpu/platform.cuh"

namespace causal_conv::gpu {

struct Math {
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

  static CC_DEVICE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
  static CC_DEVICE double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }

  // Not by tanh, which is one instruction fewer but loses the negative tail.
  static CC_DEVICE float sigmoid(float z) {
    constexpr float kLog2E = 1.4426950408889634f;
    return fast_reciprocal(1 + fast_exp2(-kLog2E * z));
  }
  static CC_DEVICE double sigmoid(double z) { return 1 / (1 + exp(-z)); }
};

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
