// Activations and their gradients, for every kernel and for the CPU.
//
// `V` is a number or a bundle of numbers. Each back end's `Math` brings `fma`, its own `sigmoid`,
// and `map`, which applies a function to each number of a bundle.
#pragma once

#include <type_traits>

#include "core/common.h"

namespace causal_conv {

// Exported programs store these codes, so a new activation goes last. The switches below have no
// default, which makes the compiler name any that lacks it.
enum class Activation : uint8_t { kNone, kSilu };
inline constexpr const char* kActivationNames[] = {"none", "silu"};
inline constexpr int kActivationCount = std::extent_v<decltype(kActivationNames)>;

// Calls `f` with `activation` as a constant, so that a loop inside `f` does not test it.
template <class F>
CC_INLINE void with_activation(Activation activation, F f) {
  switch (activation) {
    case Activation::kNone: return f(std::integral_constant<Activation, Activation::kNone>{});
    case Activation::kSilu: return f(std::integral_constant<Activation, Activation::kSilu>{});
  }
  __builtin_unreachable();
}

template <class Math, class V>
CC_INLINE V activate(Activation activation, const V& z) {
  switch (activation) {
    case Activation::kNone: return z;
    case Activation::kSilu: return z * Math::sigmoid(z);
  }
  __builtin_unreachable();
}

// The gradient before the activation, given the gradient `dy` after it.
template <class Math, class V>
CC_INLINE V activation_gradient(Activation activation, const V& z, const V& dy) {
  switch (activation) {
    case Activation::kNone: return dy;
    case Activation::kSilu: {
      const V s = Math::sigmoid(z);
      return dy * Math::fma(s, Math::fma(-z, s, z), s);
    }
  }
  __builtin_unreachable();
}

}  // namespace causal_conv
