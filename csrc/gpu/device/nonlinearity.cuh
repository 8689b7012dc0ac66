// The activations between dense convolutions, for the pass in front of one and the epilogue behind.
#pragma once

#include "core/prologue_params.h"
#include "gpu/device/pack.cuh"

namespace causal_conv::gpu {

// Snake of one channel: x + amplitude * sin^2(frequency * x).
struct Snake {
  float frequency, amplitude;  // the first in radians for 16-bit values, and else in half turns
};

template <class T>
CC_DEVICE Snake snake_of(const ChannelActivation& f, int channel) {
  constexpr float kPi = 3.14159265358979f;
  const auto read = [&](const View& view) {
    const float value = load_any<Math, float>(view, 0, channel, 0);
    return f.log_scale ? expf(value) : value;
  };
  return {read(f.alpha) / (sizeof(T) == 2 ? 1 : kPi), 1 / (read(f.beta) + 1e-9f)};
}

// The hardware's sine is off by 2^-21, and by a few roundings of its argument. That is far below
// the rounding of a 16-bit `x`, and takes less than half the instructions.
CC_DEVICE float rough_snake(float x, float radians, float amplitude) {
#if CC_SM
  const float sine = __sinf(x * radians);
#else
  const float sine = sinf(x * radians);
#endif
  return Math::fma(sine * sine, amplitude, x);
}

// The whole half turns come off an exact product, and a polynomial as good as fp32 takes the rest.
CC_DEVICE float snake(float x, float half_turns, float amplitude) {
  constexpr float kRounder = 0x1.8p23f;  // a sum with this has no fraction
  const float whole = Math::fma(x, half_turns, kRounder) - kRounder;
  const float rest = Math::fma(x, half_turns, -whole), square = lesser(rest * rest, 0.25f);
  float sine = -3.33569932f;
  for (const float next : {13.0367775f, -30.0984764f, 42.7269211f, -32.4696617f, 9.86960411f})
    sine = Math::fma(sine, square, next);
  return Math::fma(sine * square, amplitude, x);
}

// Near zero, exp(x) - 1 would cancel, so a series takes over.
CC_DEVICE float elu(float x) {
  constexpr float kLog2E = 1.4426950408889634f;
  float series = 1.0f / 24;
  for (const float next : {1.0f / 6, 0.5f, 1.0f}) series = Math::fma(series, x, next);
  // Both are computed first, or the choice would become a branch for each element.
  const float near = series * x, far = fast_exp2(kLog2E * x) - 1;
  const float negative = x > -0.125f ? near : far;
  return x > 0 ? x : negative;
}

// Calls `f(activate)` with the function of N channels, unless there is none. A loop inside `f` then
// tests nothing. Snake's coefficients lie in two arrays.
template <class T, int N, class F>
CC_DEVICE void with_nonlinearity(Nonlinearity kind, const float* frequencies,
                                 const float* amplitudes, F f) {
  switch (kind) {
    case Nonlinearity::kNone: return;
    case Nonlinearity::kSilu:
      return f([](const Floats<N>& x) { return activate<Math>(Activation::kSilu, x); });
    case Nonlinearity::kElu:
      return f([](const Floats<N>& x) { return Math::map([](float v) { return elu(v); }, x); });
    case Nonlinearity::kSnake: {
      const Floats<N> a = Pack<float, N>::load(frequencies).widen();
      const Floats<N> b = Pack<float, N>::load(amplitudes).widen();
      const auto of_one = [](auto... v) {
        return sizeof(T) == 2 ? rough_snake(v...) : snake(v...);
      };
      return f([&](const Floats<N>& x) { return Math::map(of_one, x, a, b); });
    }
  }
}

}  // namespace causal_conv::gpu
