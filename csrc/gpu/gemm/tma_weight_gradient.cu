// The product of weight_gradient.cu on Hopper, for 16-bit tensors that TMA can read:
//
//   dweight[k, filter] = sum_pixel im2col[pixel, k] * dy[pixel, filter]
//
// Grid:    one block for each multiprocessor. They take in turn each part of the pixels, and each
//          tile of two boxes of the im2col matrix by 64 to 256 filters.
// Block:   four warps load steps of 64 pixels in turn. Two warpgroups multiply, and store the sums.
// Memory:  a ring of stages.
// Why:     as for tma_forward.cu. It also reads a contiguous dy of a 1x1 filter without a copy.
#include "gpu/gemm/split_k.cuh"

namespace causal_conv::gpu::gemm {
namespace {

template <class T, int kWidth>
CC_DEVICE void load_tiles(Ring ring, const Boxes& x, const Boxes& dy, const SplitK& split) {
  const auto start = [&](int index) CC_INLINE_LAMBDA {
    const SplitK::Item at = split.item<kWidth>(index);
    const Tap upper = x.tap<T>(2 * at.column_tile), lower = x.tap<T>(2 * at.column_tile + 1);
    const bool has_lower = 2 * at.column_tile + 1 < x.count;
    const int dy_boxes = ceil_div(lesser(kWidth, split.filters - at.first_filter), kBoxRows);
    return [=, &x, &dy, &split](int step, char* a, char* b, tma::Barrier& landed) CC_INLINE_LAMBDA {
      landed.arrive_expecting((1 + has_lower + dy_boxes) * kBoxBytes);
      const int pixel = (at.part * split.steps + step) * kBoxRows;
      const Pixel in_x = x.locate(pixel), in_dy = dy.locate(pixel);
      x.load(a, in_x, at.group, upper, landed);
      if (has_lower) x.load(a + kBoxBytes, in_x, at.group, lower, landed);
#pragma unroll 1
      for (int i = 0; i < dy_boxes; ++i) {
        dy.load(b + i * kBoxBytes, in_dy, at.group, {0, 0, 0, at.first_filter + i * kBoxRows},
                landed);
      }
    };
  };
  ring.produce(split.blocks(), [&](int index) { return split.item<kWidth>(index).steps; }, start);
}

template <class T, int kWidth>
__global__ void CC_BOUNDS(kRingThreads, ring_blocks_per_multiprocessor(kWidth))
    tma_weight_gradient_kernel(CC_PARAM Boxes x, CC_PARAM Boxes dy, CC_PARAM SplitK split,
                               CC_PARAM RingLayout layout) {
  if constexpr (CC_TMA) {
    if (threadIdx.x == kThreads) tma::prefetch(x.map), tma::prefetch(dy.map);
    Ring ring(layout);
    admit_next_kernel();
    await_prior_kernels();
    if (!ring.consumes()) return load_tiles<T, kWidth>(ring, x, dy, split);

#pragma unroll 1
    for (int index = blockIdx.x; index < split.blocks(); index += gridDim.x) {
      const SplitK::Item at = split.item<kWidth>(index);
      Tile<T, kWidth, CC_WGMMA> tile{};
      float bias_sum = 0;
      const auto depth = [] { return kTileDepth<T>; };
      const auto inspect = [&](const auto& b) { split.add_to_bias(bias_sum, at, b); };
      x.planes ? ring.accumulate<T, false, false>(tile, at.steps, depth, inspect)
               : ring.accumulate<T, true, true>(tile, at.steps, depth, inspect);
      split.store<T>(tile, bias_sum, at, [&](int row) {
        const int box = 2 * at.column_tile + row / kBoxRows;
        const auto [tap, within_tap] = x.of_tap.divide(box);
        const int channel = within_tap * kBoxRows + row % kBoxRows;
        return box < x.count && channel < x.channels
                   ? tap * round_up(x.channels, kChunk<T>) + channel
                   : -1;
      });
    }
  }
}

template <class T>
SplitK launch_product(const GeneralParams& p, const Boxed& x, const Boxed& dy,
                      const SplitK::Wanted& wanted, Context& context) {
  const Boxes x_boxes(x, kBoxRows, context);
  const int column_tiles = ceil_div(x_boxes.count, 2);
  const int steps = static_cast<int>(ceil_div(x.pixels(), kBoxRows));

  // ---- Choose the width and the parts that take the fewest cycles ----
  // A filter's sums take this long to store, and this long to add to the other parts'.
  constexpr int kStoreCycles = 16, kAddCycles = 24;
  int width = 0, parts = 0;
  int64_t least = INT64_MAX;
  for (int candidate = 64; candidate <= kWidestTile; candidate += 64) {
    const int64_t tiles = int64_t{column_tiles} * ceil_div(p.out_channels, candidate) * p.groups;
    const Parts best = choose_parts(
        tiles, steps, multiprocessors(context),
        {step_cycles(kTileHeight, candidate), kStoreCycles * candidate, kAddCycles * candidate},
        wanted);
    if (best.cost < least) least = best.cost, width = candidate, parts = best.count;
  }

  const SplitK split(Im2col<T>{p}, column_tiles, width, steps, parts, wanted, context);
  // Both warpgroups may have filters whose bias they sum.
  const int a_boxes = x_boxes.count == 1 && !wanted.bias ? 1 : 2;
  const RingLayout layout({split.blocks(), width, split.steps, a_boxes, width}, context);
  dispatch_ring_width<64>(width, [&](auto tile_width) {
    const auto name = kernel_name<T>("gemm_weight_gradient", true, width,
                                     x.planes ? "tma_planes" : "tma", context);
    launch(context, name.c_str(), tma_weight_gradient_kernel<T, tile_width.value>, layout.grid,
           x_boxes, {dy, kBoxRows, context}, split, layout);
  });
  return split;
}

}  // namespace

SplitK weight_gradient_by_tma(const GeneralParams& p, const Boxed& x, const Boxed& dy,
                              const SplitK::Wanted& wanted, Context& context) {
  return p.dtype == DType::kHalf ? launch_product<Half>(p, x, dy, wanted, context)
                                 : launch_product<BFloat16>(p, x, dy, wanted, context);
}

}  // namespace causal_conv::gpu::gemm
