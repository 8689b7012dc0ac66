// Sequence boundaries, padding and slots, boiled down to one byte a token.
//
// Tuned kernels know nothing else of them. In a live token's byte, bit `lag` says that the input
// `lag` taps back counts, so bit 0 is set. The even values are the constants below.
#pragma once

#include "core/sequence.h"
#include "gpu/pack.cuh"

namespace causal_conv::gpu {

inline constexpr uint32_t kPaddingToken = 0;
inline constexpr uint32_t kHeadToken = 2;  // reads a state: another kernel computes it
inline constexpr uint32_t kInvalidToken = 4;

CC_INLINE uint32_t all_taps(int width) { return (1u << width) - 1; }
CC_DEVICE bool is_live(uint32_t mask) { return mask & 1; }
CC_DEVICE bool counts(uint32_t mask, int lag) { return mask & 1u << lag; }

// Whether every tap of each of these tokens counts.
template <int N>
CC_DEVICE bool all_regular(const Pack<uint8_t, N>& masks, int width) {
  uint32_t difference = 0;
#pragma unroll
  for (const uint32_t word : masks.words) difference |= word ^ all_taps(width) * 0x01010101u;
  return difference == 0;
}

// `y` for a live token, 0 for padding and NaN for an invalid one.
template <class T, int N>
CC_DEVICE Pack<T, N> masked_output(uint32_t mask, const Floats<N>& y) {
  Pack<T, N> pack = Pack<T, N>::narrow(y);
  if (!is_live(mask)) {
#pragma unroll
    for (uint32_t& word : pack.words) word = mask == kPaddingToken ? 0 : ~0u;
  }
  return pack;
}

// Masks are stored by strand: every `phases`-th token of a row, in the order a thread meets them.
struct TapMasks {
  static constexpr int kAlignment = 16;

  const uint8_t* data = nullptr;  // null: every tap of every token counts
  int pitch = 0;

  CC_DEVICE const uint8_t* strand(int index) const { return data + int64_t{index} * pitch; }
};

inline bool needs_tap_masks(const Conv1dParams& p) {
  return p.seq_idx || p.cu_seqlens || p.states.initial || has_slot_indices(p.states);
}

// Launches nothing where the call needs no masks.
TapMasks build_tap_masks(const Conv1dParams& p, int phases, Context& context);

}  // namespace causal_conv::gpu
