// Several vectors that take each step of a formula together.
//
// An activation is one long chain of dependent instructions. Issued a vector after another, the
// chains clog the processor's queues while its units idle. Interleaved, they keep the units busy.
#pragma once

#include "cpu/simd/lines.h"

namespace causal_conv::cpu::CC_ISA {

template <int kCount>
struct Group {
  Vector vectors[kCount];

  // The group of `f(0)`, `f(1)` and so on.
  template <class F>
  static CC_INLINE Group of(F f) {
    Group group;
    CC_UNROLL
    for (int v = 0; v < kCount; ++v) group.vectors[v] = f(v);
    return group;
  }

  static CC_INLINE Group all(Real value) {
    return of([&](int) { return splat(value); });
  }

  template <class T>
  static CC_INLINE Group load(const T* from) {
    return of([&](int v) { return widen(CC_ISA::load<Packed<T>>(from + v * kLanes), Tag<T>{}); });
  }

  CC_INLINE void store(Real* to) const {
    CC_UNROLL
    for (int v = 0; v < kCount; ++v) CC_ISA::store(to + v * kLanes, vectors[v]);
  }

  CC_INLINE Vector operator[](int v) const { return vectors[v]; }

  friend CC_INLINE Group operator-(const Group& a) {
    return of([&](int v) { return -a[v]; });
  }
  friend CC_INLINE Group operator-(const Group& a, const Group& b) {
    return of([&](int v) { return a[v] - b[v]; });
  }
  friend CC_INLINE Group operator+(const Group& a, const Group& b) {
    return of([&](int v) { return a[v] + b[v]; });
  }
  friend CC_INLINE Group operator*(const Group& a, const Group& b) {
    return of([&](int v) { return a[v] * b[v]; });
  }
};

}  // namespace causal_conv::cpu::CC_ISA
