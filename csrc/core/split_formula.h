// The L2 norm of a head and its gradient, for every kernel and for the CPU. `y` is the head before
// the norm, and `V` is a number or a bundle of numbers. The back end's `Math` brings `rsqrt`.
//
// Every GPU kernel adds a head's squares in one order, so that a token's bits do not depend on the
// kernel. Each pack of 4 channels is a chain of FMAs. Neighbouring packs are added in pairs, then
// those sums in pairs, up to 128 channels. Larger heads add such sums from first to last.
#pragma once

#include "core/split_params.h"

namespace causal_conv {

// What the norm multiplies the head by, given y . y.
template <class Math, class Real, class Eps>
CC_INLINE Real norm_scale(Real squares, Eps eps) {
  return Math::rsqrt(squares + static_cast<Real>(eps));
}

// The multiple of y that the norm removes from a gradient, given y . dy. The scale's square alone
// could overflow.
template <class Real>
CC_INLINE Real norm_projection(Real scale, Real y_dot_dy) {
  return y_dot_dy * scale * scale;
}

// The gradient of y, given the gradient `dy` after the norm.
template <class Math, class V>
CC_INLINE V norm_gradient(const V& y, const V& dy, const V& scale, const V& projection) {
  return scale * Math::fma(-projection, y, dy);
}

}  // namespace causal_conv
