// The input's gradient for 3 taps at stride 2 along the last axis. A thread owns a strip of dx, in
// which the even and the odd positions meet alternate taps.
#include "gpu/direct/strips.cuh"

namespace causal_conv::gpu::direct {
namespace {

constexpr int kTaps = 3;

struct OuterAxes {
  Divisor depth_stride, height_stride, height_taps;
  int rows;
};

// With `fan_in`, the channels of a pack are outputs of one input. A warp then owns the strip, and
// its lanes share the packs.
template <class T, Packing kPacking,
          int kChannels = kPacking == Packing::kAcrossChannels ? kQuad : 1>
__global__ void CC_BOUNDS(kDirectThreads, kChannels == 1 ? 8 : 4)
    input_gradient_kernel(CC_PARAM GeneralParams p, CC_PARAM GeneralGrads g,
                          CC_PARAM StripGrid grid, CC_PARAM FilterRows filter,
                          CC_PARAM OuterAxes outer, bool fan_in, Packing dx_packing) {
  constexpr bool kAlongRows = kPacking == Packing::kAlongRows;
  [[maybe_unused]] constexpr int kUnrolled = kAlongRows ? 4 : 1;
  constexpr int kPad = kTaps / 2, kLead = kPad / 2, kSpan = (kStrip - 1 + kPad) / 2 + kLead + 1;
  const Axis &depth = p.axes[0], &height = p.axes[1], &width = p.axes[2];
  const bool by_warp = kChannels > 1 && fan_in;
  const int thread = blockIdx.x * kDirectThreads + threadIdx.x;
  const int owner = by_warp ? thread / kWarp : thread, lane = by_warp ? thread % kWarp : 0;
  if (!grid.holds(owner)) return;
  const auto item = grid.item(owner);
  const auto site = grid.strips.site(item.strip);
  const int first = site.strip * kStrip;
  const int packs = kChannels == 1 || fan_in ? p.out_channels / kChannels : 1;

  // Moves on to the first filter row, from `row`, that joins this row of dx to one of dy. Threads
  // skip different rows, and so each searches for its own before they compute together.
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
      if (find_output(height, outer.height_stride, site.h, kh, h) &&
          find_output(depth, outer.depth_stride, site.d, kd, d)) {
        break;
      }
    }
    return row < outer.rows;
  };

  await_prior_kernels();
  Floats<kChannels> sums[kStrip]{};
  for (; find_row(); ++row) {
#pragma unroll kUnrolled
    for (int i = lane; i < packs; i += by_warp ? kWarp : 1) {
      const int pack = item.pack * packs + i;
      const Row<T> dy(g.dy, site.sample, pack * kChannels, d, h, width.out);
      Floats<kChannels> window[kSpan], taps[kTaps];
      filter.load(taps, filter.at<kTaps, kChannels>(1 + row, pack));
      if constexpr (kAlongRows) {
        dy.template load_along<kLead>(window, first / 2 - kLead);
      } else {
        dy.load_across(window, first / 2 - kLead, 1);
      }
#pragma unroll
      for (int w = 0; w < kStrip; ++w) {
#pragma unroll
        for (int k = 0; k < kTaps; ++k) {
          if ((w + kPad + k) % 2 != 0) continue;
          sums[w] = Math::fma(taps[k], window[(w + kPad - k) / 2 + kLead], sums[w]);
        }
      }
    }
  }

  const int channel = by_warp ? item.pack : item.pack * kChannels;
  const Row<T> dx(g.dx, site.sample, channel, site.d, site.h, width.in);
  if (!by_warp)
    return dx.store(sums, first, 1, kChannels > 1 ? Packing::kAcrossChannels : dx_packing);
  Floats<1> totals[kStrip]{};
#pragma unroll
  for (int w = 0; w < kStrip; ++w) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) totals[w][0] += sums[w][c];
    totals[w][0] = warp_sum(totals[w][0]);
  }
  if (lane == 0) dx.store(totals, first, 1, dx_packing);
}

}  // namespace

bool Direct::has_input_gradient(const GeneralParams& p, const GeneralGrads& g) {
  const Axis& width = p.axes[kLastAxis];
  return width.taps == kTaps && width.stride == 2 && width.dilation == 1 &&
         width.pad == kTaps / 2 && !(features_of(p) & ~kSupports) && !refuse(p, g) &&
         Strips::count_of(p, &Axis::in) <= kMaxGridThreads / p.groups;
}

void Direct::input_gradient(const GeneralParams& p, const GeneralGrads& g, Context& context) {
  const Axis& width = p.axes[kLastAxis];
  const Strips strips(p, &Axis::in, g.dx);
  const bool dy_packs = packs_along(g.dy, g.dy.channel_stride, kQuad, p.dtype);
  const bool fan_in = dy_packs && p.out_channels % kQuad == 0 && p.out_channels >= kWarp &&
                      int64_t{strips.count} * p.groups <= kMaxGridThreads / kWarp;
  const bool side_by_side = dy_packs && p.out_channels == 1 && p.groups % kQuad == 0 &&
                            packs_along(g.dx, g.dx.channel_stride, kQuad, p.dtype);
  const StripGrid grid(strips, side_by_side ? p.groups / kQuad : p.groups);
  const int64_t threads = int64_t{strips.count} * grid.packs * (fan_in ? kWarp : 1);
  const OuterAxes outer{Divisor(p.axes[0].stride), Divisor(p.axes[1].stride),
                        Divisor(p.axes[1].taps), p.axes[0].taps * p.axes[1].taps};

  using enum Packing;
  const Packing packing =
      fan_in || side_by_side ? kAcrossChannels : packing_of(g.dy, width.out, 1, p.dtype);
  const FilterRows filter =
      FilterRows::build(p, kTaps, packing == kAcrossChannels ? kQuad : 1, context);
  dispatch_element(p.dtype, [&]<class T>(Tag<T>) {
    dispatch_value<kNone, kAlongRows, kAcrossChannels>(packing, [&](auto dy_packing) {
      launch(context, "direct_input_gradient", input_gradient_kernel<T, dy_packing.value>,
             {ceil_div(threads, kDirectThreads), kDirectThreads}, p, g, grid, filter, outer, fan_in,
             packing_of(g.dx, width.in, 1, p.dtype));
    });
  });
}

}  // namespace causal_conv::gpu::direct
