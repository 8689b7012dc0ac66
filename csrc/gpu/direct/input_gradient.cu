// The input's gradient of a direct convolution with 3 taps at stride 2 along the last axis:
//
//   dx[n, c, p * stride + k * dilation - pad] += weight[f, k] * dy[n, f, p], for each filter f of c
//
// Grid:    one thread for each tile of 8 positions of dx and pack of channels. Under a large
//          channel multiplier a warp takes the tile, and its lanes share the filters.
// Thread:  gathers from the filter rows that reach its row. Even positions meet the middle tap, and
//          odd positions the outer two.
// Memory:  no shared memory.
// Why:     the stride's phases take a launch each, and each writes every other element of dx.
#include "core/polyphase.h"
#include "gpu/direct/tiles.cuh"

namespace causal_conv::gpu::direct {
namespace {

constexpr int kTaps = 3;
constexpr int kQuadPad = 1;  // Quads along a row are aligned only at this padding.

bool has_kernel(const Axis& a) { return a.taps == kTaps && a.stride == 2 && a.dilation == 1; }

// Tiles start where the middle tap falls, which with an even padding is one position early.
CC_INLINE int lead_of(int pad) { return 1 - pad % 2; }

// The depth and the height, over which the filter has `rows` rows.
struct OuterAxes {
  Divisor depth_stride, height_stride, height_taps;
  int rows;
};

// With `warp_reduces`, the channels of a pack are filters of one input channel, and are summed at
// the end.
template <class T, Access kAccess, int kChannels>
__global__ void CC_BOUNDS(kThreads, kResidentBlocks<kChannels>)
    direct_input_gradient_kernel(CC_PARAM GeneralParams p, CC_PARAM GeneralGrads g,
                                 CC_PARAM TileGrid grid, CC_PARAM FilterRows filter,
                                 CC_PARAM OuterAxes outer, bool warp_reduces, Access dx_access) {
  constexpr bool kAlongRows = kAccess == Access::kAlongRows;
  [[maybe_unused]] constexpr int kUnrolled = kAlongRows ? 4 : 1;
  constexpr int kSpan = kTile / 2 + 1;  // the positions of dy that a tile reads
  const Axis &depth = p.axes[0], &height = p.axes[1], &width = p.axes[2];
  const bool by_warp = kChannels > 1 && warp_reduces;
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  const int owner = by_warp ? thread / kWarp : thread, lane = by_warp ? thread % kWarp : 0;
  if (owner >= grid.count()) return;
  const auto item = grid.item(owner);
  const auto at = grid.tiling.locate(item.tile);
  const int pad = kAlongRows ? kQuadPad : width.pad;  // a constant frees registers for loads
  const int first = at.w * kTile - lead_of(pad), first_in_dy = (first + pad - 1) >> 1;
  const int packs = kChannels == 1 || warp_reduces ? p.out_channels / kChannels : 1;

  // ---- Find the filter rows that join this row of dx to a row (d, h) of dy ----
  // Threads skip different rows, so each searches alone, and then they all compute together.
  int row = 0, d = 0, h = 0;
  const auto find_output = [](const Axis& axis, const Divisor& stride, int in, int tap, int& out) {
    const int distance = in - axis.source(0, tap);
    const auto steps = stride.divide(greater(distance, 0));
    out = steps.quotient;
    return distance >= 0 && steps.remainder == 0 && out < axis.out;
  };
  const auto find_row = [&] {
    for (; row < outer.rows; ++row) {
      const auto [kd, kh] = outer.height_taps.divide(row);
      if (find_output(height, outer.height_stride, at.h, kh, h) &&
          find_output(depth, outer.depth_stride, at.d, kd, d)) {
        break;
      }
    }
    return row < outer.rows;
  };

  // ---- Add their products ----
  await_prior_kernels();
  Floats<kChannels> sums[kTile]{};
  for (; find_row(); ++row) {
#pragma unroll kUnrolled
    for (int i = lane; i < packs; i += by_warp ? kWarp : 1) {
      const int pack = item.pack * packs + i;
      const Row<T> dy(g.dy, at.sample, pack * kChannels, d, h, width.out);
      Floats<kChannels> window[kSpan], taps[kTaps];
      filter.load(taps, filter.at<kTaps, kChannels>(1 + row, pack));
      if constexpr (kAlongRows) {
        dy.template load_along<0>(window, first_in_dy);
      } else if constexpr (kAccess == Access::kScalar && kChannels > 1) {
        dy.load_scalars(window, first_in_dy, 1);
      } else {
        dy.load_across(window, first_in_dy, 1);
      }
#pragma unroll
      for (int w = 0; w < kTile; ++w) {
#pragma unroll
        for (int k = 0; k < kTaps; ++k) {
          if ((w + 1 + k) % 2 != 0) continue;
          sums[w] = Math::fma(taps[k], window[(w + 1 - k) / 2], sums[w]);
        }
      }
    }
  }

  // ---- Store, after a sum over the warp if it shares the tile ----
  const int channel = by_warp ? item.pack : item.pack * kChannels;
  const Row<T> dx(g.dx, at.sample, channel, at.d, at.h, width.in);
  if (!by_warp)
    return dx.store(sums, first, 1, kChannels > 1 ? Access::kAcrossChannels : dx_access);
  Floats<1> totals[kTile]{};
#pragma unroll
  for (int w = 0; w < kTile; ++w) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) totals[w][0] += sums[w][c];
    totals[w][0] = warp_sum(totals[w][0]);
  }
  if (lane == 0) dx.store(totals, first, 1, dx_access);
}

