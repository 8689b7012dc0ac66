// The taps along the last axis read the same pixels, each a few further on. So a tile can load one
// line of pixels for a whole row of the filter, and start the tensor cores lower in it for each
// tap.
//
//     line      p0  p1  p2  ...  p127 | p128  p129        the tile's pixels, and a halo
//     tap 0     [ p0   ...   p127 ]
//     tap 1         [ p1   ...   p128 ]                   the swizzle follows the address, so an
//     tap 2             [ p2   ...   p129 ]               operand may start at any row
//
// Where a line wraps around the image's edge, the halo's pixels make rows of the product that are
// dropped. The sums keep their order, and so their bits.
#pragma once

#include "gpu/gemm/output_boxes.cuh"

namespace causal_conv::gpu::gemm {

// The call whose im2col matrix has the lines for rows: the halo widens the output, and the last
// axis has one tap. A box of the output must not span two of its rows, so those are rounded up.
inline GeneralParams as_lines(GeneralParams p) {
  Axis& last = p.axes[kLastAxis];
  const int box = p.axes[0].out * p.axes[1].out > 1 ? kWarpRows : kBoxRows;
  const int widened = round_up(last.out + (last.taps - 1) * last.dilation, box);
  last = {.in = last.in, .out = widened, .pad = last.pad};
  return p;
}

// How the tensor cores walk through a line. It is empty where the call cannot be read in lines.
template <class T>
LineWalk walk_lines(const Boxed& input) {
  const GeneralParams &p = input.p, lines = as_lines(p);
  const Axis& last = p.axes[kLastAxis];
  const int64_t instructions = int64_t{last.taps} * p.in_channels / kMmaDepth<T>;
  const int halo = (last.taps - 1) * last.dilation;
  const int64_t pixels = Boxed{lines}.pixels();
  if (last.stride != 1 || halo == 0 || halo > kTileHeight || instructions > LineWalk::kLongest ||
      !fits_a_map(lines) || pixels < 2 * kTileHeight || pixels > kMaxLength) {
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
