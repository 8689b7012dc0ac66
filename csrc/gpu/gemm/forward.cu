// Dense and grouped convolution as an implicit GEMM, forward:
//
//   y[pixel, filter] = bias[filter] + sum_k im2col[pixel, k] * weight[filter, k]
//
// Grid:    one block for each tile of 128 pixels by 16 to 256 filters of one group. Blocks that
//          share pixels are adjacent, so `x` leaves memory once.
// Block:   multiplies along k in steps of 128 bytes, then adds the bias and stores the tile.
// Memory:  2 to 4 stages of both operands, which the output tile then reuses.
// Why:     it runs on tensor cores without ever storing the im2col matrix.
#include <algorithm>

#include "core/general_formula.h"
#include "gpu/device/grid_stride.cuh"
#include "gpu/gemm/plan.cuh"

namespace causal_conv::gpu::gemm {
namespace {

// A 1x1 product is mostly loading and storing, which two blocks on a multiprocessor overlap.
constexpr int kPlanesWidth = 128;

// The second operand: a row for each filter, whose chunks match those of a row of im2col.
struct FilterMatrix {
  const char* data;
  int64_t row_bytes;
};

// Makes that matrix of a weight that does not lie so already. Each thread writes one chunk.
template <class T>
__global__ void pack_filters_kernel(CC_PARAM GeneralParams given, CC_PARAM Im2col<T> x, T* packed,
                                    int row_chunks, int64_t count) {
  const GeneralParams& p = x.p;
  for_each_item(count, [&](int64_t item) {
    const int index = static_cast<int>(item), taps = static_cast<int>(p.taps());
    const int filter = index / x.chunks, slot = index % x.chunks;
    // Neighbouring threads read neighbouring weights.
    const bool by_tap = p.weight.in_stride != 1;
    const int chunk = by_tap ? slot % taps * x.tap_chunks.value() + slot / taps : slot;
    const auto tap = x.tap(chunk);
    // Where groups are merged, a filter has weights for only some of the channels.
    const int first =
        tap.channel - filter % p.out_channels / given.out_channels * given.in_channels;
    const T* source = static_cast<const T*>(p.weight.data) +
                      p.weight.offset(filter / given.out_channels, filter % given.out_channels,
                                      first, tap.d, tap.h, tap.w);
    const auto pack = Pack<T, kChunk<T>>::gather([&](int c) {
      const bool exists = static_cast<unsigned>(first + c) < unsigned(given.in_channels);
      return Pack<T, 1>::load_if(exists, source + c * p.weight.in_stride)[0];
    });
    pack.store(packed + (int64_t{filter} * row_chunks + chunk) * kChunk<T>);
  });
}

// A 1x1 or channels-last weight is that matrix as it lies, which spares the call a launch.
template <class T>
bool is_filter_matrix(const GeneralParams& p) {
  const Filters& w = p.weight;
  int64_t dense = p.in_channels;
  for (int axis = kLastAxis; axis >= 0; dense *= p.axes[axis--].taps) {
    if (p.axes[axis].taps > 1 && w.strides[axis] != dense) return false;
  }
  return w.in_stride == 1 && p.in_channels % kChunk<T> == 0 && w.out_stride % kChunk<T> == 0 &&
         (p.groups == 1 || w.group_stride == p.out_channels * w.out_stride) &&
         is_aligned(w.data, kChunkBytes);
}

template <class T>
FilterMatrix filter_matrix(const GeneralParams& given, const Im2col<T>& x, Context& context) {
  if (x.p.groups == given.groups && is_filter_matrix<T>(given)) {
    return {static_cast<const char*>(given.weight.data),
            given.weight.out_stride * int64_t{sizeof(T)}};
  }
  const int row_chunks = round_up(x.chunks, kSwizzleChunks);  // so that a step is one cache line
  const int64_t filters = given.filters(), count = filters * x.chunks;
  T* packed = context.scratch<T>(filters * row_chunks * kChunk<T>);
  launch(context, "pack_filters", pack_filters_kernel<T>, grid_for_items(count), given, x, packed,
         row_chunks, count);
  return {reinterpret_cast<const char*>(packed), int64_t{row_chunks} * kChunkBytes};
}

// The part of `y` that a block writes, by way of shared memory so that it leaves coalesced.
template <class T, int kWidth>
struct OutputTile {
  const Im2col<T>& x;
  T* first_channel;
  int first_pixel, channels;

