// The gradients of a direct convolution's weight and bias:
//
//   dweight[f, k] = sum_{n, p} dy[n, f, p] * x[n, f / multiplier, p * stride + k * dilation - pad]
//
// Grid:    the tiles of dy are cut into parts. For each part, pack of channels and filter row
//          there is one thread in channels-last, and otherwise one warp.
// Thread:  runs through its part's tiles, and keeps the sums of one filter row in registers.
// Memory:  no shared memory. Each part leaves partial sums, which a second kernel adds in order.
// Why:     atomics would add in another order on every run.
#include "gpu/device/partial_sums.cuh"
#include "gpu/direct/tiles.cuh"

namespace causal_conv::gpu::direct {
namespace {

// The parts are sized for this many threads on a multiprocessor, but a thread takes at least
// kMinTiles tiles. More parts fill the GPU better and leave more partial sums to add: retune both
// with the `general_backward` benchmark. They change the last bits of the result.
constexpr int kThreadsPerMultiprocessor = 2048, kMinTiles = 4;

// How the work is shared out. A part is a range of tiles, which `lanes` threads take in turn.
struct Parts {
  Tiling tiling;
  Divisor packs, rows, row_width, height, multiplier;
  int lanes;
  int share;  // the tiles of a part
  int count;

  Parts(const GeneralParams& p, const Volume& dy, int row_taps, int channels, int threads_wanted)
      : tiling(p, dy),
        packs(p.filters() / channels),
        rows(row_count(p, row_taps)),
        row_width(ceil_div(p.axes[2].taps, row_taps)),
        height(p.axes[1].taps),
        multiplier(p.out_channels),
        lanes(tiling.channels_last ? 1 : kWarp) {
    const int parts_wanted = greater(threads_wanted / threads_per_part(), 1);
    share = greater(ceil_div(ceil_div(tiling.count, lanes), parts_wanted), kMinTiles) * lanes;
    count = static_cast<int>(ceil_div(int64_t{tiling.count}, share));
  }

  int threads_per_part() const { return packs.value() * rows.value() * lanes; }
};

template <class T, class V>
__global__ void CC_BOUNDS(kThreads, kResidentBlocks<V::kOut>)
    direct_weight_gradient_kernel(CC_PARAM GeneralParams p, CC_PARAM Volume dy,
                                  CC_PARAM Parts parts, CC_PARAM PartialSums<float> partial,
                                  Access dy_access, bool exchanged) {
  constexpr int kIn = V::kIn, kOut = V::kOut;
  const Axis &depth = p.axes[0], &height = p.axes[1], &width = p.axes[2];
  const bool by_warp = kIn == 1 && parts.lanes > 1;
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  const int lane = by_warp ? thread % kWarp : 0;
  // The rows of a filter read the same tiles, so they stay close.
  const auto inner = (by_warp ? parts.rows : parts.packs).divide(by_warp ? thread / kWarp : thread);
  const auto [part, outer] = (by_warp ? parts.packs : parts.rows).divide(inner.quotient);
  if (part >= parts.count) return;
  const int row = by_warp ? inner.remainder : outer;
  const int channel = (by_warp ? outer : inner.remainder) * kOut;
  const int in_channel = parts.multiplier.divide(channel).quotient;
  const auto [rest, piece] = parts.row_width.divide(row);
  const int kw = V::kInPieces ? piece * V::kTaps : 0;
  const auto [kd, kh] = parts.height.divide(rest);
  const int spacing = parts.tiling.spacing<V>();

  // ---- Sum over the part's tiles ----
  await_prior_kernels();
  Floats<kOut> sums[V::kTaps]{}, bias_sum{};
  const int begin = part * parts.share;
  const int end = begin + lesser(parts.share, parts.tiling.count - begin);
#pragma unroll 1
  for (int index = begin + lane; index < end; index += parts.lanes) {
    const auto at = parts.tiling.locate(index);
    const int first = parts.tiling.first<V>(at);
    const int d = depth.source(at.d, kd), h = height.source(at.h, kh);
    const bool inside = depth.holds(d) && height.holds(h);
    const Row<T> x(p.x, at.sample, in_channel, d, h, inside ? width.in : 0);
    const Row<T> gradients(dy, at.sample, channel, at.d, at.h, width.out);
    Floats<kOut> tile[kTile];
    Floats<kIn> window[V::kSpan];
    const Access access = output_access<V>(dy_access);
    if (access == Access::kAcrossChannels) {
      gradients.load_across(tile, first, spacing);
    } else if (access == Access::kAlongRows) {
      gradients.template load_along<0>(tile, first);
    } else {
      gradients.load_scalars(tile, first, spacing);
    }
    load_window<V>(window, x, width, first, spacing, kw);
#pragma unroll
    for (int i = 0; i < kTile; ++i) {
      if (!gradients.holds(first + i * spacing)) continue;  // 0 * NaN would spoil the sum
      bias_sum = bias_sum + tile[i];
#pragma unroll
      for (int k = 0; k < V::kTaps; ++k) {
        sums[k] = Math::fma(tile[i], broadcast<kOut>(window[i * V::kStride + k]), sums[k]);
      }
    }
  }

  // ---- Store the partial sums ----
  const auto store = [&, part = part](int tap, const Floats<kOut>& values) {
#pragma unroll
    for (int c = 0; c < kOut; ++c) {
      const float sum = by_warp ? warp_sum(values[c]) : values[c];
      if (lane == 0) partial.at(part, tap, channel + c) = sum;
    }
  };
  const int plane = kd * height.taps * width.taps;
#pragma unroll
  for (int k = 0; k < V::kTaps; ++k) {
    if (V::kInPieces && kw + k >= width.taps) break;
    store(plane + (exchanged ? (kw + k) * height.taps + kh : kh * width.taps + kw + k), sums[k]);
  }
  if (row == 0) store(partial.taps - 1, bias_sum);
}

}  // namespace

void Direct::weight_gradient(GeneralParams p, GeneralGrads g, Context& context) {
  const bool exchanged = runs_down_columns(p, p.x);
  if (exchanged) exchange_axes(p, g);
  dispatch_element(p.dtype, [&]<class T>(Tag<T>) {
    dispatch_variant<kQuad>(p, g.dy, [&]<class V>(V) {
      const Parts parts(p, g.dy, V::kTaps, V::kOut,
                        multiprocessors(context) * kThreadsPerMultiprocessor);
      const auto partial = PartialSums<float>::allocate(parts.count, static_cast<int>(p.taps()),
                                                        p.filters(), context);
      const int64_t threads = int64_t{parts.threads_per_part()} * parts.count;
      launch(context, "direct_weight_gradient", direct_weight_gradient_kernel<T, V>,
             {ceil_div(threads, kThreads), kThreads}, p, g.dy, parts, partial,
             access_of(g.dy, p.axes[kLastAxis].out, V::kOut, p.dtype), exchanged);
      partial.reduce(g.dweight, g.dbias, 1, context);
    });
  });
}

}  // namespace causal_conv::gpu::direct
