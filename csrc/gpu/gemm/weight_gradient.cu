// dweight[k, filter] = sum_pixel unfolded[pixel, k] * dy[pixel, filter]
//
// The pixels are cut into parts, each part leaves sums of its own, and a second kernel adds those
// in order: no atomics, and so the same bits on every run.
#include "gpu/device/grid_stride.cuh"
#include "gpu/gemm/product.cuh"

namespace causal_conv::gpu::gemm {
namespace {

// Sums are (part, filter, column of the unfolded input). Up to `kSharers` of the blocks that read
// the same tile of dy share the summing of its columns, which are (part, sharer, filter).
struct Parts {
  static constexpr int kSharers = 8;

  float *sums, *bias_sums;
  Divisor column_tiles, filter_tiles, groups;
  int count, steps, columns, sharers;
};

template <class T, int kWidth, class InputLoader>
__global__ void CC_BOUNDS(kGemmThreads, (blocks_per_multiprocessor<T, InputLoader>(kWidth)))
    weight_gradient_kernel(CC_PARAM Unfolded<T> x, const T* dy, int64_t pitch, CC_PARAM Parts parts,
                           bool tensor_cores) {
  if constexpr (kWidth < kWidestTile || CC_WGMMA) {
    using Product = TileProduct<T, kWidth, true, true>;
    const GeneralParams& p = x.p;
    const auto by_column = parts.column_tiles.divide(blockIdx.x);
    const auto by_filter = parts.filter_tiles.divide(by_column.quotient);
    const auto [part, group] = parts.groups.divide(by_filter.quotient);
    const int column_tile = by_column.remainder, first_filter = by_filter.remainder * kWidth;
    const int first_pixel = part * parts.steps * kLine<T>, filters = p.out_channels - first_filter;
    const int steps = lesser(parts.steps, ceil_div(x.pixels - first_pixel, kLine<T>));

    await_prior_kernels();
    InputLoader loader(x, {group, first_pixel, column_tile * (kTileHeight / kChunk<T>)});
    constexpr int kRowChunks = kWidth / kChunk<T>, kRowStep = kGemmThreads / kRowChunks;
    const int own_row = threadIdx.x / kRowChunks, own_column = threadIdx.x % kRowChunks * kChunk<T>;
    const T* source = dy + group * round_up(p.out_channels, kChunk<T>) + first_filter + own_column;
    const int pixels = own_column < filters ? x.pixels : 0;
    const auto copy_dy = [&](int step, char* b) {
      const int pixel = first_pixel + step * kLine<T> + own_row;
      const T* from = source + pixel * pitch;
#pragma unroll
      for (int row = 0; row < kLine<T>; row += kRowStep, from += kRowStep * pitch) {
        if (kRowStep > kLine<T> && own_row >= kLine<T>) break;
        copy_async(Panel<T, kLine<T>>{b}.at(own_row + row, own_column), from, pixel + row < pixels);
      }
    };

    const int own_filter = threadIdx.x;
    const bool sums_bias = column_tile < parts.sharers && own_filter < lesser(filters, kWidth);
    float bias_sum = 0;
    Product product{};
    product.accumulate(steps, tensor_cores, loader, copy_dy, [&](const auto& b) {
      if (!sums_bias) return;
#pragma unroll 4
      for (int k = column_tile; k < kLine<T>; k += parts.sharers) {
        bias_sum += Math::widen(*b.at(own_filter, k));
      }
    });

    const int filter = group * p.out_channels + first_filter;
    if (sums_bias) {
      const int64_t line = int64_t{part} * parts.sharers + column_tile;
      parts.bias_sums[line * p.filters() + filter + own_filter] = bias_sum;
    }
    float* sums = parts.sums + (int64_t{part} * p.filters() + filter) * parts.columns +
                  column_tile * kTileHeight;
#pragma unroll
    for (int j = 0; j < 2 * Product::kAcross; ++j) {
      const int column = Product::column(j / 2, j % 2);
      if (column >= filters) break;
      float* line = sums + int64_t{column} * parts.columns;
#pragma unroll
      for (int i = 0; i < 2 * Product::kDown; ++i) {
        line[Product::row(i / 2, i % 2 * 2)] = product.sums[i / 2][j / 2][i % 2 * 2 + j % 2];
      }
    }
  }
}

// A thread an element of dweight, in the order of the sums; then a warp an element of dbias.
__global__ void reduce_kernel(CC_PARAM GeneralParams p, CC_PARAM GeneralGrads g,
                              CC_PARAM Parts parts, CC_PARAM Divisor columns,
                              CC_PARAM Divisor tap_columns, CC_PARAM Divisor merged_filters,
                              int64_t count) {
  const int weights = p.filters() * parts.columns, taps = static_cast<int>(p.taps());
  for_each_item(count, [&](int64_t item) {
    float sum = 0;
    if (item >= weights) {
      const int64_t filter = (item - weights) / kWarp;
      for (int line = lane_index(); line < parts.count * parts.sharers; line += kWarp) {
        sum += parts.bias_sums[int64_t{line} * p.filters() + filter];
      }
      sum = warp_sum(sum);
      if (lane_index() == 0) store_any<Math>(g.dbias, 0, filter, 0, sum);
      return;
    }
    const auto [filter, column] = columns.divide(static_cast<int>(item));
    const auto [tap, place] = tap_columns.divide(column);
    // Merged groups also leave sums for each other's channels.
    const int channel =
        place - merged_filters.divide(filter).remainder / p.out_channels * p.in_channels;
    if (tap >= taps || channel < 0 || channel >= p.in_channels) return;
#pragma unroll 8
    for (int part = 0; part < parts.count; ++part)
      sum += parts.sums[int64_t{part} * weights + item];
    store_any<Math>(g.dweight, 0, filter, channel * taps + tap, sum);
  });
}

// A block turns 128 pixels by a line of channels. To it, dy is a 1x1 filter's unfolded input.
template <class T>
__global__ void CC_BOUNDS(kGemmThreads, 4)
    rows_kernel(CC_PARAM Unfolded<T> dy, T* rows, CC_PARAM Divisor lines, CC_PARAM Divisor groups) {
  const auto [rest, line] = lines.divide(blockIdx.x);
  const auto [pixel_tile, group] = groups.divide(rest);
  const int first_pixel = pixel_tile * kTileHeight, own_chunk = threadIdx.x % kLineChunks;
  const int chunk = line * kLineChunks + own_chunk;
  await_prior_kernels();
  const Panel<T, kTileHeight> panel{shared_memory<char>()};
  GatherLoader<T, false> loader(dy, {group, first_pixel, line * kLineChunks});
  loader.fetch(0);
  loader.finish(panel.data);
  __syncthreads();
  if (chunk >= dy.chunks) return;
#pragma unroll
  for (int i = 0; i < kThreadChunks; ++i) {
    const int row = threadIdx.x / kLineChunks + i * (kGemmThreads / kLineChunks);
    if (first_pixel + row >= dy.pixels) break;
    const int64_t index = (int64_t{first_pixel + row} * groups.value() + group) * dy.chunks + chunk;
    Pack<T, kChunk<T>>::load(panel.at(row, own_chunk * kChunk<T>)).store(rows + index * kChunk<T>);
  }
}

// The count of parts that takes the fewest steps on a GPU that runs `slots` blocks at a time.
int choose_part_count(int64_t tiles, int steps, int slots) {
  constexpr int kStepsToFinish = 12;  // what storing and adding up a block's sums costs
  const int64_t most = clamp<int64_t>(ceil_div(4 * slots, tiles), 1, steps);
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
  const Unfolded<T> x(p);
  const int width = tile_width_for<T>(p.out_channels, context);
  const int steps = ceil_div(x.pixels, kLine<T>);
  Parts parts;
  parts.column_tiles = Divisor(ceil_div(x.chunks * kChunk<T>, kTileHeight));
  parts.filter_tiles = Divisor(ceil_div(p.out_channels, width));
  parts.groups = Divisor(p.groups);
  parts.columns = parts.column_tiles.value() * kTileHeight;
  const int64_t tiles = int64_t{parts.column_tiles.value()} * parts.filter_tiles.value() * p.groups;
  const int slots =
      multiprocessors(context) * (x.packs_channels()
                                      ? blocks_per_multiprocessor<T, CopyLoader<T, true>>(width)
                                      : blocks_per_multiprocessor<T, GatherLoader<T, true>>(width));
  parts.steps = ceil_div(steps, choose_part_count(tiles, steps, slots));
  parts.count = ceil_div(steps, parts.steps);
  parts.sharers = g.dbias ? lesser(parts.column_tiles.value(), Parts::kSharers) : 0;
  const int64_t lines = int64_t{parts.count} * p.filters();
  parts.sums = context.scratch<float>(lines * (parts.columns + parts.sharers));
  parts.bias_sums = parts.sums + lines * parts.columns;

  const bool tensor_cores = uses_tensor_cores(p, context);
  dispatch_tile_width<T>(width, [&](auto tile_width) {
    const auto run = [&]<class L>(Tag<L>, const char* loader) {
      using Product = TileProduct<T, tile_width.value, true, true>;
      launch(context, Product::name("gemm_weight_gradient", loader, tensor_cores, context).c_str(),
             weight_gradient_kernel<T, tile_width.value, L>,
             {tiles * parts.count, kGemmThreads, Product::shared_bytes(context)}, x, dy, pitch,
             parts, tensor_cores);
    };
    x.packs_channels() ? run(Tag<CopyLoader<T, true>>{}, "copy")
                       : run(Tag<GatherLoader<T, true>>{}, "gather");
  });
  const int64_t count = int64_t{p.filters()} * (parts.columns + (g.dbias ? kWarp : 0));
  launch(context, "reduce_weight_gradient", reduce_kernel, grid_for_items(count), given, g, parts,
         Divisor(parts.columns), Divisor(x.tap_chunks.value() * kChunk<T>), Divisor(p.out_channels),
         count);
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
    const Unfolded<T> source(identity);
    const Divisor lines(ceil_div(source.chunks, kLineChunks));
    const int64_t blocks = int64_t{ceil_div(source.pixels, kTileHeight)} * p.groups * lines.value();
    launch(context, "gradient_rows", rows_kernel<T>,
           {blocks, kGemmThreads, kTileHeight * kLineBytes}, source, static_cast<T*>(rows.data),
           lines, Divisor(p.groups));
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
