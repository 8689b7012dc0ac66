// The CPU's arithmetic, in the form that core/activation.h takes, on any Group. There is no scalar
// twin: an edge is a vector with lanes to spare, so a token gets the same bits wherever it lies.
#pragma once

#include "core/fusion.h"
#include "cpu/simd/group.h"

namespace causal_conv::cpu::CC_ISA {

struct Math {
  // `f` of each vector of the arguments.
  template <class F, class G, class... Others>
  static CC_INLINE G map(F f, const G& first, const Others&... others) {
    return G::of([&](int v) { return f(first[v], others[v]...); });
  }

  template <class G>
  static CC_INLINE G fma(const G& a, const G& b, const G& c) {
    return map([](Vector x, Vector y, Vector z) { return multiply_add(x, y, z); }, a, b, c);
  }

  static CC_INLINE float rsqrt(float value) { return 1 / __builtin_sqrtf(value); }
  static CC_INLINE double rsqrt(double value) { return 1 / __builtin_sqrt(value); }

#ifdef CC_FP64
  template <class G>
  static CC_INLINE G sigmoid(G z) {
    return map(
        [](Vector x) { return 1 / (1 + Vector{__builtin_exp(-x[0]), __builtin_exp(-x[1])}); }, z);
  }
#else
  // 1 / (1 + 2^n * 2^f), where n + f = -z * log2(e), n is whole and |f| <= 1/2.
  template <class G>
  static CC_INLINE G sigmoid(G z) {
    // At the ends 2^n becomes infinity and zero, so the result is exactly 0 and 1.
    z = G::of([&](int v) { return clamp_lanes(z[v], -88.7f, 88.0f); });
    const G minus_log2e = G::all(-1.44269504f);
    // Floats of this size are whole, so the sum's last bits are the biased exponent of 2^n.
    const G magic = G::all(0x1.8p23f + 127);
    const G biased = fma(z, minus_log2e, magic);
    const G f = fma(z, minus_log2e, magic - biased);
    G power = G::all(0.00132647355f);  // a minimax fit of 2^f, with a relative error of 1e-7
    power = fma(power, f, G::all(0.00967151765f));
    power = fma(power, f, G::all(0.0555073395f));
    power = fma(power, f, G::all(0.240222424f));
    power = fma(power, f, G::all(0.693147004f));
    power = fma(power, f, G::all(1));
    const G scale = G::of([&](int v) { return Vector(Words(biased[v]) << 23); });
    const G denominator = fma(power, scale, G::all(1));
    return G::of([&](int v) { return 1 / denominator[v]; });
  }
#endif
};

}  // namespace causal_conv::cpu::CC_ISA
