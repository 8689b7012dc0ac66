// Writes the tap masks that tap_masks.cuh describes.
//
// Grid:    a thread for each mask, the padding at the end of each phase included.
// Thread:  finds its token's sequence, and tests whether each earlier tap stays inside it.
// Why:     this keeps boundaries, ids and slots out of the convolution's loops.
#include "core/sequence.h"
#include "gpu/device/grid_stride.cuh"
#include "gpu/short/tap_masks.cuh"

namespace causal_conv::gpu::short_filter {
namespace {

CC_DEVICE uint32_t mask_of_token(const DepthwiseParams& p, int row, int t) {
  const Sequence s = sequence_of(p, row, t);
  const Sequence::Kind kind = token_kind(p, s, t);
  if (kind != Sequence::kLive) return kind == Sequence::kPadding ? kPaddingToken : kInvalidToken;
  return t - s.begin < prefix_length(p) ? kPrefixToken : tap_mask(p, s, t);
}

__global__ void tap_masks_kernel(CC_PARAM DepthwiseParams p, CC_PARAM Box box, uint8_t* masks) {
  admit_next_kernel();
  box.for_each([&](int row, int phase, int64_t step) {
    const int64_t t = phase + step * box.channels;
    const uint32_t mask = t < p.seqlen ? mask_of_token(p, row, static_cast<int>(t)) : kPaddingToken;
    masks[(row * box.channels + phase) * box.positions + step] = static_cast<uint8_t>(mask);
  });
}

}  // namespace

TapMasks build_tap_masks(const DepthwiseParams& p, const DepthwiseGrads& g, int phases,
                         Context& context) {
  if (!needs_tap_masks(p, g)) return {};
  const int pitch = round_up(ceil_div(p.seqlen, phases), TapMasks::kAlignment);
  const Box box{p.batch, phases, pitch, false};
  uint8_t* masks = context.scratch<uint8_t>(box.count());
  launch(context, "tap_masks", tap_masks_kernel, grid_for_items(box.count()), p, box, masks);
  return {masks, pitch};
}

}  // namespace causal_conv::gpu::short_filter
