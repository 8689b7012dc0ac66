// Sequence boundaries, padding and slots, boiled down to one byte a token.
//
// Tuned kernels know nothing else of them. In a live token's byte, bit `lag` says that the input
// `lag` taps back counts, so bit 0 is set. The even values are the constants below.
#pragma once

#include "core/sequence.h"
#include "gpu/short/filter.cuh"

namespace causal_conv::gpu::short_filter {

inline constexpr uint32_t kPaddingToken = 0;
inline constexpr uint32_t kPrefixToken = 2;  // reads a state: another kernel computes it
inline constexpr uint32_t kInvalidToken = 4;

CC_INLINE uint32_t all_taps(int width) { return (1u << width) - 1; }
CC_DEVICE bool is_live(uint32_t mask) { return mask & 1; }
CC_DEVICE bool counts(uint32_t mask, int lag) { return mask & 1u << lag; }

template <int N>
CC_DEVICE bool counts(const Pack<uint8_t, N>& masks, int i, int lag) {
  return counts(masks.words[i / 4], i % 4 * 8 + lag);
}

// The mask of a token next to a state, in a call without `cu_seqlens`.
[[maybe_unused]] CC_RARE uint32_t mask_in_row(const DepthwiseParams& p, int row, int t) {
  return tap_mask(p, without_padding(p, {.row = row, .end = p.seqlen}), t);
}

// Turns the masks of prefix tokens and invalid tokens into those of padding, so that no tap of
// theirs counts.
template <int N>
CC_DEVICE Pack<uint8_t, N> only_live(Pack<uint8_t, N> masks) {
#pragma unroll
  for (uint32_t& word : masks.words) word &= (word & 0x01010101u) * 0xff;
  return masks;
}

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

// The same for a pack of tokens, which is stored whole. A prefix token keeps `side`, which may be a
// residual in the output's memory.
template <int N>
CC_DEVICE Floats<N> masked_outputs(const Pack<uint8_t, N>& masks, Floats<N> y,
                                   const Floats<N>& side) {
  uint32_t live = 0x01010101u;
#pragma unroll
  for (const uint32_t word : masks.words) live &= word;
  if (live == 0x01010101u) return y;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float filler = masks[i] == kPaddingToken ? 0 : __builtin_nanf("");
    if (!is_live(masks[i])) y[i] = masks[i] == kPrefixToken ? side[i] : filler;
  }
  return y;
}

// Each phase of each row has its masks together, in the order in which a thread meets them.
struct TapMasks {
  static constexpr int kAlignment = 16;

  const uint8_t* data = nullptr;  // null: every tap of every token counts
  int pitch = 0;

  CC_DEVICE const uint8_t* of(int index) const { return data + int64_t{index} * pitch; }
};

// Backward must leave prefixes out of its sums. Forward may write anything there, for a later
// kernel to overwrite, unless that one still needs a residual in the same memory.
inline bool needs_tap_masks(const DepthwiseParams& p, const DepthwiseGrads& g) {
  return p.seq_idx || p.cu_seqlens || has_slot_indices(p.states) ||
         (p.states.initial && (is_backward(g) || p.residual));
}

// Launches nothing where the call needs no masks.
TapMasks build_tap_masks(const DepthwiseParams& p, const DepthwiseGrads& g, int phases,
                         Context& context);

}  // namespace causal_conv::gpu::short_filter
