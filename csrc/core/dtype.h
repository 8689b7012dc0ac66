// Element types, at run time and at compile time.
#pragma once

#include <type_traits>

#include "core/common.h"

namespace causal_conv {

enum class DType : uint8_t { kHalf, kBFloat16, kFloat, kDouble, kBool, kInt32, kInt64, kOther };

// Storage only: each back end converts them in its own way.
struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class T>
inline constexpr DType kDTypeOf = std::is_same_v<T, Half>       ? DType::kHalf
                                  : std::is_same_v<T, BFloat16> ? DType::kBFloat16
                                  : std::is_same_v<T, float>    ? DType::kFloat
                                  : std::is_same_v<T, double>   ? DType::kDouble
                                                                : DType::kOther;

CC_INLINE constexpr int size_of(DType dtype) {
  if (dtype == DType::kHalf || dtype == DType::kBFloat16) return 2;
  if (dtype == DType::kFloat || dtype == DType::kInt32) return 4;
  return dtype == DType::kDouble || dtype == DType::kInt64 ? 8 : 1;
}

template <class T>
struct Tag {
  using type = T;
};

}  // namespace causal_conv
