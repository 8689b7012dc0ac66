// The vector type of this build, and the only code that differs between instruction sets.
//
// This folder is compiled once for each set, and everything in it lies in that build's namespace,
// CC_ISA. From outside it may call only what is forced inline, or compiled elsewhere as libc is.
// Any other inline function, a template of the standard library's for one, could leave a copy with
// wide instructions for the linker to give to the baseline. .ci/cpu-builds checks for that.
#pragma once

#include "core/dtype.h"

#if defined(CC_FP64)
#define CC_SET_NAME "fp64"
#elif defined(__AVX512F__)
#define CC_SET_NAME "avx512"
#define CC_AVX512
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define CC_SET_NAME "avx2"
#define CC_AVX2
#elif defined(__SSE2__)
#define CC_SET_NAME "sse2"
#define CC_SSE2
#elif defined(__aarch64__)
#define CC_SET_NAME "neon"
#define CC_NEON
#else
#define CC_SET_NAME "portable"
#endif

#if defined(CC_AVX512) || defined(CC_AVX2)
#include <immintrin.h>
#elif defined(CC_SSE2)
#include <emmintrin.h>
#elif defined(CC_NEON)
#include <arm_neon.h>
#endif

// For a hot loop that is made of lambdas.
#define CC_FLATTEN __attribute__((flatten))

// For loops over an array of vectors that must live in registers.
#define CC_UNROLL _Pragma("GCC unroll 16")

