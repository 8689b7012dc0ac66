#include "core/general_formula.h"
#include "gpu/device/grid_stride.cuh"
#include "gpu/direct/strips.cuh"

namespace causal_conv::gpu::direct {
namespace {

// A thread a float. Row 0 holds the bias, in the place of its first tap.
__global__ void filter_rows_kernel(CC_PARAM GeneralParams p, CC_PARAM FilterRows rows, int row_taps,
                                   int channels, int quads, int count) {
  for_each_item(count, [&](int64_t item) {
    const int index = static_cast<int>(item), line = index / kQuad / rows.packs;
    const int row = line / quads, slot = line % quads * kQuad + index % kQuad;
    const int filter = index / kQuad % rows.packs * channels + slot % channels;
    const int tap = (row - 1) * row_taps + slot / channels;
    float value = 0;
    if (row == 0) {
      if (p.bias) value = load_any<Math, float>(p.bias, 0, filter, 0);
    } else if (slot / channels < row_taps) {
      const int width = p.axes[2].taps, height = p.axes[1].taps;
      const int64_t offset =
          p.weight.offset(filter / p.out_channels, filter % p.out_channels, 0, tap / width / height,
                          tap / width % height, tap % width);
      value = load_element<Math, float>(p.dtype, p.weight.data, offset);
    }
    rows.data[index] = value;
  });
}

// The distances in `x` from one row of a filter to the next.
struct FilterWalk {
  int64_t to_next_row, to_next_plane;  // the second from beyond a plane's last row

  explicit FilterWalk(const GeneralParams& p)
      : to_next_row(p.axes[1].dilation * p.x.strides[1]),
        to_next_plane(p.axes[0].dilation * p.x.strides[0] - p.axes[1].taps * to_next_row) {}
};

template <class T, class V>
__global__ void CC_BOUNDS(kDirectThreads, V::kBlocks)
    forward_kernel(CC_PARAM GeneralParams p, CC_PARAM StripGrid grid, CC_PARAM FilterRows filter,
                   CC_PARAM Divisor multiplier, CC_PARAM FilterWalk walk, Packing y_packing) {
  constexpr int kOut = V::kOut;
  const Axis &depth = p.axes[0], &height = p.axes[1], &width = p.axes[2];
  const int thread = blockIdx.x * kDirectThreads + threadIdx.x;
  if (!grid.holds(thread)) return;
  const auto item = grid.item(thread);
  const auto site = grid.strips.site(item.strip);
  const int channel = item.pack * kOut, in_channel = multiplier.divide(channel).quotient;
  const int first = grid.strips.first<V>(site), spacing = grid.strips.spacing<V>();

  await_prior_kernels();
  Floats<kOut> sums[kStrip], bias[1];
  const float* weights = filter.at<V::kTaps, kOut>(0, item.pack);
  filter.load(bias, weights);
#pragma unroll
  for (auto& sum : sums) sum = bias[0];

  // Everything advances by additions: there are few taps to spread a row's set-up over.
  int d = depth.source(site.d, 0), planes_left = depth.taps;
  const int top = height.source(site.h, 0);
  Row<T> x(p.x, site.sample, in_channel, d, top, width.in);
#pragma unroll 1
  do {
    const unsigned rows_inside = depth.holds(d) ? height.in : 0;
    int h = top, rows_left = height.taps;
#pragma unroll 1
    do {
#pragma unroll 1
      for (int kw = 0; kw < (V::kAny ? width.taps : 1); ++kw) {
        weights += FilterRows::kQuads<V::kTaps, kOut> * kQuad * filter.packs;
        if (static_cast<unsigned>(h) >= rows_inside) continue;
        Floats<V::kIn> window[V::kSpan];
        Floats<kOut> taps[V::kTaps];
        filter.load(taps, weights);
        load_window<V>(window, x, width, first, spacing, kw);
#pragma unroll
        for (int i = 0; i < kStrip; ++i) {
#pragma unroll
          for (int k = 0; k < V::kTaps; ++k) {
            sums[i] = Math::fma(taps[k], spread<kOut>(window[i * V::kStride + k]), sums[i]);
          }
        }
      }
      h += height.dilation, x.data += walk.to_next_row;
    } while (--rows_left > 0);
    d += depth.dilation, x.data += walk.to_next_plane;
  } while (--planes_left > 0);
  const Row<T> y(p.y, site.sample, channel, site.d, site.h, width.out);
  y.store(sums, first, spacing, output_packing<V>(y_packing));
}

}  // namespace

FilterRows FilterRows::build(const GeneralParams& p, int row_taps, int channels, Context& context) {
  const int packs = p.filters() / channels, quads = ceil_div(row_taps * channels, kQuad);
  const int count = static_cast<int>(p.taps() / row_taps + 1) * quads * packs * kQuad;
  const FilterRows rows{context.scratch<float>(count), packs};
  launch(context, "pack_filter_rows", filter_rows_kernel, grid_for_items(count), p, rows, row_taps,
         channels, quads, count);
  return rows;
}

Refusal Direct::refuse(const GeneralParams& p, const GeneralGrads& g) {
  if (const Refusal refusal = refuse_extents(p, g)) return refusal;
  if (p.in_channels != 1) return "several input channels a group";
  if ((p.taps() + 1) * p.filters() > kMaxGridThreads / kWarp) return "a weight this large";
  const bool fits = Strips::count_of(p, &Axis::out) <= kMaxGridThreads / p.filters();
  return fits ? nullptr : "an output this large";
}

void Direct::forward(const GeneralParams& p, Context& context) {
  dispatch_element(p.dtype, [&]<class T>(Tag<T>) {
    constexpr int kFan = 16 / sizeof(T);
    dispatch_variant<kFan>(p, p.y, [&]<class V>(V) {
      const StripGrid grid({p, &Axis::out, p.y}, p.filters() / V::kOut);
      const FilterRows filter = FilterRows::build(p, V::kTaps, V::kOut, context);
      launch(context, "direct", forward_kernel<T, V>, grid.grid(), p, grid, filter,
             Divisor(p.out_channels), FilterWalk(p),
             packing_of(p.y, p.axes[kLastAxis].out, V::kOut, p.dtype));
    });
  });
}

}  // namespace causal_conv::gpu::direct
