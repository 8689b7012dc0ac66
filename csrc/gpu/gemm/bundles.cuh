// A few filters leave most of a tile's columns empty, while each row of pixels is loaded again for
// every tap in depth and height. So neighbouring rows of the output take those columns, as phases
// whose filters each start one tap later:
//
//     input row       0   1   2   3   4           5 rows are loaded, and not 9
//     output row 0    w0  w1  w2  0   0
//     output row 1    0   w0  w1  w2  0           zeros add nothing, so the sums keep their bits
//     output row 2    0   0   w0  w1  w2
#pragma once

#include "gpu/gemm/boxes.cuh"
#include "gpu/gemm/slices.cuh"

namespace causal_conv::gpu::gemm {

inline void bundle(Slice& s, int axis, int count) {
  Axis& a = s.p.axes[axis];
  if (count == 1) return;
  s.phases.axes[axis] = {.count = count,
                         .end = (a.out - 1) % count + 1,
                         .staggered = true,
                         .y_stride = s.p.y.strides[axis],
                         .weight_stride = -s.p.weight.strides[axis]};
  a.out = ceil_div(a.out, count), a.taps += count - 1, a.stride = count;
  s.p.y.strides[axis] *= a.out == 1 ? 0 : count;
  s.p.out_channels *= count;
}

// The call in the bundles that cost least, which may be single rows.
inline Slice bundle_rows(const Slice& whole, const Context& context) {
  constexpr int kColumns = 32;  // of the narrowest tile
  // A bundle's output is stored without TMA and read again, which costs as much as this many loads.
  constexpr int kOutputLoads = 20;
  const GeneralParams& p = whole.p;
  if (p.groups > 1 || whole.phases.count() > 1 || p.in_channels * size_of(p.dtype) % 32 != 0) {
    return whole;
  }
  const auto most = [&](const Axis& a, int columns) {
    return a.stride == 1 && a.dilation == 1 ? lesser(kColumns / columns, a.out) : 1;
  };
  const auto loads = [](auto& q) { return double(q.out_pixels()) * q.taps() * q.in_channels; };
  const int64_t least_pixels = int64_t{kLeastWaves} * multiprocessors(context) * kTileHeight;
  double least = loads(p) - double(p.out_pixels()) * p.out_channels * kOutputLoads;
  Slice best = whole;
  for (int frames = 1; frames <= most(p.axes[0], p.out_channels); ++frames) {
    for (int rows = 1; rows <= most(p.axes[1], p.out_channels * frames); ++rows) {
      Slice s = whole;
      bundle(s, 0, frames), bundle(s, 1, rows);
      if (s.p.out_pixels() * p.batch < least_pixels || !fits_a_map(s.p)) break;
      if (loads(s.p) < least) least = loads(s.p), best = s;
    }
  }
  return best;
}

}  // namespace causal_conv::gpu::gemm
