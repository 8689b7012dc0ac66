// The product of weight_gradient.cu on Hopper, for 16-bit tensors that TMA can read:
//
//   dweight[k, filter] = sum_pixel im2col[pixel, k] * dy[pixel, filter]
//
// Grid:    one block for each multiprocessor. They take in turn each part of the pixels, and each
//          tile of one or two boxes of the im2col matrix by 64 to 256 filters.
// Block:   four warps load steps of 64 pixels in turn. Two warpgroups multiply, and store the sums.
// Memory:  a ring of stages, and for a sum of one part, two slabs through which it leaves.
// Why:     as for tma_forward.cu. It also reads a contiguous dy of a 1x1 filter without a copy.
#include "gpu/gemm/output_boxes.cuh"
#include "gpu/gemm/split_k.cuh"

namespace causal_conv::gpu::gemm {
namespace {

template <class T, int kWidth>
CC_DEVICE void load_tiles(Ring ring, const Boxes& x, const Boxes& dy, const SplitK& split,
                          int a_boxes) {
  const auto start = [&](int index) CC_INLINE_LAMBDA {
    const SplitK::Item at = split.item<kWidth>(index);
    const int box = a_boxes * at.column_tile;
    const Tap upper = x.tap<T>(box), lower = x.tap<T>(box + 1);
    const bool has_lower = a_boxes > 1 && box + 1 < x.count;
    const int dy_boxes = ceil_div(lesser(kWidth, split.filters - at.first_filter), kBoxRows);
    const auto load = [=, &x, &dy, &split](int step, char* a, char* b, bool /*has_b*/,
                                           tma::Barrier& landed) CC_INLINE_LAMBDA {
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
    return load;
  };
  ring.produce(split.blocks(), [&](int index) { return split.item<kWidth>(index).steps; }, start);
}

template <class T, int kWidth>
__global__ void CC_BOUNDS(kRingThreads, ring_blocks_per_multiprocessor(kWidth))
    tma_weight_gradient_kernel(CC_PARAM Boxes x, CC_PARAM Boxes dy, CC_PARAM SplitK split,
                               CC_PARAM OutputBoxes dweight, CC_PARAM RingLayout layout) {
  if constexpr (CC_TMA) {
    if (threadIdx.x == kThreads) tma::prefetch(x.map), tma::prefetch(dy.map);
    if (threadIdx.x == kThreads + kWarp) dweight.prefetch();
    Ring ring(layout);
    if (!ring.consumes()) return load_tiles<T, kWidth>(ring, x, dy, split, layout.a_boxes);

    int turn = 0;
#pragma unroll 1
    for (int index = blockIdx.x; index < split.blocks(); index += gridDim.x) {
      const SplitK::Item at = split.item<kWidth>(index);
      Tile<T, kWidth, true> tile{};
      float bias_sum = 0;
      const auto inspect = [&](const auto& b) {
        if (!split.sums_bias<kWidth>(at)) return;
        split.add_to_bias(bias_sum, at, b);
        // TMA will fill the stage again, and only a fence orders it behind these plain loads.
        if constexpr (decltype(tile)::kByWarpgroup) warpgroup::publish_writes();
      };
      x.planes ? ring.accumulate<T, false, false>(tile, at.steps, kTileDepth<T>, inspect)
               : ring.accumulate<T, true, true>(tile, at.steps, kTileDepth<T>, inspect);
      split.store_bias<kWidth>(bias_sum, at);
      if (dweight) {
        if (index + int(gridDim.x) >= split.blocks()) admit_next_kernel();
        const int rows = layout.a_boxes * kBoxRows;
        const int filters = lesser(kWidth, split.filters - at.first_filter);
        dweight.store<T>(tile, {at.column_tile * rows, rows, at.first_filter, filters},
                         ring.own_memory(), turn);
        continue;
      }
      split.store<T>(tile, at, [&](int row) {
        const int box = layout.a_boxes * at.column_tile + row / kBoxRows;
        const auto [tap, within_tap] = x.of_tap.divide(box);
        const int channel = within_tap * kBoxRows + row % kBoxRows;
        return row < layout.a_boxes * kBoxRows && box < x.count && channel < x.channels
                   ? tap * round_up(x.channels, kChunk<T>) + channel
                   : -1;
      });
    }
    dweight.await();
  }
}

// A sum of one part goes straight to dweight, which to TMA is an output with a plane for each
// filter. A box must then hold adjacent columns of it.
OutputBoxes dweight_boxes(const GeneralParams& p, const SplitK& split, int width,
                          const Context& context) {
  if (!split.in_place || (p.taps() > 1 && p.in_channels % kBoxRows != 0)) return {};
  GeneralParams q = p;
  q.batch = 1, q.y = {split.in_place, 0, split.columns, {0, 0, 1}};
  q.axes[0] = q.axes[1] = {}, q.axes[kLastAxis] = {.in = split.columns, .out = split.columns};
  return {q, {}, split.columns, width, context};
}

struct Shape {
  int a_boxes, width, parts;
};

// The tile and the parts that take the fewest cycles. Low tiles fill the GPU with fewer parts.
Shape choose_shape(const GeneralParams& p, int boxes, int steps, const SplitK::Wanted& wanted,
                   const Context& context) {
  // One box's sums for one filter take this long to store, and this long to add to other parts'.
  constexpr int kStoreCycles = 2, kAddCycles = 15;
  const int count = multiprocessors(context);
  // TMA takes as long over a box of dy with a few filters as over a full one.
  const int columns = greater(p.out_channels, kBoxRows);
  Shape best{};
  int64_t least = INT64_MAX;
  for (const int a_boxes : {2, 1}) {
    // Each filter's bias needs one of the threads that multiply.
    const int widest = wanted.bias ? lesser(a_boxes * kThreads / 2, kWidestTile) : kWidestTile;
    for (int width = 64; width <= widest; width += 64) {
      const auto cycles = [&](int64_t blocks, int of_part, bool is_added) {
        return of_part * step_cycles(blocks, a_boxes * kBoxRows, width, columns, count) +
               ceil_div(blocks, count) * a_boxes * width * (kStoreCycles + is_added * kAddCycles);
      };
      const int64_t tiles =
          int64_t{ceil_div(boxes, a_boxes)} * ceil_div(p.out_channels, width) * p.groups;
      const Parts parts = choose_parts(tiles, steps, count, wanted, cycles);
      if (parts.cost < least) least = parts.cost, best = {a_boxes, width, parts.count};
    }
  }
  return best;
}

template <class T>
SplitK launch_product(const GeneralParams& p, const Boxed& x, const Boxed& dy,
                      const SplitK::Wanted& wanted, Context& context) {
  const Boxes x_boxes(x, kBoxRows, context);
  const int steps = static_cast<int>(ceil_div(x.pixels(), kBoxRows));
  const auto [a_boxes, width, parts] = choose_shape(p, x_boxes.count, steps, wanted, context);
  const SplitK split(Im2col<T>{p}, ceil_div(x_boxes.count, a_boxes), width, steps, parts, wanted,
                     context);
  const OutputBoxes dweight = dweight_boxes(x.p, split, width, context);
  const RingLayout layout(
      {split.blocks(), width, split.steps, a_boxes, width, dweight ? OutputBoxes::kSharedBytes : 0},
      context);
  dispatch_ring_width<64, 128, 192, 256>(width, [&](auto tile_width) {
    const auto name = kernel_name<T>("gemm_weight_gradient", true, tile_width.value,
                                     x.planes ? "tma_planes" : "tma", context) +
                      (dweight ? "[boxes]" : "");
    launch(context, name.c_str(), tma_weight_gradient_kernel<T, tile_width.value>, layout.grid,
           x_boxes, {dy, kBoxRows, context}, split, dweight, layout);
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
