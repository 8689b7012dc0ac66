// Direct convolution with one input channel a group, forward:
//
//   y[n, f, p] = bias[f] + sum_k weight[f, k] * x[n, f / multiplier, source(p, k)]
//   source(p, k) = p * stride + k * dilation - pad
//
// Grid:    one thread for each tile of 8 outputs and pack of output channels.
// Thread:  for each filter row, loads the inputs under its tile and slides the taps over them.
// Memory:  no shared memory. The inputs that the next output row reads again come from L1.
// Why:     with one input channel there is no inner dimension to give to tensor cores.
#include "core/general_formula.h"
#include "gpu/device/grid_stride.cuh"
#include "gpu/direct/tiles.cuh"

namespace causal_conv::gpu::direct {
namespace {

// Each thread writes one float of the FilterRows. The bias stands in for row 0's first tap.
__global__ void pack_filter_rows_kernel(CC_PARAM GeneralParams p, CC_PARAM FilterRows rows,
                                        int row_taps, int channels, int quads, int count) {
  admit_next_kernel();
  for_each_item(count, [&](int64_t item) {
    const int index = static_cast<int>(item), quad = index / kQuad / rows.packs;
    const int row = quad / quads, slot = quad % quads * kQuad + index % kQuad;
    const int filter = index / kQuad % rows.packs * channels + slot % channels;
    const int height = p.axes[1].taps, pieces = ceil_div(p.axes[2].taps, row_taps);
    const int line = (row - 1) / pieces, kw = (row - 1) % pieces * row_taps + slot / channels;
    float value = 0;
    if (row == 0) {
      if (p.bias) value = load_any<Math, float>(p.bias, 0, filter, 0);
    } else if (slot / channels < row_taps && kw < p.axes[2].taps) {
      const int64_t offset = p.weight.offset(filter / p.out_channels, filter % p.out_channels, 0,
                                             line / height, line % height, kw);
      value = load_element<Math, float>(p.dtype, p.weight.data, offset);
    }
    rows.data[index] = value;
  });
}

// The distances in `x` from one row of a filter to the next.
struct FilterSteps {
  int64_t to_next_row, to_next_plane;  // the second starts just past a plane's last row

