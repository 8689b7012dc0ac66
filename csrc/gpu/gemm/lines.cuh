// The taps along the last axis read the same pixels, each a few further on. So a tile loads one
// line of pixels for a whole row of the filter, and each tap's instructions start lower in it.
//
//     line      p0  p1  p2  ...  p127 | p128  p129        the tile's pixels, and a halo
//     tap 0     [ p0   ...   p127 ]
//     tap 1         [ p1   ...   p128 ]                   the swizzle follows the address, so an
//     tap 2             [ p2   ...   p129 ]               operand may start at any row
//
// Where a line wraps around the image's edge, the halo's pixels make rows of the product that are
// dropped. The sums keep their order, and so their bits.
#pragma once

#include "gpu/gemm/boxes.cuh"

namespace causal_conv::gpu::gemm {

// The call whose im2col matrix has the lines for rows: the halo widens the output, and the last
// axis has one tap. The output's rows become a `multiple` of pixels, for the sake of its stores.
inline GeneralParams as_lines(GeneralParams p, int multiple) {
  Axis& last = p.axes[kLastAxis];
  const int widened = round_up(last.out + (last.taps - 1) * last.dilation, multiple);
  last = {.in = last.in, .out = widened, .pad = last.pad};
  return p;
}

// How the tensor cores walk through the `lines` of `p`. It is empty where they cannot.
template <class T>
LineWalk walk_lines(const GeneralParams& p, const GeneralParams& lines) {
  const Axis& last = p.axes[kLastAxis];
  const int64_t instructions = int64_t{last.taps} * p.in_channels / kMmaDepth<T>;
  const int halo = (last.taps - 1) * last.dilation;
  if (last.stride != 1 || halo == 0 || halo > kTileHeight || instructions > LineWalk::kLongest ||
      !fits_a_map(lines) || Boxed{lines}.pixels() > kMaxLength) {
    return {};
  }
  LineWalk walk{.lines = p.axes[0].taps * p.axes[1].taps,
                .pixels = kTileHeight + halo,
                .slabs = ceil_div(p.in_channels, kTileDepth<T>)};
  for (int tap = 0; tap < last.taps; ++tap) {
    for (int channel = 0; channel < p.in_channels; channel += kMmaDepth<T>) {
      const int bytes = channel / kTileDepth<T> * walk.slab_bytes() +
                        tap * last.dilation * kSwizzleBytes + channel % kTileDepth<T> * sizeof(T);
      walk.starts[walk.instructions++] = bytes / kChunkBytes;
    }
  }
  return walk;
}

}  // namespace causal_conv::gpu::gemm
