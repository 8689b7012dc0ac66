// Single elements through their run-time dtype, for whatever is off the hot path.
#pragma once

#include "core/portable_half.h"
#include "core/view.h"

namespace causal_conv::cpu {

// The `Math` of `load_any` and `store_any`. It rounds as the vector code does.
struct Scalar {
  static CC_INLINE float widen(Half value) { return portable::widen(value); }
  static CC_INLINE float widen(BFloat16 value) { return portable::widen(value); }
  static CC_INLINE Half to_half(float value) { return portable::to_half(value); }
  static CC_INLINE BFloat16 to_bfloat16(float value) { return portable::to_bfloat16(value); }
};

}  // namespace causal_conv::cpu
