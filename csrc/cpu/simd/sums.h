// The innermost sums, for vectors along time and along channels. Each keeps up to eight vectors of
// sums in registers: enough to hide the latency of two FMA units.
#pragma once

#include "cpu/simd/strip.h"

namespace causal_conv::cpu::CC_ISA {

// Factor `k` of a strip's channel `c` is `first[k * stride + c]`.
struct Factors {
  const Real* first;
  int64_t stride;
  int count;

  Factors reversed() const { return {first + (count - 1) * stride, -stride, count}; }
};

template <int kVectors, class Start, class Factor>
CC_INLINE void sum_vectors(Real* to, int i, Start start, Factor factor, int terms, const Real* from,
                           int64_t step) {
  Vector sums[kVectors];
  CC_UNROLL
  for (int v = 0; v < kVectors; ++v) sums[v] = start(i + v * kLanes);
  from += i;
  for (int k = 0; k < terms; ++k, from += step) {
    CC_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      sums[v] = multiply_add(factor(k, int64_t{i} + v * kLanes), load(from + v * kLanes), sums[v]);
    }
  }
  CC_UNROLL
  for (int v = 0; v < kVectors; ++v) store(to + i + v * kLanes, sums[v]);
}

// The vector of `to` at i is `start(i)` plus the sum of `factor(k, i)` times `from` at i + k *
// step.
template <class Start, class Factor>
CC_INLINE void sum_line(Real* to, int length, Start start, Factor factor, int terms,
                        const Real* from, int64_t step) {
  int i = 0;
  for (; i + 6 * kLanes < length; i += 8 * kLanes) {
    sum_vectors<8>(to, i, start, factor, terms, from, step);
  }
  if (i + 2 * kLanes < length) {
    sum_vectors<4>(to, i, start, factor, terms, from, step);
    i += 4 * kLanes;
  }
  if (i < length) sum_vectors<2>(to, i, start, factor, terms, from, step);
}

// `kRows` rows of `to`: row r is `start`, or +0, plus the sum of factor k times the row of `from`
// at `r * row_stride + k * term_stride`.
template <int kRows>
CC_INLINE void sum_rows(Real* to, int pitch, const Real* start, Factors factors, const Real* from,
                        int64_t row_stride, int64_t term_stride) {
  for (int c = 0; c < pitch; c += 2 * kLanes) {
    Vector sums[kRows][2];
    CC_UNROLL
    for (int i = 0; i < 2 * kRows; ++i) {
      sums[i / 2][i % 2] = start ? load(start + c + i % 2 * kLanes) : Vector{};
    }
    const Real *factor = factors.first + c, *term = from + c;
    for (int k = 0; k < factors.count; ++k, factor += factors.stride, term += term_stride) {
      CC_UNROLL
      for (int i = 0; i < 2 * kRows; ++i) {
        const int row = i / 2, v = i % 2;
        sums[row][v] = multiply_add(load(factor + v * kLanes),
                                    load(term + row * row_stride + v * kLanes), sums[row][v]);
      }
    }
    CC_UNROLL
    for (int i = 0; i < 2 * kRows; ++i) {
      store(to + i / 2 * pitch + c + i % 2 * kLanes, sums[i / 2][i % 2]);
    }
  }
}

inline void sum_along_channels(Real* to, int rows, int pitch, const Real* start, Factors factors,
                               const Real* from, int64_t row_stride, int64_t term_stride) {
  for (; rows >= 4; rows -= 4, to += 4 * pitch, from += 4 * row_stride) {
    sum_rows<4>(to, pitch, start, factors, from, row_stride, term_stride);
  }
  if (rows == 3) sum_rows<3>(to, pitch, start, factors, from, row_stride, term_stride);
  if (rows == 2) sum_rows<2>(to, pitch, start, factors, from, row_stride, term_stride);
  if (rows == 1) sum_rows<1>(to, pitch, start, factors, from, row_stride, term_stride);
}