  explicit FilterSteps(const GeneralParams& p)
      : to_next_row(p.axes[1].dilation * p.x.strides[1]),
        to_next_plane(p.axes[0].dilation * p.x.strides[0] - p.axes[1].taps * to_next_row) {}
};

template <class T, class V>
__global__ void CC_BOUNDS(kThreads, kResidentBlocks<V::kOut>)
    direct_forward_kernel(CC_PARAM GeneralParams p, CC_PARAM TileGrid grid,
                          CC_PARAM FilterRows filter, CC_PARAM Divisor multiplier,
                          CC_PARAM FilterSteps steps, Access y_access) {
  constexpr int kOut = V::kOut;
  const Axis &depth = p.axes[0], &height = p.axes[1], &width = p.axes[2];
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  if (thread >= grid.count()) return;
  const auto item = grid.item(thread);
  const auto at = grid.tiling.locate(item.tile);
  const int channel = item.pack * kOut, in_channel = multiplier.divide(channel).quotient;
  const int first = grid.tiling.first<V>(at), spacing = grid.tiling.spacing<V>();

  // ---- Start from the bias ----
  await_prior_kernels();
  Floats<kOut> sums[kTile], bias[1];
  const float* weights = filter.at<V::kTaps, kOut>(0, item.pack);  // the row before the next
  filter.load(bias, weights);
#pragma unroll
  for (auto& sum : sums) sum = bias[0];

  // ---- Add each filter row ----
  // Addresses advance by additions, since a row has too few taps to pay for multiplications.
  int d = depth.source(at.d, 0), planes_left = depth.taps;
  const int top = height.source(at.h, 0);
  const int piece_floats = FilterRows::kQuads<V::kTaps, kOut> * kQuad * filter.packs;
  Row<T> x(p.x, at.sample, in_channel, d, top, width.in);
#pragma unroll 1
  do {
    const unsigned rows_inside = depth.holds(d) ? height.in : 0;
    int h = top, rows_left = height.taps;
    // Under a large filter, each lane has another count of rows above the image. Skipping them
    // first lets all lanes reach the image together.
    for (; V::kTaps == kPiece && h < 0 && rows_left > 1; --rows_left) {
      weights += piece_floats * ceil_div(width.taps, kPiece);
      h += height.dilation;
      x.data += steps.to_next_row;
    }
#pragma unroll 1
    do {
#pragma unroll 1
      for (int kw = 0; kw < (V::kInPieces ? width.taps : 1); kw += V::kTaps) {
        weights += piece_floats;
        if (static_cast<unsigned>(h) >= rows_inside) continue;
        Floats<V::kIn> window[V::kSpan];
        Floats<kOut> taps[V::kTaps];
        const int count = V::kTaps == kPiece ? width.taps - kw : V::kTaps;
        filter.load(taps, weights);
        load_window<V>(window, x, width, first, spacing, kw);
#pragma unroll
        for (int k = 0; k < V::kTaps; ++k) {
          if (k >= count) break;
#pragma unroll
          for (int i = 0; i < kTile; ++i) {
            sums[i] = Math::fma(taps[k], broadcast<kOut>(window[i * V::kStride + k]), sums[i]);
          }
        }
      }
      h += height.dilation;
      x.data += steps.to_next_row;
    } while (--rows_left > 0);
    d += depth.dilation;
    x.data += steps.to_next_plane;
  } while (--planes_left > 0);

  // ---- Store ----
  const Row<T> y(p.y, at.sample, channel, at.d, at.h, width.out);
  y.store(sums, first, spacing, output_access<V>(y_access));
}

}  // namespace

FilterRows FilterRows::build(const GeneralParams& p, int row_taps, int channels, Context& context) {
  const int packs = p.filters() / channels, quads = ceil_div(row_taps * channels, kQuad);
  const int count = (row_count(p, row_taps) + 1) * quads * packs * kQuad;
  const FilterRows rows{context.scratch<float>(count), packs};
  launch(context, "pack_filter_rows", pack_filter_rows_kernel, grid_for_items(count), p, rows,
         row_taps, channels, quads, count);
  return rows;
}

Refusal Direct::refuse(const GeneralParams& p, const GeneralGrads& g) {
  if (const Refusal refusal = refuse_extents(p, g)) return refusal;
  if (p.in_channels != 1) return "several input channels a group";
  if ((p.taps() + 1) * p.filters() > kMaxGridThreads / kWarp) return "a weight this large";
  const bool fits = Tiling::most(p) <= kMaxGridThreads / p.filters();
  return fits ? nullptr : "an output this large";
}

void Direct::forward(const GeneralParams& given, Context& context) {
  GeneralParams p = given;
  if (GeneralGrads none; runs_down_columns(p, p.x)) exchange_axes(p, none);
  dispatch_element(p.dtype, [&]<class T>(Tag<T>) {
    // Under a channel multiplier, a thread's channels fill a 16-byte store.
    constexpr int kMultiplied = 16 / sizeof(T);
    dispatch_variant<kMultiplied>(p, p.y, [&]<class V>(V) {
      const TileGrid grid({p, p.y}, p.filters() / V::kOut);
      const FilterRows filter = FilterRows::build(p, V::kTaps, V::kOut, context);
      launch(context, "direct", direct_forward_kernel<T, V>, grid.grid(), p, grid, filter,
             Divisor(p.out_channels), FilterSteps(p),
             access_of(p.y, p.axes[kLastAxis].out, V::kOut, p.dtype));
    });
  });
}

}  // namespace causal_conv::gpu::direct
