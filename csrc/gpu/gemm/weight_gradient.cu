// The gradients of the weight and the bias, as an implicit GEMM with a deterministic split-K:
//
//   dweight[k, filter] = sum_pixel im2col[pixel, k] * dy[pixel, filter]
//
// Grid:    one block for each part of the pixels, and tile of 128 values of k by 16 to 256 filters.
// Block:   multiplies along its pixels in steps of 128 bytes, and stores its sums in fp32. A second
//          kernel adds the parts in order.
// Memory:  2 to 4 stages of both operands.
// Why:     a weight has too few tiles to fill a GPU, and atomics would not repeat bit for bit.
#include "gpu/device/grid_stride.cuh"
#include "gpu/gemm/plan.cuh"

namespace causal_conv::gpu::gemm {
namespace {

// The cost of storing and adding a block's sums, in steps, and the most waves of blocks to try.
// Retune them with the `general_backward` benchmark. They change the last bits of the result.
constexpr int kStepsToFinish = 12, kMaxWaves = 4;
// The bias's gradient is the sum of dy over the pixels. Up to this many of the blocks that read the
// same tile of dy each sum a slice of it.
constexpr int kMaxBiasSlices = 8;

// `sums` is (part, filter, column of the im2col matrix), and `bias_sums` is (part, slice, filter).
struct SplitK {
  float *sums, *bias_sums;
  Divisor column_tiles, filter_tiles, groups;
  int count, steps, columns, bias_slices;
};

template <class T, int kWidth, class InputLoader>
__global__ void CC_BOUNDS(kThreads, (blocks_per_multiprocessor<T, InputLoader>(kWidth)))
    gemm_weight_gradient_kernel(CC_PARAM Im2col<T> x, const T* dy, int64_t pitch,
                                CC_PARAM SplitK split, bool tensor_cores) {
  if constexpr (kWidth < kWidestTile || CC_WGMMA) {
    using Product = TileProduct<T, kWidth, true, true>;
    const GeneralParams& p = x.p;
    const auto by_column = split.column_tiles.divide(blockIdx.x);
    const auto by_filter = split.filter_tiles.divide(by_column.quotient);
    const auto [part, group] = split.groups.divide(by_filter.quotient);
    const int column_tile = by_column.remainder, first_filter = by_filter.remainder * kWidth;
    const int first_pixel = part * split.steps * kTileDepth<T>,
              filters = p.out_channels - first_filter;
    const int steps = lesser(split.steps, ceil_div(x.pixels - first_pixel, kTileDepth<T>));

    // ---- Set up the loads ----
    await_prior_kernels();
    InputLoader loader(x, {group, first_pixel, column_tile * (kTileHeight / kChunk<T>)});
    constexpr int kRowChunks = kWidth / kChunk<T>, kRowStep = kThreads / kRowChunks;
    const int own_row = threadIdx.x / kRowChunks, own_column = threadIdx.x % kRowChunks * kChunk<T>;
    const T* source = dy + group * round_up(p.out_channels, kChunk<T>) + first_filter + own_column;
    const int pixels = own_column < filters ? x.pixels : 0;
    const auto copy_dy = [&](int step, char* b) {
      const int pixel = first_pixel + step * kTileDepth<T> + own_row;
      const T* from = source + pixel * pitch;
#pragma unroll
      for (int row = 0; row < kTileDepth<T>; row += kRowStep, from += kRowStep * pitch) {
        if (kRowStep > kTileDepth<T> && own_row >= kTileDepth<T>) break;
        copy_async(Panel<T, kTileDepth<T>>{b}.at(own_row + row, own_column), from,
                   pixel + row < pixels);
      }
    };

    // ---- Multiply, and sum dy while it is in shared memory ----
    const int own_filter = threadIdx.x;
    const bool sums_bias = column_tile < split.bias_slices && own_filter < lesser(filters, kWidth);
    float bias_sum = 0;
    Product product{};
    product.accumulate(steps, tensor_cores, loader, copy_dy, [&](const auto& b) {
      if (!sums_bias) return;
#pragma unroll 4
      for (int k = column_tile; k < kTileDepth<T>; k += split.bias_slices) {
        bias_sum += Math::widen(*b.at(own_filter, k));
      }
    });

    // ---- Store the partial sums ----
    const int filter = group * p.out_channels + first_filter;
    if (sums_bias) {
      const int64_t slice = int64_t{part} * split.bias_slices + column_tile;
      split.bias_sums[slice * p.filters() + filter + own_filter] = bias_sum;
    }
    float* sums = split.sums + (int64_t{part} * p.filters() + filter) * split.columns +
                  column_tile * kTileHeight;
#pragma unroll
    for (int j = 0; j < 2 * Product::kAcross; ++j) {
      const int column = Product::column(j / 2, j % 2);
      if (column >= filters) break;
      float* of_filter = sums + int64_t{column} * split.columns;
#pragma unroll
      for (int i = 0; i < 2 * Product::kDown; ++i) {
        of_filter[Product::row(i / 2, i % 2 * 2)] = product.sums[i / 2][j / 2][i % 2 * 2 + j % 2];
      }
    }
  }
}

// Adds the parts. A thread takes each element of dweight, and after those a warp each one of dbias.
__global__ void reduce_split_k_kernel(CC_PARAM GeneralParams p, CC_PARAM GeneralGrads g,
                                      CC_PARAM SplitK split, CC_PARAM Divisor columns,
                                      CC_PARAM Divisor tap_columns, CC_PARAM Divisor merged_filters,
                                      int64_t count) {
  const int weights = p.filters() * split.columns, taps = static_cast<int>(p.taps());
  for_each_item(count, [&](int64_t item) {
    float sum = 0;
    if (item >= weights) {
      const int64_t filter = (item - weights) / kWarp;
      for (int slice = lane_index(); slice < split.count * split.bias_slices; slice += kWarp) {
        sum += split.bias_sums[int64_t{slice} * p.filters() + filter];
      }
      sum = warp_sum(sum);
      if (lane_index() == 0) store_any<Math>(g.dbias, 0, filter, 0, sum);
      return;
    }
    const auto [filter, column] = columns.divide(static_cast<int>(item));
    const auto [tap, within_tap] = tap_columns.divide(column);
    // Merged groups also leave sums for each other's channels.
    const int channel =
        within_tap - merged_filters.divide(filter).remainder / p.out_channels * p.in_channels;
    if (tap >= taps || channel < 0 || channel >= p.in_channels) return;
#pragma unroll 8
    for (int part = 0; part < split.count; ++part)
      sum += split.sums[int64_t{part} * weights + item];
    store_any<Math>(g.dweight, 0, filter, channel * taps + tap, sum);
  });
}

// Copies dy to channels-last. A block transposes 128 pixels by a slab of 128 bytes of channels,
// which it gathers as the im2col matrix of a 1x1 filter.
template <class T>
__global__ void CC_BOUNDS(kThreads, 4)
    gradient_rows_kernel(CC_PARAM Im2col<T> dy, T* rows, CC_PARAM Divisor slabs,
                         CC_PARAM Divisor groups) {
  const auto [rest, slab] = slabs.divide(blockIdx.x);
  const auto [pixel_tile, group] = groups.divide(rest);
  const int first_pixel = pixel_tile * kTileHeight, own_chunk = threadIdx.x % kSwizzleChunks;
  const int chunk = slab * kSwizzleChunks + own_chunk;
  await_prior_kernels();
  const Panel<T, kTileHeight> panel{shared_memory<char>()};
  GatherLoader<T, false> loader(dy, {group, first_pixel, slab * kSwizzleChunks});
  loader.fetch(0);
  loader.finish(panel.data);
  __syncthreads();
  if (chunk >= dy.chunks) return;
#pragma unroll
  for (int i = 0; i < kThreadChunks; ++i) {
    const int row = threadIdx.x / kSwizzleChunks + i * (kThreads / kSwizzleChunks);
    if (first_pixel + row >= dy.pixels) break;
    const int64_t index = (int64_t{first_pixel + row} * groups.value() + group) * dy.chunks + chunk;
    Pack<T, kChunk<T>>::load(panel.at(row, own_chunk * kChunk<T>)).store(rows + index * kChunk<T>);
  }
}

// The count of parts that takes the fewest steps on a GPU that runs `slots` blocks at a time.
int choose_part_count(int64_t tiles, int steps, int slots) {
  const int64_t most = clamp<int64_t>(ceil_div(kMaxWaves * slots, tiles), 1, steps);
  const auto cost = [&](int count) {
    return ceil_div(tiles * count, slots) * (ceil_div(steps, count) + kStepsToFinish);
  };
  int best = 1;
  for (int count = 2; count <= most; ++count) {
    if (cost(count) < cost(best)) best = count;
  }
  return best;
}

template <class T>
void weight_gradient(const GeneralParams& given, const GeneralParams& p, const GeneralGrads& g,
                     const T* dy, int64_t pitch, Context& context) {
  const Im2col<T> x{p};
  const int width = tile_width_for<T>(p.out_channels, context);
  const int steps = ceil_div(x.pixels, kTileDepth<T>);
  SplitK split;
  split.column_tiles = Divisor(ceil_div(x.chunks * kChunk<T>, kTileHeight));
  split.filter_tiles = Divisor(ceil_div(p.out_channels, width));
  split.groups = Divisor(p.groups);
  split.columns = split.column_tiles.value() * kTileHeight;
  const int64_t tiles = int64_t{split.column_tiles.value()} * split.filter_tiles.value() * p.groups;
  const bool copies = x.has_chunks(p.x, p.in_channels);
  const int resident = copies ? blocks_per_multiprocessor<T, CopyLoader<T, true>>(width)
                              : blocks_per_multiprocessor<T, GatherLoader<T, true>>(width);
  split.steps =
      ceil_div(steps, choose_part_count(tiles, steps, multiprocessors(context) * resident));
  split.count = ceil_div(steps, split.steps);
  split.bias_slices = g.dbias ? lesser(split.column_tiles.value(), kMaxBiasSlices) : 0;
  const int64_t rows = int64_t{split.count} * p.filters();
  split.sums = context.scratch<float>(rows * (split.columns + split.bias_slices));
  split.bias_sums = split.sums + rows * split.columns;

  const bool tensor_cores = uses_tensor_cores(p, context);
  dispatch_tile_width<T>(width, [&](auto tile_width) {
    const auto run = [&]<class L>(Tag<L>, const char* loader) {
      using Product = TileProduct<T, tile_width.value, true, true>;
      launch(context, Product::name("gemm_weight_gradient", loader, tensor_cores, context).c_str(),
             gemm_weight_gradient_kernel<T, tile_width.value, L>,
             {tiles * split.count, kThreads, Product::shared_bytes(context)}, x, dy, pitch, split,
             tensor_cores);
    };
    copies ? run(Tag<CopyLoader<T, true>>{}, "copy") : run(Tag<GatherLoader<T, true>>{}, "gather");
  });
  const int64_t count = int64_t{p.filters()} * (split.columns + (g.dbias ? kWarp : 0));
  launch(context, "reduce_weight_gradient", reduce_split_k_kernel, grid_for_items(count), given, g,
         split, Divisor(split.columns), Divisor(x.tap_chunks.value() * kChunk<T>),
         Divisor(p.out_channels), count);
}

// `dy` as a matrix with a row of `pitch` elements for each pixel. It is copied unless it is that.
Volume gradient_rows(const GeneralParams& p, const Volume& dy, int64_t pitch, Context& context) {
  if (pitch == p.filters() && dy.channel_stride == 1 && has_pixel_pitch(p, dy, pitch) &&
      (p.batch == 1 || dy.batch_stride == p.out_pixels() * pitch) &&
      is_aligned(dy.data, kChunkBytes)) {
    return dy;
  }
  Volume rows{context.scratch<char>(p.out_pixels() * p.batch * pitch * size_of(p.dtype)), pitch, 1};
  GeneralParams identity = p;
  identity.x = dy, identity.in_channels = p.out_channels;
  for (int i = kLastAxis; i >= 0; --i) {
    identity.axes[i] = {.in = p.axes[i].out, .out = p.axes[i].out};
    rows.strides[i] = p.axes[i].out == 1 ? 0 : rows.batch_stride;
    rows.batch_stride *= p.axes[i].out;
  }
  // Only the size of an element matters.
  const auto run = [&]<class T>(Tag<T>) {
    const Im2col<T> source{identity};
    const Divisor slabs(ceil_div(source.chunks, kSwizzleChunks));
    const int64_t blocks = int64_t{ceil_div(source.pixels, kTileHeight)} * p.groups * slabs.value();
    launch(context, "gradient_rows", gradient_rows_kernel<T>,
           {blocks, kThreads, kTileHeight * kSwizzleBytes}, source, static_cast<T*>(rows.data),
           slabs, Divisor(p.groups));
  };
  p.dtype == DType::kFloat ? run(Tag<float>{}) : run(Tag<Half>{});
  return rows;
}

}  // namespace

Volume Gemm::backward(const GeneralParams& given, const GeneralGrads& g, Context& context) {
  const GeneralParams p = merge_groups(given, context);
  // Each group's channels are padded to whole chunks.
  const int64_t pitch =
      int64_t{p.groups} * round_up(p.out_channels, kChunkBytes / size_of(p.dtype));
  const Volume rows = gradient_rows(p, g.dy, pitch, context);
  dispatch_element(p.dtype, [&]<class T>(Tag<T>) {
    if (g.dweight) weight_gradient(given, p, g, static_cast<const T*>(rows.data), pitch, context);
  });
  return pitch == p.filters() && has_int_strides(rows) ? rows : g.dy;
}

}  // namespace causal_conv::gpu::gemm
