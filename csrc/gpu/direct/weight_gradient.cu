#include "gpu/device/partial_sums.cuh"
#include "gpu/direct/strips.cuh"

namespace causal_conv::gpu::direct {
namespace {

// The work is (part, pack of channels, filter row), and a part is a range of strips. Where channels
// are adjacent a thread takes each; otherwise a warp does, its lanes side by side along the strips.
struct Teams {
  Strips strips;
  Divisor packs, rows, row_width, height, multiplier;
  int lanes;
  int share;  // the strips of a part
  int parts;

  Teams(const GeneralParams& p, const Volume& dy, int row_taps, int channels, int threads_wanted)
      : strips(p, &Axis::out, dy),
        packs(p.filters() / channels),
        rows(p.taps() / row_taps),
        row_width(p.axes[2].taps / row_taps),
        height(p.axes[1].taps),
        multiplier(p.out_channels),
        lanes(strips.channels_last ? 1 : kWarp) {
    constexpr int kFewestSteps = 4;
    const int parts_wanted = greater(threads_wanted / threads_per_part(), 1);
    share = greater(ceil_div(ceil_div(strips.count, lanes), parts_wanted), kFewestSteps) * lanes;
    parts = static_cast<int>(ceil_div(int64_t{strips.count}, share));
  }

  int threads_per_part() const { return packs.value() * rows.value() * lanes; }
};

template <class T, class V>
__global__ void CC_BOUNDS(kDirectThreads, V::kBlocks)
    weight_gradient_kernel(CC_PARAM GeneralParams p, CC_PARAM Volume dy, CC_PARAM Teams teams,
                           CC_PARAM PartialSums<float> partial, Packing dy_packing) {
  constexpr int kIn = V::kIn, kOut = V::kOut;
  const Axis &depth = p.axes[0], &height = p.axes[1], &width = p.axes[2];
  const bool by_warp = kIn == 1 && teams.lanes > 1;
  const int thread = blockIdx.x * kDirectThreads + threadIdx.x;
  const int lane = by_warp ? thread % kWarp : 0;
  // The rows of a filter read the same strips, so they stay close.
  const auto inner = (by_warp ? teams.rows : teams.packs).divide(by_warp ? thread / kWarp : thread);
  const auto [part, outer] = (by_warp ? teams.packs : teams.rows).divide(inner.quotient);
  if (part >= teams.parts) return;
  const int row = by_warp ? inner.remainder : outer;
  const int channel = (by_warp ? outer : inner.remainder) * kOut;
  const int in_channel = teams.multiplier.divide(channel).quotient;
  const auto [line, kw] = teams.row_width.divide(row);
  const auto [kd, kh] = teams.height.divide(line);
  const int spacing = teams.strips.spacing<V>();

  await_prior_kernels();
  Floats<kOut> sums[V::kTaps]{}, bias_sum{};
  const int begin = part * teams.share;
  const int end = begin + lesser(teams.share, teams.strips.count - begin);
#pragma unroll 1
  for (int index = begin + lane; index < end; index += teams.lanes) {
    const auto site = teams.strips.site(index);
    const int first = teams.strips.first<V>(site);
    const int d = depth.source(site.d, kd), h = height.source(site.h, kh);
    const bool inside = depth.holds(d) && height.holds(h);
    const Row<T> x(p.x, site.sample, in_channel, d, h, inside ? width.in : 0);
    const Row<T> gradients(dy, site.sample, channel, site.d, site.h, width.out);
    Floats<kOut> strip[kStrip];
    Floats<kIn> window[V::kSpan];
    const Packing packing = output_packing<V>(dy_packing);
    if (packing == Packing::kAcrossChannels) {
      gradients.load_across(strip, first, spacing);
    } else if (packing == Packing::kAlongRows) {
      gradients.template load_along<0>(strip, first);
    } else {
      gradients.load_apart(strip, first, spacing);
    }
    load_window<V>(window, x, width, first, spacing, kw);
#pragma unroll
    for (int i = 0; i < kStrip; ++i) {
      if (!gradients.holds(first + i * spacing)) continue;  // its inputs may be anything
      bias_sum = bias_sum + strip[i];
#pragma unroll
      for (int k = 0; k < V::kTaps; ++k) {
        sums[k] = Math::fma(strip[i], spread<kOut>(window[i * V::kStride + k]), sums[k]);
      }
    }
  }

  const auto store = [&, part = part](int tap, const Floats<kOut>& values) {
#pragma unroll
    for (int c = 0; c < kOut; ++c) {
      const float sum = by_warp ? warp_sum(values[c]) : values[c];
      if (lane == 0) partial.at(part, tap, channel + c) = sum;
    }
  };
#pragma unroll
  for (int k = 0; k < V::kTaps; ++k) store(row * V::kTaps + k, sums[k]);
  if (row == 0) store(partial.taps - 1, bias_sum);
}

}  // namespace

void Direct::weight_gradient(const GeneralParams& p, const GeneralGrads& g, Context& context) {
  const int threads_wanted = multiprocessors(context) * 2048;

  dispatch_element(p.dtype, [&]<class T>(Tag<T>) {
    dispatch_variant<kQuad>(p, g.dy, [&]<class V>(V) {
      const Teams teams(p, g.dy, V::kTaps, V::kOut, threads_wanted);
      const auto partial = PartialSums<float>::allocate(teams.parts, static_cast<int>(p.taps()),
                                                        p.filters(), context);
      const int64_t threads = int64_t{teams.threads_per_part()} * teams.parts;
      launch(context, "direct_weight_gradient", weight_gradient_kernel<T, V>,
             {ceil_div(threads, kDirectThreads), kDirectThreads}, p, g.dy, teams, partial,
             packing_of(g.dy, p.axes[kLastAxis].out, V::kOut, p.dtype));
      partial.reduce(g.dweight, g.dbias, 1, context);
    });
  });
}

}  // namespace causal_conv::gpu::direct
