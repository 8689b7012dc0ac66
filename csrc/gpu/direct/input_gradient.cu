// The input's gradient for 3 taps at stride 2 along the last axis. A thread owns a strip of dx, in
// which the even and the odd positions meet alternate taps.
#include "core/general_split.h"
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
template <class T, Packing kPacking, int kChannels>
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
      } else if constexpr (kPacking == Packing::kNone && kChannels > 1) {
        dy.load_apart(window, first / 2 - kLead, 1);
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

// Whether a warp sums over an input's many output channels. This sets the order of that sum, so it
// may depend neither on the batch nor on alignment.
bool fans_in(const GeneralParams& p, const GeneralGrads& g) {
  return g.dy.channel_stride == 1 && p.out_channels % kQuad == 0 && p.out_channels >= kWarp;
}

bool is_too_large(const GeneralParams& p, const GeneralGrads& g) {
  return Strips::count_of(p, &Axis::in) > kMaxGridThreads / p.groups / (fans_in(p, g) ? kWarp : 1);
}

void launch_piece(const GeneralParams& p, const GeneralGrads& g, Context& context) {
  const Axis& width = p.axes[kLastAxis];
  const Strips strips(p, &Axis::in, g.dx);
  const bool dy_packs = packs_along(g.dy, g.dy.channel_stride, kQuad, p.dtype);
  const bool fan_in = fans_in(p, g);
  const bool side_by_side = dy_packs && p.out_channels == 1 && p.groups % kQuad == 0 &&
                            packs_along(g.dx, g.dx.channel_stride, kQuad, p.dtype);
  const StripGrid grid(strips, side_by_side ? p.groups / kQuad : p.groups);
  const int64_t threads = int64_t{strips.count} * grid.packs * (fan_in ? kWarp : 1);
  const OuterAxes outer{Divisor(p.axes[0].stride), Divisor(p.axes[1].stride),
                        Divisor(p.axes[1].taps), p.axes[0].taps * p.axes[1].taps};

  using enum Packing;
  const int channels = fan_in || side_by_side ? kQuad : 1;
  const FilterRows filter = FilterRows::build(p, kTaps, channels, context);
  dispatch_element(p.dtype, [&]<class T>(Tag<T>) {
    const bool along_rows = packing_of(g.dy, width.out, 1, p.dtype) == kAlongRows;
    const auto one_channel =
        along_rows ? input_gradient_kernel<T, kAlongRows, 1> : input_gradient_kernel<T, kNone, 1>;
    const auto four_channels = dy_packs ? input_gradient_kernel<T, kAcrossChannels, kQuad>
                                        : input_gradient_kernel<T, kNone, kQuad>;
    launch(context, "direct_input_gradient", channels == 1 ? one_channel : four_channels,
           {ceil_div(threads, kDirectThreads), kDirectThreads}, p, g, grid, filter, outer, fan_in,
           packing_of(g.dx, width.in, 1, p.dtype));
  });
}

}  // namespace

bool Direct::has_input_gradient(const GeneralParams& p, const GeneralGrads& g) {
  const Axis& a = p.axes[kLastAxis];
  if (a.taps != kTaps || a.stride != 2 || a.dilation != 1 || a.pad != kTaps / 2) return false;
  const GeneralParams sample = with_batch(p, 1);
  return !(features_of(p) & ~kSupports) && !refuse(sample, g) && !is_too_large(sample, g);
}

void Direct::input_gradient(const GeneralParams& p, const GeneralGrads& g, Context& context) {
  for_each_piece(p, g, is_too_large, [&](auto&... piece) { launch_piece(piece..., context); });
}

}  // namespace causal_conv::gpu::direct