// The recipe of core/formula.h: from the bias, or +0 without one, add the taps in order.
inline void apply_filter(const Strip& strip, Real* to, int tokens, const Real* bias, Factors taps,
                         Window window) {
  if (!strip.along_time()) {
    return sum_along_channels(to, tokens, strip.pitch, bias, taps, window.tile, strip.pitch,
                              strip.size(window.step));
  }
  const Vector start = splat(bias ? *bias : 0);
  const auto tap = [&](int k, int64_t) { return splat(taps.first[k * taps.stride]); };
  sum_line(to, tokens, [&](int) { return start; }, tap, taps.count, window.tile, window.step);
}

// sums[k] = the sum of a[i] * b[k][i] over `length` elements, whatever lies beyond them.
CC_INLINE void four_dot_products(Real (&sums)[4], const Real* a, const Real* const (&b)[4],
                                 int length) {
  Vector even[4] = {}, odd[4] = {};
  int i = 0;
  for (; i + 2 * kLanes <= length; i += 2 * kLanes) {
    CC_UNROLL
    for (int k = 0; k < 4; ++k) {
      even[k] = multiply_add(load(a + i), load(b[k] + i), even[k]);
      odd[k] = multiply_add(load(a + i + kLanes), load(b[k] + i + kLanes), odd[k]);
    }
  }
  for (; i < length; i += kLanes) {
    CC_UNROLL
    for (int k = 0; k < 4; ++k) even[k] += first_lanes(load(a + i) * load(b[k] + i), length - i);
  }
  CC_UNROLL
  for (int k = 0; k < 4; ++k) sums[k] = sum_lanes(even[k] + odd[k]);
}

// Adds to `sums[k * sum_stride]` the dot product of `a` and `b + k * step`, for `count` values of
// k.
inline void add_dot_products(Real* sums, int64_t sum_stride, int count, const Real* a,
                             const Real* b, int64_t step, int length) {
  for (int k = 0; k < count; k += 4) {
    const auto line = [&](int j) { return b + lesser(k + j, count - 1) * step; };
    Real products[4];
    four_dot_products(products, a, {line(0), line(1), line(2), line(3)}, length);
    for (int j = 0; j < lesser(4, count - k); ++j) sums[(k + j) * sum_stride] += products[j];
  }
}

// Adds to each channel of `sums` its total over a tile's tokens.
inline void add_totals(const Strip& strip, Real* sums, const Real* tile, int tokens) {
  if (strip.along_time()) {
    Vector totals[4] = {};
    int i = 0;
    for (; i + 4 * kLanes <= tokens; i += 4 * kLanes) {
      CC_UNROLL
      for (int v = 0; v < 4; ++v) totals[v] += load(tile + i + v * kLanes);
    }
    for (; i < tokens; i += kLanes) totals[0] += first_lanes(load(tile + i), tokens - i);
    *sums += sum_lanes((totals[0] + totals[1]) + (totals[2] + totals[3]));
    return;
  }
  for (int c = 0; c < strip.pitch; c += 2 * kLanes) {
    Vector low = {}, high = {};
    for (int i = 0; i < tokens; ++i) {
      low += load(tile + strip.size(i) + c), high += load(tile + strip.size(i) + c + kLanes);
    }
    store(sums + c, load(sums + c) + low);
    store(sums + c + kLanes, load(sums + c + kLanes) + high);
  }
}

// Adds to row k of `sums` the total of `dz` times tap k of `window`, for `width` taps.
inline void add_tap_gradients(const Strip& strip, Real* sums, int sum_pitch, int width,
                              const Real* dz, int tokens, Window window, Real* spare) {
  if (strip.along_time()) {
    return add_dot_products(sums, sum_pitch, width, dz, window.tile, window.step, tokens);
  }
  // A filter with tokens and taps changing places.
  sum_along_channels(spare, width, strip.pitch, nullptr, {dz, strip.pitch, tokens}, window.tile,
                     strip.size(window.step), strip.pitch);
  strip.add(sums, spare, width);
}

}  // namespace causal_conv::cpu::CC_ISA
