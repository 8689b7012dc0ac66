// The copies that put a product's operands in order.
//
// Grid:    for the filters and for stacked rows, one thread for each chunk. For the im2col matrix,
//          one block for each 128 pixels by 128 bytes.
// Block:   gathers its part with lanes along the pixels, and writes it along the rows.
// Why:     asynchronous copies and TMA move whole chunks. A copy gathers each element once, where a
//          product would gather it for every tap and tile of filters.
#include "gpu/device/grid_stride.cuh"
#include "gpu/gemm/loaders.cuh"
#include "gpu/gemm/operands.cuh"
#include "gpu/gemm/output.cuh"

namespace causal_conv::gpu::gemm {
namespace {

// ---- The filters ----

// Threads take the filters, a filter's runs and a run's chunks in the weight's own order, so that
// neighbours read neighbours.
struct PackOrder {
  Divisor sizes[2];  // of the two inner loops
  int filter_steps[3], chunk_steps[3];

  template <class T>
  explicit PackOrder(const Im2col<T>& x) {
    struct Loop {
      int64_t stride;
      int size, filter_step, chunk_step;
    };
    const Filters& w = x.p.weight;
    const int64_t tap_stride = std::abs(w.strides[kLastAxis]);
    const int run_chunks = x.run_chunks.value();
    Loop loops[] = {{x.folded ? 0 : w.in_stride, run_chunks, 0, 1},
                    {x.folded ? 0 : tap_stride, x.chunks / run_chunks, 0, run_chunks},
                    {w.out_stride, x.p.filters(), 1, 0}};
    std::ranges::stable_sort(loops, {}, &Loop::stride);
    for (int i = 0; i < 3; ++i) {
      filter_steps[i] = loops[i].filter_step, chunk_steps[i] = loops[i].chunk_step;
      if (i < 2) sizes[i] = Divisor(loops[i].size);
    }
  }
};

template <class T>
__global__ void pack_filters_kernel(CC_PARAM GeneralParams given, CC_PARAM Im2col<T> x,
                                    CC_PARAM OutputColumns columns, CC_PARAM PackOrder order,
                                    T* packed, int row_chunks, int64_t count) {
  const GeneralParams& p = x.p;
  admit_next_kernel();
  for_each_item(count, [&](int64_t item) {
    const auto [rest, inner] = order.sizes[0].divide(static_cast<int>(item));
    const auto [outer, middle] = order.sizes[1].divide(rest);
    const auto along = [&, inner = inner, middle = middle, outer = outer](const int (&steps)[3]) {
      return inner * steps[0] + middle * steps[1] + outer * steps[2];
    };
    const int row = along(order.filter_steps), chunk = along(order.chunk_steps);
    const auto [filter, phase] = columns.locate(row);
    const Tap tap = x.tap(chunk);
    // Where groups are merged, a filter has weights for only some of the channels.
    const int channel =
        tap.channel - filter % p.out_channels / given.out_channels * given.in_channels;
    const T* source = static_cast<const T*>(p.weight.data) +
                      p.weight.offset(filter / given.out_channels, filter % given.out_channels,
                                      channel, tap.d, tap.h, tap.w);
    const int taps[] = {tap.d, tap.h, tap.w};
    bool has_tap = true;
#pragma unroll
    for (int i = 0; i < kAxes; ++i) {
      const Siblings& s = columns.phases.axes[i];
      source += phase[i] * s.weight_stride;
      has_tap &= !s.staggered || unsigned(taps[i] - phase[i]) <= unsigned(p.axes[i].taps - s.count);
    }
    const int64_t stride = x.folded ? p.weight.strides[kLastAxis] : p.weight.in_stride;
    const auto pack = Pack<T, kChunk<T>>::gather([&](int c) {
      const bool exists = unsigned(channel + c * !x.folded) < unsigned(given.in_channels) &&
                          tap.w + c * x.folded < p.axes[kLastAxis].taps;
      return Pack<T, 1>::load_if(has_tap && exists, source + c * stride)[0];
    });
    pack.store(packed + (int64_t{row} * row_chunks + chunk) * kChunk<T>);
  });
}

// A 1x1 or channels-last weight is the matrix as it lies, which spares the call a launch.
template <class T>
bool is_filter_matrix(const GeneralParams& p) {
  const Filters& w = p.weight;
  int64_t dense = p.in_channels;
  for (int axis = kLastAxis; axis >= 0; dense *= p.axes[axis--].taps) {
    if (p.axes[axis].taps > 1 && w.strides[axis] != dense) return false;
  }
  return w.in_stride == 1 && p.in_channels % kChunk<T> == 0 && w.out_stride % kChunk<T> == 0 &&
         (p.filters() == 1 || w.out_stride > 0) &&
         (p.groups == 1 || w.group_stride == p.out_channels * w.out_stride) &&
         is_aligned(w.data, kChunkBytes);
}

template <class T>
FilterMatrix filter_matrix(const GeneralParams& given, const GeneralParams& p,
                           const PhaseGroup& phases, Context& context) {
  if (p.groups == given.groups && phases.count() == 1 && is_filter_matrix<T>(p)) {
    return {static_cast<const char*>(p.weight.data), p.weight.out_stride * int64_t{sizeof(T)}};
  }
  const Im2col<T> x{p};
  const int row_chunks = round_up(x.chunks, kSwizzleChunks);  // so that a step is one cache line
  const int64_t filters = p.filters(), count = filters * x.chunks;
  T* packed = context.scratch<T>(filters * row_chunks * kChunk<T>);
  launch(context, "pack_filters", pack_filters_kernel<T>, grid_for_items(count), given, x,
         OutputColumns(p, phases), PackOrder(x), packed, row_chunks, count);
  return {reinterpret_cast<const char*>(packed), int64_t{row_chunks} * kChunkBytes};
}

// ---- The im2col matrix ----

template <class T>
__global__ void CC_BOUNDS(kThreads, 4)
    store_im2col_kernel(CC_PARAM Im2col<T> x, CC_PARAM Divisor slabs, CC_PARAM Divisor groups) {
  const auto [rest, slab] = slabs.divide(blockIdx.x);
  const auto [pixel_tile, group] = groups.divide(rest);
  const int first_pixel = pixel_tile * kTileHeight, own_chunk = threadIdx.x % kSwizzleChunks;
  const int chunk = slab * kSwizzleChunks + own_chunk;
  admit_next_kernel();
  await_prior_kernels();
  const Panel<T, kTileHeight> panel{shared_memory<char>()};
  GatherLoader<T, false> loader(x, {group, first_pixel, slab * kSwizzleChunks});
  loader.fetch(0);
  loader.finish(panel.data);
  __syncthreads();
  if (chunk >= x.chunks) return;
#pragma unroll
  for (int i = 0; i < kThreadChunks; ++i) {
    const int row = threadIdx.x / kSwizzleChunks + i * (kThreads / kSwizzleChunks);
    if (first_pixel + row >= x.pixels) break;
    const int64_t index = (int64_t{first_pixel + row} * groups.value() + group) * x.chunks + chunk;
    Pack<T, kChunk<T>>::load(panel.at(row, own_chunk * kChunk<T>))
        .store(static_cast<T*>(x.p.y.data) + index * kChunk<T>);
  }
}

// Scratch memory with the pixels of the output.
template <class T>
Volume new_channels_last(const GeneralParams& p, int64_t channels, Context& context) {
  Volume volume{nullptr, channels, 1};
  for (int i = kLastAxis; i >= 0; --i) {
    volume.strides[i] = p.axes[i].out == 1 ? 0 : volume.batch_stride;
    volume.batch_stride *= p.axes[i].out;
  }
  volume.data = context.scratch<T>(p.batch * volume.batch_stride);
  return volume;
}

template <class T>
Volume store_im2col(GeneralParams p, Context& context) {
  const int chunks = Im2col<T>{p}.chunks;
  p.y = new_channels_last<T>(p, int64_t{p.groups} * chunks * kChunk<T>, context);
  const Divisor slabs(ceil_div(chunks, kSwizzleChunks));
  const auto too_large = [](auto& q, auto&) { return q.out_pixels() * q.batch > kMaxLength; };
  for_each_piece(p, {}, too_large, [&](const GeneralParams& piece, auto&) {
    const Im2col<T> x{piece};
    const int64_t blocks = int64_t{ceil_div(x.pixels, kTileHeight)} * p.groups * slabs.value();
    launch(context, "store_rows", store_im2col_kernel<T>,
           {blocks, kThreads, kTileHeight * kSwizzleBytes}, x, slabs, Divisor(p.groups));
  });
  return p.y;
}

// ---- Stacked rows ----

// A thread finds its chunk's sources once, and takes them through this many pixels of a row. As
// many neighbours take the pixels between.
constexpr int kStackedPixels = 8, kStackedSpan = kStackedPixels * kStackedPixels;

// `p.y` gets a pixel for each row of outputs and column of inputs, with (d, h, channel) inside.
template <class T>
__global__ void stack_rows_kernel(CC_PARAM GeneralParams p, CC_PARAM PixelGrid grid,
                                  CC_PARAM Divisor chunks, CC_PARAM Divisor channels,
                                  CC_PARAM Divisor filter_height, int count) {
  using Chunk = Pack<T, kChunk<T>>;
  admit_next_kernel();
  for_each_item(count, [&](int64_t item) {
    const auto [index, chunk] = chunks.divide(static_cast<int>(item));
    const Pixel at = grid.locate(index);
    const T* sources[kChunk<T>];
#pragma unroll
    for (int i = 0; i < kChunk<T>; ++i) {
      const auto [row, channel] = channels.divide(chunk * kChunk<T> + i);
      const auto [tap_d, tap_h] = filter_height.divide(row);
      const int d = p.axes[0].source(at.d, tap_d), h = p.axes[1].source(at.h, tap_h);
      const bool exists = tap_d < p.axes[0].taps && p.axes[0].holds(d) && p.axes[1].holds(h);
      sources[i] = exists ? p.x.at<T>(at.sample, channel, d, h, 0) : nullptr;
    }
    T* const target = p.y.at<T>(at.sample, chunk * kChunk<T>, at.d, at.h, 0);
    const int first = at.w / kStackedPixels * kStackedSpan + at.w % kStackedPixels;
    const int end = lesser(first + kStackedSpan, p.axes[kLastAxis].in);
#pragma unroll 2
    for (int w = first; w < end; w += kStackedPixels) {
      const int64_t offset = w * p.x.strides[kLastAxis];
      const Chunk pack = Chunk::gather(
          [&](int i) { return Pack<T, 1>::load_if(sources[i], sources[i] + offset)[0]; });
      pack.store(target + w * p.y.strides[kLastAxis]);
    }
  });
}

template <class T>
Volume store_stacked(GeneralParams p, Context& context) {
  const int chunks = static_cast<int>(stacked_channels(p)) / kChunk<T>;
  Axis& last = p.axes[kLastAxis];
  last.out = last.in;
  p.y = new_channels_last<T>(p, chunks * kChunk<T>, context);
  last.out = ceil_div(last.in, kStackedSpan) * kStackedPixels;  // the threads along a row
  const int count = static_cast<int>(p.batch * p.out_pixels() * chunks);
  launch(context, "stack_rows", stack_rows_kernel<T>, grid_for_items(count), p, PixelGrid(p),
         Divisor(chunks), Divisor(p.in_channels), Divisor(p.axes[1].taps), count);
  return p.y;
}

}  // namespace

// To a copy only the size of an element matters, so Half stands for bf16 too.

FilterMatrix filter_matrix(const GeneralParams& given, const GeneralParams& p,
                           const PhaseGroup& phases, Context& context) {
  return p.dtype == DType::kFloat ? filter_matrix<float>(given, p, phases, context)
                                  : filter_matrix<Half>(given, p, phases, context);
}

Volume store_im2col(const GeneralParams& p, Context& context) {
  return p.dtype == DType::kFloat ? store_im2col<float>(p, context)
                                  : store_im2col<Half>(p, context);
}

GeneralParams stack_rows(const GeneralParams& p, Context& context) {
  const auto store = p.dtype == DType::kFloat ? store_stacked<float> : store_stacked<Half>;
  // A filter is an image as large as itself, which leaves one row.
  GeneralParams as_images = p;
  as_images.batch = p.out_channels;
  as_images.x = {p.weight.data, p.weight.out_stride, p.weight.in_stride};
  for (int i = 0; i < kAxes; ++i) {
    as_images.x.strides[i] = p.weight.strides[i];
    as_images.axes[i] = {.in = p.axes[i].taps, .taps = p.axes[i].taps};
  }
  const Volume filters = store(as_images, context);

  GeneralParams q = pointwise_on(p, store(p, context), int(stacked_channels(p)), &Axis::out);
  q.axes[kLastAxis] = p.axes[kLastAxis];
  q.weight = {filters.data, 0, filters.batch_stride, 1, {0, 0, filters.strides[kLastAxis]}};
  return q;
}

}  // namespace causal_conv::gpu::gemm