  template <class Product>
  CC_DEVICE void store_channels_last(const Product& product, bool vectorized) const {
    const Panel<T, kTileHeight> panel{Product::shared()};
    for_each_pair(product, [&](int row, int n, const Pack<T, 2>& pair) {
      pair.store(panel.at(row, Product::column(n, 0)));
    });
    __syncthreads();
    // A warp takes 16 pixels, and a lane finds the address of each.
    constexpr int kRowChunks = kWidth / kChunk<T>;
    const int top = threadIdx.x / kWarp * 16;
    const long long offset = x.offset_in(x.p.y, first_pixel + top + lane_index() % 16);
#pragma unroll 1
    for (int pass = 0; pass < 16 * kRowChunks / kWarp; ++pass) {
      const int i = pass * kWarp + lane_index();
      const int row = top + i / kRowChunks, column = i % kRowChunks * kChunk<T>;
      T* target = first_channel + shuffle(offset, i / kRowChunks) + column;
      if (first_pixel + row >= x.pixels || column >= channels) continue;
      const T* source = panel.at(row, column);
      if (vectorized) {
        Pack<T, kChunk<T>>::load(source).store(target);
      } else {
#pragma unroll 1
        for (int c = 0; c < lesser(kChunk<T>, channels - column); ++c) target[c] = source[c];
      }
    }
  }

  template <class Product>
  CC_DEVICE void store_channels_first(const Product& product, bool vectorized) const {
    const Panel<T, kWidth> panel{Product::shared()};
    for_each_pair(product, [&](int row, int n, const Pack<T, 2>& pair) {
      // The swizzle repeats from fragment to fragment.
      const int below = n * kAtomBytes / sizeof(T);
      panel.at(Product::column(0, 0), row)[below] = pair[0];
      panel.at(Product::column(0, 1), row)[below] = pair[1];
    });
    __syncthreads();
    vectorized ? store_planes<kChunk<T>>(panel) : store_planes<1>(panel);
  }

 private:
  template <class Product, class F>
  static CC_DEVICE void for_each_pair(const Product& product, F f) {
#pragma unroll
    for (int m = 0; m < Product::kDown; ++m) {
#pragma unroll
      for (int n = 0; n < Product::kAcross; ++n) {
        const FragmentC& c = product.sums[m][n];
        f(Product::row(m, 0), n, Pack<T, 2>::narrow({{c[0], c[1]}}));
        f(Product::row(m, 2), n, Pack<T, 2>::narrow({{c[2], c[3]}}));
      }
    }
  }

