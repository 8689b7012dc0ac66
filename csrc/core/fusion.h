// What is fused around the 1-D filter, written once for every kernel and for the CPU:
//
//   u = prologue(x, in_gate)        z = filter(u)        y = epilogue(z, side)
//
// `V` is a number, or any bundle of numbers that a back end's `Math` works on.
#pragma once

#include "core/depthwise_params.h"

namespace causal_conv {

enum class Fusion : uint8_t { kNone, kResidual, kGate };

CC_INLINE Fusion fusion_of(const DepthwiseParams& p) {
  return p.gated() ? Fusion::kGate : p.residual ? Fusion::kResidual : Fusion::kNone;
}

// The tensor that meets the result: the output gate or the residual.
CC_INLINE const View& side_input(const DepthwiseParams& p, Fusion fusion) {
  return fusion == Fusion::kGate ? p.out_gate : p.residual;
}

// A gated input is rounded to x's dtype, because that is what a state will hold of it.
template <class V, class Round>
CC_INLINE V prologue(const V& x, const V& in_gate, Round round) {
  return round(x * in_gate);
}

// The gradient of x or of the input gate, given that of u and the other one of the two.
template <class V>
CC_INLINE V prologue_gradient(const V& du, const V& other) {
  return du * other;
}

template <class Math, class V>
CC_INLINE V epilogue(Fusion fusion, Activation activation, const V& z, const V& side) {
  if (fusion == Fusion::kGate) return z * side;
  const V y = activate<Math>(activation, z);
  return fusion == Fusion::kResidual ? y + side : y;
}

// The gradient of z. It depends on z only with an activation, and on `side` only with a gate.
template <class Math, class V>
CC_INLINE V epilogue_gradient(Fusion fusion, Activation activation, const V& z, const V& side,
                              const V& dy) {
  return fusion == Fusion::kGate ? dy * side : activation_gradient<Math>(activation, z, dy);
}

template <class V>
CC_INLINE V out_gate_gradient(const V& z, const V& dy) {
  return dy * z;
}

}  // namespace causal_conv