// Whether a warp sums over an input's many output channels. This sets the order of that sum, so it
// may depend neither on the batch nor on alignment.
bool reduces_by_warp(const GeneralParams& p, const GeneralGrads& g) {
  return g.dy.channel_stride == 1 && p.out_channels % kQuad == 0 && p.out_channels >= kWarp;
}

bool is_too_large(const GeneralParams& p, const GeneralGrads& g) {
  return Tiling::most(p, &Axis::in) >
         kMaxGridThreads / p.groups / (reduces_by_warp(p, g) ? kWarp : 1);
}

void launch_piece(const GeneralParams& p, const GeneralGrads& g, Context& context) {
  const Axis& width = p.axes[kLastAxis];
  const Tiling tiling(p, &Axis::in, g.dx, lead_of(width.pad));
  const bool dy_packs = packs_along(g.dy, g.dy.channel_stride, kQuad, p.dtype);
  const bool warp_reduces = reduces_by_warp(p, g);
  const bool side_by_side = dy_packs && p.out_channels == 1 && p.groups % kQuad == 0 &&
                            packs_along(g.dx, g.dx.channel_stride, kQuad, p.dtype);
  const TileGrid grid(tiling, side_by_side ? p.groups / kQuad : p.groups);
  const int64_t threads = int64_t{grid.count()} * (warp_reduces ? kWarp : 1);
  const OuterAxes outer{Divisor(p.axes[0].stride), Divisor(p.axes[1].stride),
                        Divisor(p.axes[1].taps), p.axes[0].taps * p.axes[1].taps};

  using enum Access;
  const int channels = warp_reduces || side_by_side ? kQuad : 1;
  const FilterRows filter = FilterRows::build(p, kTaps, channels, context);
  dispatch_element(p.dtype, [&]<class T>(Tag<T>) {
    const auto access = [&](const Volume& volume, int length) {
      return width.pad == kQuadPad ? access_of(volume, length, 1, p.dtype) : kScalar;
    };
    const bool along_rows = access(g.dy, width.out) == kAlongRows;
    const auto one_channel = along_rows ? direct_input_gradient_kernel<T, kAlongRows, 1>
                                        : direct_input_gradient_kernel<T, kScalar, 1>;
    const auto four_channels = dy_packs ? direct_input_gradient_kernel<T, kAcrossChannels, kQuad>
                                        : direct_input_gradient_kernel<T, kScalar, kQuad>;
    launch(context, "direct_input_gradient", channels == 1 ? one_channel : four_channels,
           {ceil_div(threads, kThreads), kThreads}, p, g, grid, filter, outer, warp_reduces,
           access(g.dx, width.in));
  });
}

}  // namespace

bool Direct::has_input_gradient(const GeneralParams& p, const GeneralGrads& g) {
  if (!has_kernel(p.axes[kLastAxis])) return false;
  const GeneralParams sample = with_batch(p, 1);
  return !(features_of(p) & ~kSupports) && !refuse(sample, g) && !is_too_large(sample, g);
}

void Direct::input_gradient(GeneralParams p, GeneralGrads g, Context& context) {
  if (has_kernel(p.axes[1]) && runs_down_columns(p, g.dx)) transpose(p, g);
  for_each_piece(p, g, is_too_large, [&](auto&... piece) { launch_piece(piece..., context); });
}

}  // namespace causal_conv::gpu::direct