  template <int kPixels>
  CC_DEVICE void store_planes(const Panel<T, kWidth>& panel) const {
    constexpr int kPerPlane = kTileHeight / kPixels;
    const int pixel = threadIdx.x % kPerPlane * kPixels;
    if (first_pixel + pixel >= x.pixels) return;
    T* target = first_channel + x.offset_in(x.p.y, first_pixel + pixel);
#pragma unroll 4
    for (int c = threadIdx.x / kPerPlane; c < channels; c += kThreads / kPerPlane) {
      Pack<T, kPixels>::load(panel.at(c, pixel)).store(target + c * x.p.y.channel_stride);
    }
  }
};

// The zeros between merged groups turn one group's NaN or Inf into NaN for the others. This finds
// the thread's sums that may have suffered, as a bit each.
template <class Product>
CC_DEVICE uint32_t find_nans(const Product& product) {
  static_assert(Product::kDown * Product::kAcross * 4 <= 32, "a sum needs a bit of the mask");
  uint32_t found = 0;
#pragma unroll
  for (int i = 0; i < Product::kDown * Product::kAcross * 4; ++i) {
    const float sum = product.sums[i / 4 / Product::kAcross][i / 4 % Product::kAcross][i % 4];
    found |= uint32_t{sum != sum} << i;
  }
  return found;
}

// Computes the `wanted` outputs again by the formula, each from its own group alone.
template <class Product, class T>
CC_DEVICE void redo_outputs(const GeneralParams& given, const Im2col<T>& x, TileOrigin origin,
                            uint32_t wanted) {
#pragma unroll 1
  for (int i = 0; wanted != 0; ++i, wanted >>= 1) {
    const int row = origin.row + Product::row(i / 4 / Product::kAcross, i % 4);
    const int column = Product::column(i / 4 % Product::kAcross, i % 4);
    if (wanted % 2 == 0 || row >= x.pixels || column >= x.p.out_channels) continue;
    const auto at = x.pixel(row);
    const int filter = origin.group * x.p.out_channels + column;
    compute_output<Math, float>(given, at.sample, filter, at.d, at.h, at.w);
  }
}

// `given` is the call as it came, and `x.p` is the call with its groups merged.
template <class T, int kWidth, class InputLoader>
__global__ void CC_BOUNDS(kThreads, (blocks_per_multiprocessor<T, InputLoader>(kWidth)))
    gemm_forward_kernel(CC_PARAM GeneralParams given, CC_PARAM Im2col<T> x,
                        CC_PARAM FilterMatrix filters, CC_PARAM Divisor tiles,
                        CC_PARAM Divisor groups, bool tensor_cores, bool vectorized) {
  if constexpr (kWidth < kWidestTile || CC_WGMMA) {
    using Product = TileProduct<T, kWidth, InputLoader::kTransposed, false>;
    const GeneralParams& p = x.p;
    const auto [rest, tile] = tiles.divide(blockIdx.x);
    const auto [pixel_tile, group] = groups.divide(rest);
    const int first_pixel = pixel_tile * kTileHeight;
    const int first_filter = group * p.out_channels + tile * kWidth;
    const int own_filters = lesser(kWidth, p.out_channels - tile * kWidth);

    // ---- Multiply ----
    await_prior_kernels();
    const TileOrigin origin{group, first_pixel, 0};
    InputLoader loader(x, origin);
    Product product{};
    // A thread fetches one filter's bias now, so that the products hide the wait for it.
    static_assert(kWidth <= kThreads);
    const auto own_bias = Pack<T, 1>::load_if(
        p.bias && static_cast<int>(threadIdx.x) < own_filters,
        static_cast<const T*>(p.bias.data) + (first_filter + threadIdx.x) * p.bias.channel_stride);
    // Eight lanes copy a filter's step. Beyond the matrix they write zeros.
    constexpr int kRowsAtOnce = kThreads / kSwizzleChunks;
    const int row = threadIdx.x / kSwizzleChunks, chunk = threadIdx.x % kSwizzleChunks;
    const char* own = filters.data + (first_filter + row) * filters.row_bytes + chunk * kChunkBytes;
    const auto copy_filters = [&](int step, char* b) {
      const int rows_left = step * kSwizzleChunks + chunk < x.chunks ? own_filters - row : 0;
      const char* source = own + int64_t{step} * kSwizzleBytes;
      b += swizzled(row, chunk * kChunkBytes);
#pragma unroll
      for (int down = 0; down < kWidth; down += kRowsAtOnce) {
        if (kWidth < kRowsAtOnce && row >= kWidth) break;
        copy_async(b + down * kSwizzleBytes, source + down * filters.row_bytes, down < rows_left);
      }
    };
    product.accumulate(ceil_div(x.chunks, kSwizzleChunks), tensor_cores, loader, copy_filters,
                       [](const auto&) {});

    // ---- Add the bias, and store ----
    float* biases = reinterpret_cast<float*>(Product::shared());
    __syncthreads();
    biases[threadIdx.x] = own_bias.widen()[0];
    __syncthreads();
#pragma unroll
    for (int n = 0; n < Product::kAcross; ++n) {
      const auto bias = Pack<float, 2>::load(biases + Product::column(n, 0));
#pragma unroll
      for (auto& sums : product.sums)
        sums[n] = sums[n] + FragmentC{{bias[0], bias[1], bias[0], bias[1]}};
    }
    __syncthreads();
    const OutputTile<T, kWidth> output{x, p.y.at<T>(0, first_filter, 0, 0, 0), first_pixel,
                                       own_filters};
    p.y.channel_stride == 1 ? output.store_channels_last(product, vectorized)
                            : output.store_channels_first(product, vectorized);

    // ---- Repair the NaNs that merged groups gave each other ----
    if constexpr (kWidth <= kWidestMerge) {
      if (given.groups == p.groups) return;
      __syncthreads();
      redo_outputs<Product>(given, x, origin, find_nans(product));
    }
  }
}

// Whether each channel's pixels, as many as the output has, make aligned packs of `count`.
bool packs_planes(const GeneralParams& p, const Volume& volume, int count) {
  return has_pixel_pitch(p, volume, 1) && p.out_pixels() % count == 0 &&
         volume.batch_stride % count == 0 && volume.channel_stride % count == 0 &&
         is_aligned(volume.data, kChunkBytes);
}

// Halves the tile while at least half of the multiprocessors would have no block. Every width sums
// in the same order, so this choice may depend on the batch.
template <class T>
int choose_width(const Im2col<T>& x, const Context& context) {
  int width = tile_width_for<T>(x.p.out_channels, context);
  const int64_t rows = int64_t{ceil_div(x.pixels, kTileHeight)} * x.p.groups;
  while (width > 64 && 2 * rows * ceil_div(x.p.out_channels, width) <= multiprocessors(context)) {
    width /= 2;
  }
  return width;
}

template <class T>
void launch_forward(const GeneralParams& given, Context& context) {
  const GeneralParams p = merge_groups(given, context);
  const Im2col<T> x{p};
  const bool planes = sizeof(T) == 2 && p.groups == given.groups && p.out_channels > 16 &&
                      std::ranges::all_of(p.axes, &Axis::is_identity) &&
                      packs_planes(p, p.x, kChunk<T>);
  const int width = planes ? kPlanesWidth : choose_width(x, context);
  const int tiles = ceil_div(p.out_channels, width);
  const FilterMatrix filters = filter_matrix(given, x, context);

  const bool tensor_cores = uses_tensor_cores(p, context);
  const bool vectorized =
      p.y.channel_stride == 1 ? x.has_chunks(p.y, p.out_channels) : packs_planes(p, p.y, kChunk<T>);
  const int64_t blocks = int64_t{ceil_div(x.pixels, kTileHeight)} * p.groups * tiles;
  dispatch_tile_width<T>(width, [&](auto tile_width) {
    constexpr int kWidth = tile_width.value;
    const auto run = [&]<class L>(Tag<L>, const char* loader) {
      using Product = TileProduct<T, kWidth, L::kTransposed, false>;
      launch(context, Product::name("gemm", loader, tensor_cores, context).c_str(),
             gemm_forward_kernel<T, kWidth, L>, {blocks, kThreads, Product::shared_bytes(context)},
             given, x, filters, Divisor(tiles), Divisor(p.groups), tensor_cores, vectorized);
    };
    if constexpr (sizeof(T) == 2 && kWidth == kPlanesWidth) {
      if (planes) return run(Tag<PlaneLoader<T>>{}, "planes");
    }
    if (x.has_chunks(p.x, p.in_channels)) return run(Tag<CopyLoader<T, false>>{}, "copy");
    run(Tag<GatherLoader<T, false>>{}, "gather");
  });
}

}  // namespace

Refusal Gemm::refuse(const GeneralParams& p, const GeneralGrads& g) {
  if (const Refusal refusal = refuse_extents(p, g)) return refusal;
  if (p.in_channels == 1) return "one input channel a group";
  if (greater(p.x.channel_stride, g.dy.channel_stride) > INT32_MAX)
    return "channels this far apart";
  // The kernels count these in an int. Each is an upper bound over all tile widths and dtypes.
  constexpr int64_t kMaxFilterChunks = 1 << 28;
  const int64_t pixels = round_up(p.out_pixels() * p.batch, kTileHeight);
  const int64_t filters =
      p.groups * round_up(int64_t{p.out_channels}, p.out_channels > 16 ? 128 : 16);
  const int64_t chunks = round_up(p.taps() * ceil_div(int64_t{p.in_channels}, 4), 32);
  const int64_t blocks = pixels / kTileHeight * p.groups * ceil_div(int64_t{p.out_channels}, 32);
  if (chunks > kMaxFilterChunks / filters) return "a weight this large";
  const bool fits = pixels <= kMaxLength && blocks <= kMaxGridThreads / kThreads;
  return fits ? nullptr : "an output this large";
}

void Gemm::forward(const GeneralParams& p, Context& context) {
  dispatch_element(p.dtype, [&]<class T>(Tag<T>) { launch_forward<T>(p, context); });
}

}  // namespace causal_conv::gpu::gemm
