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
  return x > 0 ? x : x > -0.125f ? series * x : fast_exp2(kLog2E * x) - 1;
}

// Snake's coefficients for the N channels lie in two arrays, and are read only for it.
template <int N>
CC_DEVICE Floats<N> activate(Nonlinearity kind, const Floats<N>& x, const float* half_turns,
                             const float* amplitudes) {
  switch (kind) {
    case Nonlinearity::kNone: return x;
    case Nonlinearity::kSilu: return causal_conv::activate<Math>(Activation::kSilu, x);
    case Nonlinearity::kElu: return Math::map([](float value) { return elu(value); }, x);
    case Nonlinearity::kSnake:
      return Math::map([](float value, float a, float b) { return snake(value, a, b); }, x,
                       Pack<float, N>::load(half_turns).widen(),
                       Pack<float, N>::load(amplitudes).widen());
  }
  __builtin_unreachable();
}

}  // namespace causal_conv::gpu
