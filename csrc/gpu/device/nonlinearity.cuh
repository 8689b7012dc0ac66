// The activations between dense convolutions, for the pass in front of one and the epilogue behind.
#pragma once

#include "core/prologue_params.h"
#include "gpu/device/pack.cuh"

namespace causal_conv::gpu {

// Snake of one channel: x + amplitude * sin^2(pi * half_turns * x).
struct Snake {
  float half_turns, amplitude;
};

CC_DEVICE Snake snake_of(const ChannelActivation& f, int channel) {
  constexpr float kPi = 3.14159265358979f;
  const auto read = [&](const View& view) {
    const float value = load_any<Math, float>(view, 0, channel, 0);
    return f.log_scale ? expf(value) : value;
  };
  return {read(f.alpha) / kPi, 1 / (read(f.beta) + 1e-9f)};
}

// The hardware's sine loses a digit for each digit of its argument. Here the whole half turns come
// off an exact product, and a polynomial as good as fp32 takes the rest.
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
template <int N, class F>
CC_DEVICE void with_nonlinearity(Nonlinearity kind, const float* half_turns,
                                 const float* amplitudes, F f) {
  switch (kind) {
    case Nonlinearity::kNone: return;
    case Nonlinearity::kSilu:
      return f([](const Floats<N>& x) { return activate<Math>(Activation::kSilu, x); });
    case Nonlinearity::kElu:
      return f([](const Floats<N>& x) { return Math::map([](float v) { return elu(v); }, x); });
    case Nonlinearity::kSnake: {
      const Floats<N> a = Pack<float, N>::load(half_turns).widen();
      const Floats<N> b = Pack<float, N>::load(amplitudes).widen();
      return f([&](const Floats<N>& x) {
        return Math::map([](float v, float turns, float size) { return snake(v, turns, size); }, x,
                         a, b);
      });
    }
  }
}

}  // namespace causal_conv::gpu
