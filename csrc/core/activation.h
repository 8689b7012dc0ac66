// Activations and their slopes. `Math::sigmoid` is the one approximation that a back end brings.
#pragma once

#include <type_traits>

#include "core/common.h"

namespace causal_conv {

enum class Activation : uint8_t { kNone, kSilu };
inline constexpr int kActivationCount = 2;

// Calls `f` with `activation` as a constant, so that a loop inside `f` does not test it.
template <class F>
CC_INLINE void with_activation(Activation activation, F f) {
  if (activation == Activation::kSilu)
    return f(std::integral_constant<Activation, Activation::kSilu>{});
  f(std::integral_constant<Activation, Activation::kNone>{});
}

template <class Math, class Real>
CC_INLINE Real activate(Activation activation, Real z) {
  return activation == Activation::kSilu ? z * Math::sigmoid(z) : z;
}

// The gradient before the activation, given the gradient `dy` after it.
template <class Math, class Real>
CC_INLINE Real activation_gradient(Activation activation, Real z, Real dy) {
  if (activation == Activation::kNone) return dy;
  const Real s = Math::sigmoid(z);
  return dy * Math::fma(s, Math::fma(-z, s, z), s);
}

}  // namespace causal_conv
