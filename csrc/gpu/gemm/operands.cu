// The copies that put a product's operands in order.
//
// Grid:    for the filters, one thread for each chunk. For the im2col matrix, one block for each
//          128 pixels by 128 bytes.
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
#pragma unroll
    for (int i = 0; i < kAxes; ++i) source += phase[i] * columns.phases.axes[i].weight_stride;
    const int64_t stride = x.folded ? p.weight.strides[kLastAxis] : p.weight.in_stride;
    const auto pack = Pack<T, kChunk<T>>::gather([&](int c) {
      const bool exists = unsigned(channel + c * !x.folded) < unsigned(given.in_channels) &&
                          tap.w + c * x.folded < p.axes[kLastAxis].taps;
      return Pack<T, 1>::load_if(exists, source + c * stride)[0];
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

template <class T>
Volume store_im2col(GeneralParams p, Context& context) {
  const int chunks = Im2col<T>{p}.chunks;
  p.y = {nullptr, int64_t{p.groups} * chunks * kChunk<T>, 1};
  for (int i = kLastAxis; i >= 0; --i) {
    p.y.strides[i] = p.axes[i].out == 1 ? 0 : p.y.batch_stride;
    p.y.batch_stride *= p.axes[i].out;
  }
  p.y.data = context.scratch<T>(p.batch * p.y.batch_stride);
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

}  // namespace causal_conv::gpu::gemm