namespace causal_conv::cpu::CC_ISA {

#if defined(CC_AVX512)
inline constexpr int kVectorBytes = 64;
#elif defined(CC_AVX2)
inline constexpr int kVectorBytes = 32;
#else
inline constexpr int kVectorBytes = 16;
#endif

#ifdef CC_FP64
using Real = double;
#else
using Real = float;
#endif

inline constexpr int kLanes = kVectorBytes / sizeof(Real);
using Vector = Real __attribute__((vector_size(kVectorBytes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));

template <class V = Vector>
CC_INLINE V load(const void* from) {
  V vector;
  __builtin_memcpy(&vector, from, sizeof(V));
  return vector;
}

template <class V>
CC_INLINE void store(void* to, V vector) {
  __builtin_memcpy(to, &vector, sizeof(V));
}

CC_INLINE Vector splat(Real value) { return value - Vector{}; }  // adding would lose a -0

// The first `count` lanes, and +0 in the rest.
CC_INLINE Vector first_lanes(Vector vector, int count) {
  static constexpr Real kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kIndices) < splat(count) ? vector : Vector{};
}

// Adds halves until one lane is left.
template <int kCount = kLanes, class V>
CC_INLINE Real sum_lanes(V vector) {
  if constexpr (kCount == 2) {
    return vector[0] + vector[1];
  } else {
    typedef Real Part __attribute__((vector_size(kCount / 2 * sizeof(Real))));
    Part halves[2];
    __builtin_memcpy(halves, &vector, sizeof(V));
    return sum_lanes<kCount / 2>(halves[0] + halves[1]);
  }
}

// Rounded once where the set has the instruction, and twice where not.
CC_INLINE Vector multiply_add(Vector a, Vector b, Vector c) {
#if defined(CC_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(CC_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(CC_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

#ifndef CC_FP64

// The masked forms of AVX-512 stand in for plain ones that GCC 12 warns about.
[[maybe_unused]] inline constexpr uint16_t kAllLanes = 0xffff;

// A NaN gives any value.
CC_INLINE Vector clamp_lanes(Vector vector, float low, float high) {
#if defined(CC_AVX512)
  const Vector raised = _mm512_maskz_max_ps(kAllLanes, vector, splat(low));
  return _mm512_maskz_min_ps(kAllLanes, raised, splat(high));
#elif defined(CC_AVX2)
  return _mm256_min_ps(_mm256_max_ps(vector, splat(low)), splat(high));
#elif defined(CC_SSE2)
  return _mm_min_ps(_mm_max_ps(vector, splat(low)), splat(high));
#elif defined(CC_NEON)
  return vminq_f32(vmaxq_f32(vector, splat(low)), splat(high));
#else
  return vector < low ? splat(low) : vector > high ? splat(high) : vector;
#endif
}

// Puts 16 bits in the upper half of each lane.
CC_INLINE Words to_upper_halves(Shorts shorts) {
#if defined(CC_AVX512)
  return Words(_mm512_maskz_cvtepu16_epi32(kAllLanes, __m256i(shorts))) << 16;
#elif defined(CC_AVX2)
  return Words(_mm256_cvtepu16_epi32(__m128i(shorts))) << 16;
#elif defined(CC_SSE2)
  return Words(_mm_unpacklo_epi16(__m128i{}, __m128i{bit_cast<long long>(shorts), 0}));
#elif defined(CC_NEON)
  return vshll_n_u16(shorts, 16);
#else
  return __builtin_convertvector(shorts, Words) << 16;
#endif
}

CC_INLINE Shorts upper_halves(Words words) {
#if defined(CC_AVX2)
  const __m256i low = __m256i(words >> 16);
  return Shorts(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
#elif defined(CC_SSE2)
  const __m128i low = __m128i(Ints(words) >> 16);
  return bit_cast<Shorts>(_mm_packs_epi32(low, low)[0]);
#else
  return __builtin_convertvector(words >> 16, Shorts);
#endif
}

CC_INLINE Vector widen(Shorts bits, Tag<BFloat16>) { return Vector(to_upper_halves(bits)); }

CC_INLINE Shorts narrow(Vector vector, Tag<BFloat16>) {
  const Words bits = Words(vector);
  return upper_halves(vector == vector ? bits + 0x7fff + (bits >> 16 & 1) : Words{} + 0x7fff0000);
}

// Without instructions for fp16, these two are core/portable_half.h with selects for its branches.
CC_INLINE Vector widen(Shorts bits, Tag<Half>) {
#if defined(CC_AVX512)
  return _mm512_maskz_cvtph_ps(kAllLanes, __m256i(bits));
#elif defined(CC_AVX2)
  return _mm256_cvtph_ps(__m128i(bits));
#elif defined(CC_NEON)
  return vcvt_f32_f16(vreinterpret_f16_u16(bits));
#else
  const Words upper = to_upper_halves(bits);
  const Ints magnitude = Ints(upper & 0x7fffffff) >> 16;
  const Ints normal = (magnitude << 13) + (112 << 23);
  const Ints subnormal = Ints(__builtin_convertvector(magnitude, Vector) * 0x1p-24f);
  const Ints result =
      (magnitude < 0x0400 ? subnormal : normal) | ((magnitude >= 0x7c00) & 0x7f800000);
  return Vector(Words(result) | (upper & 0x80000000));
#endif
}

CC_INLINE Shorts narrow(Vector vector, Tag<Half>) {
#if defined(CC_AVX512)
  return Shorts(_mm512_maskz_cvtps_ph(kAllLanes, vector, _MM_FROUND_TO_NEAREST_INT));
#elif defined(CC_AVX2)
  return Shorts(_mm256_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT));
#elif defined(CC_NEON)
  return vreinterpret_u16_f16(vcvt_f16_f32(vector));
#else
  const Ints magnitude = Ints(vector) & 0x7fffffff;
  const Ints normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Ints subnormal = Ints(Vector(magnitude) + 0.5f) - Ints(splat(0.5f));
  const Ints beyond = 0x7c00 | ((magnitude > 0x7f800000) & 0x3ff);
  const Ints result = magnitude >= 0x47800000   ? beyond
                      : magnitude >= 0x38800000 ? normal
                                                : subnormal;
  return upper_halves(Words(result) << 16 | (Words(vector) & 0x80000000));
#endif
}

#endif  // CC_FP64

CC_INLINE Vector widen(Vector vector, Tag<Real>) { return vector; }
CC_INLINE Vector narrow(Vector vector, Tag<Real>) { return vector; }

}  // namespace causal_conv::cpu::CC_ISA
