// 16-bit floats by their bits, for processors with no instruction for them. Ties round to even.
#pragma once

#include "core/dtype.h"

namespace causal_conv::portable {

CC_INLINE float widen(BFloat16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }

CC_INLINE BFloat16 to_bfloat16(float value) {
  if (value != value) return {0x7fff};
  const uint32_t bits = bit_cast<uint32_t>(value);
  return {static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

CC_INLINE float widen(Half value) {
  const uint32_t sign = uint32_t{value.bits & 0x8000u} << 16;
  const uint32_t magnitude = value.bits & 0x7fffu;
  if (magnitude >= 0x7c00) return bit_cast<float>(sign | 0x7f800000 | magnitude << 13);
  if (magnitude >= 0x0400) return bit_cast<float>(sign | ((magnitude << 13) + (112u << 23)));
  return bit_cast<float>(sign | bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f));
}

CC_INLINE Half to_half(float value) {
  const uint32_t sign = bit_cast<uint32_t>(value) >> 16 & 0x8000;
  const uint32_t magnitude = bit_cast<uint32_t>(value) & 0x7fffffff;
  uint32_t result;
  if (magnitude > 0x7f800000) {
    result = 0x7fff;
  } else if (magnitude >= 0x47800000) {  // 2^16 and beyond
    result = 0x7c00;
  } else if (magnitude >= 0x38800000) {  // normal: 2^-14 and beyond
    result = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  } else {  // Floats near 0.5 are 2^-24 apart, as subnormal halves are, so the sum rounds for us.
    result = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - bit_cast<uint32_t>(0.5f);
  }
  return {static_cast<uint16_t>(sign | result)};
}

}  // namespace causal_conv::portable
