// Element types, at run time and at compile time.
#pragma once

#include <exception>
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

// Not a logic_error, whose header would add seconds to the build of every kernel.
struct UnbuiltVariant : std::exception {
  const char* what() const noexcept override {
    return "causal_conv: a kernel variant was chosen that is not built";
  }
};

// Calls `f(Tag<T>{})` for the element types that tuned kernels are built for.
template <class F>
void dispatch_element(DType dtype, F&& f) {
  if (dtype == DType::kHalf) return f(Tag<Half>{});
  if (dtype == DType::kBFloat16) return f(Tag<BFloat16>{});
  if (dtype == DType::kFloat) return f(Tag<float>{});
  throw UnbuiltVariant();
}

// Calls `f(Tag<Real>{})` with the type that arithmetic on `dtype` is done in.
template <class F>
void dispatch_real(DType dtype, F&& f) {
  dtype == DType::kDouble ? f(Tag<double>{}) : f(Tag<float>{});
}

// Calls `f(std::integral_constant<..., value>{})` for the one of `kValues` that equals `value`.
template <auto... kValues, class V, class F>
void dispatch_value(V value, F&& f) {
  const bool found =
      ((value == kValues && (f(std::integral_constant<decltype(kValues), kValues>{}), true)) ||
       ...);
  if (!found) throw UnbuiltVariant();
}

}  // namespace causal_conv
