// Turns a value that is known at run time into a template argument, through a generic lambda.
#pragma once

#include <exception>

#include "core/dtype.h"

namespace causal_conv {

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
