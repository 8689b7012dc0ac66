// The L2 norm of each head of each token, and its gradient. A head's sums run from its own first
// channel, so its bits do not depend on where it lies.
#pragma once

#include "core/split_formula.h"
#include "cpu/kernels.h"
#include "cpu/simd/math.h"
#include "cpu/simd/strip.h"

namespace causal_conv::cpu::CC_ISA {

// What follows a head belongs to another, so a vector stops after `count` lanes.
CC_INLINE Vector load_up_to(const Real* from, int count) {
  if (count >= kLanes) return load(from);
  Vector vector = {};
  for (int lane = 0; lane < count; ++lane) vector[lane] = from[lane];
  return vector;
}

CC_INLINE void store_up_to(Real* to, int count, Vector vector) {
  if (count >= kLanes) return store(to, vector);
  for (int lane = 0; lane < count; ++lane) to[lane] = vector[lane];
}

CC_INLINE Real head_product(const Real* a, const Real* b, int size) {
  Vector sums = {};
  for (int left = size; left > 0; left -= kLanes, a += kLanes, b += kLanes) {
    sums = multiply_add(load_up_to(a, left), load_up_to(b, left), sums);
  }
  return sum_lanes(sums);
}

// y = f(y, other), for each vector of a head.
template <class F>
CC_INLINE void map_head(Real* y, const Real* other, int size, F f) {
  for (int left = size; left > 0; left -= kLanes, y += kLanes, other += kLanes) {
    store_up_to(y, left, f(load_up_to(y, left), load_up_to(other, left)));
  }
}

inline void normalise(const Heads& heads, const View& out, const Share& share) {
  for (int64_t token = share.begin; token < share.end; ++token) {
    const int64_t row = token / share.plan.length, t = token % share.plan.length;
    Real* channels = heads.y.at<Real>(row, 0, t);
    for (Real* y = channels; y < channels + heads.channels; y += heads.size) {
      const Real scale = norm_scale<Math>(head_product(y, y, heads.size), heads.eps);
      map_head(y, y, heads.size, [scale](Vector value, Vector) { return value * scale; });
    }
    write(out, row, 0, t, channels, {heads.channels, out.channel_stride});
  }
}

inline void norm_gradients(const Heads& heads, const View& incoming, const Share& share) {
  for (int64_t token = share.begin; token < share.end; ++token) {
    const int64_t row = token / share.plan.length, t = token % share.plan.length;
    Real *y = heads.y.at<Real>(row, 0, t), *dy = Workspace{share}.tile(0);
    read(dy, incoming, row, 0, t, {heads.channels, incoming.channel_stride});
    for (int c = 0; c < heads.channels; c += heads.size, y += heads.size, dy += heads.size) {
      const Real scale = norm_scale<Math>(head_product(y, y, heads.size), heads.eps);
      const Real projection = norm_projection(scale, head_product(y, dy, heads.size));
      map_head(y, dy, heads.size, [&](Vector value, Vector gradient) {
        using G = Group<1>;
        return norm_gradient<Math, G>({value}, {gradient}, G::all(scale), G::all(projection))[0];
      });
    }
  }
}

}  // namespace causal_conv::cpu::CC_ISA
