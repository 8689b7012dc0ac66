// The CPU's arithmetic, in the form that core/activation.h takes. There is no scalar twin: an edge
// is a vector with lanes to spare, so a token gets the same bits wherever it lies.
#pragma once

#include "core/activation.h"
#include "cpu/simd/vector.h"

namespace causal_conv::cpu::CC_BUILD {

struct Math {
  static CC_INLINE Vector fma(Vector a, Vector b, Vector c) { return multiply_add(a, b, c); }

#ifdef CC_FP64
  static CC_INLINE Vector sigmoid(Vector z) {
    for (int lane = 0; lane < kLanes; ++lane) z[lane] = __builtin_exp(-z[lane]);
    return 1 / (1 + z);
  }
#else
  // 1 / (1 + 2^n * 2^f), where n + f = -z * log2(e), n is whole and |f| <= 1/2.
  static CC_INLINE Vector sigmoid(Vector z) {
    // At the ends 2^n becomes infinity and zero, so the result is exactly 0 and 1.
    z = clamp_lanes(z, -88.7f, 88.0f);
    const Vector minus_log2e = splat(-1.44269504f);
    // Floats of this size are whole, so the sum's last bits are the biased exponent of 2^n.
    const Vector magic = splat(0x1.8p23f + 127);
    const Vector biased = fma(z, minus_log2e, magic);
    const Vector f = fma(z, minus_log2e, magic - biased);
    Vector power = splat(0.00132647355f);  // a minimax fit of 2^f, with a relative error of 1e-7
    power = fma(power, f, splat(0.00967151765f));
    power = fma(power, f, splat(0.0555073395f));
    power = fma(power, f, splat(0.240222424f));
    power = fma(power, f, splat(0.693147004f));
    power = fma(power, f, splat(1));
    return 1 / fma(power, Vector(Words(biased) << 23), splat(1));
  }
#endif
};

}  // namespace causal_conv::cpu::CC_BUILD
