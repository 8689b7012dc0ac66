// Dense and grouped convolution as an implicit GEMM, forward:
//
//   y[pixel, filter] = bias[filter] + sum_k im2col[pixel, k] * weight[filter, k]
//
// Grid:    one block for each tile of 128 pixels by 16 to 128 filters of one group. Blocks that
//          share pixels are adjacent, so `x` leaves memory once.
// Block:   multiplies along k in steps of 128 bytes, then adds the bias and stores the tile.
// Memory:  2 or 3 stages of both operands, which the output tile then reuses.
// Why:     it runs on tensor cores without ever storing the im2col matrix.
#include "core/general_formula.h"
#include "gpu/device/grid_stride.cuh"
#include "gpu/gemm/bundles.cuh"
#include "gpu/gemm/output.cuh"
#include "gpu/gemm/plan.cuh"

namespace causal_conv::gpu::gemm {
namespace {

// A 1x1 product is mostly loading and storing, which two blocks on a multiprocessor overlap.
constexpr int kPlanesWidth = 128;

// Filters on one input channel make a product once there are this many, with this many taps a row.
constexpr int kBankFilters = 16, kBankTaps = 8;

// The zeros between merged groups turn one group's NaN or Inf into NaN for the others. This finds
// the thread's sums that may have suffered, as a bit each.
template <class Sums>
CC_DEVICE uint32_t find_nans(const Sums& tile) {
  static_assert(Sums::kDown * Sums::kAcross * 4 <= 32, "a sum needs a bit of the mask");
  uint32_t found = 0;
#pragma unroll
  for (int i = 0; i < Sums::kDown * Sums::kAcross * 4; ++i) {
    const float sum = tile.sums[i / 4 / Sums::kAcross][i / 4 % Sums::kAcross][i % 4];
    found |= uint32_t{sum != sum} << i;
  }
  return found;
}

// Computes the `wanted` outputs again by the formula, each from its own group alone.
template <class Sums, class T>
CC_DEVICE void redo_outputs(const GeneralParams& given, const Im2col<T>& x, TileOrigin origin,
                            uint32_t wanted) {
#pragma unroll 1
  for (int i = 0; wanted != 0; ++i, wanted >>= 1) {
    const int row = origin.row + Sums::row(i / 4 / Sums::kAcross, i % 4);
    const int column = Sums::column(i / 4 % Sums::kAcross, i % 4);
    if (wanted % 2 == 0 || row >= x.pixels || column >= x.p.out_channels) continue;
    const auto at = x.grid.locate(row);
    const int filter = origin.group * x.p.out_channels + column;
    compute_output<Math, float>(given, at.sample, filter, at.d, at.h, at.w);
  }
}

// The zeros of a bundle do the same to its other rows.
template <class T>
__global__ void redo_nans_kernel(CC_PARAM GeneralParams p, CC_PARAM PixelGrid grid, int pixels) {
  admit_next_kernel();
  for_each_item(pixels, [&](int64_t pixel) {
    const Pixel at = grid.locate(static_cast<int>(pixel));
    for (int filter = 0; filter < p.out_channels; ++filter) {
      const float y = Math::widen(*p.y.at<T>(at.sample, filter, at.d, at.h, at.w));
      if (y != y) compute_output<Math, float>(p, at.sample, filter, at.d, at.h, at.w);
    }
  });
}

// `given` is the call as it came, and `x.p` is the call with its groups merged.
template <class T, int kWidth, class InputLoader>
__global__ void CC_BOUNDS(kThreads, (blocks_per_multiprocessor<T, InputLoader>(kWidth)))
    gemm_forward_kernel(CC_PARAM GeneralParams given, CC_PARAM Im2col<T> x,
                        CC_PARAM FilterMatrix filters, CC_PARAM Output<T> output,
                        CC_PARAM Divisor tiles, CC_PARAM Divisor groups, bool tensor_cores) {
  using Product = Pipeline<T, kWidth, InputLoader::kTransposed, false>;
  const GeneralParams& p = x.p;
  const auto [rest, across] = tiles.divide(blockIdx.x);
  const auto [pixel_tile, group] = groups.divide(rest);
  const Place place{pixel_tile * kTileHeight, kTileHeight, group * p.out_channels + across * kWidth,
                    lesser(kWidth, p.out_channels - across * kWidth)};

  // ---- Multiply ----
  await_prior_kernels();
  const TileOrigin origin{group, place.first_row, 0};
  InputLoader loader(x, origin);
  const auto bias = output.fetch_bias(place);
  // Eight lanes copy a filter's step. Beyond the matrix they write zeros.
  constexpr int kRowsAtOnce = kThreads / kSwizzleChunks;
  const int row = threadIdx.x / kSwizzleChunks, chunk = threadIdx.x % kSwizzleChunks;
  const char* own =
      filters.data + (place.first_column + row) * filters.row_bytes + chunk * kChunkBytes;
  const auto copy_filters = [&](int step, char* b) {
    const int rows_left = step * kSwizzleChunks + chunk < x.chunks ? place.columns - row : 0;
    const char* source = own + int64_t{step} * kSwizzleBytes;
    b += swizzled(row, chunk * kChunkBytes);
#pragma unroll
    for (int down = 0; down < kWidth; down += kRowsAtOnce) {
      if (kWidth < kRowsAtOnce && row >= kWidth) break;
      copy_async(b + down * kSwizzleBytes, source + down * filters.row_bytes, down < rows_left);
    }
  };
  typename Product::Sums tile{};
  Product::accumulate(tile, ceil_div(x.chunks, kSwizzleChunks), tensor_cores, loader, copy_filters,
                      [](const auto&) {});

  // ---- Store ----
  admit_next_kernel();
  static_assert(kOutputBytes <= 2 * Product::kStageBytes);
  __syncthreads();
  output.template write_tables<kWidth>(place, aligned_shared_memory());
  output.share_bias(bias, aligned_shared_memory(), [] { __syncthreads(); });
  output.add_bias(tile, aligned_shared_memory());
  output.store(tile, place, aligned_shared_memory(), [] { __syncthreads(); });

  // ---- Repair the NaNs that merged groups gave each other ----
  if constexpr (kWidth <= kWidestMerge) {
    if (given.groups == p.groups) return;
    redo_outputs<typename Product::Sums>(given, x, origin, find_nans(tile));
  }
}

// Halves the tile while at least half of the multiprocessors would have no block. Every width sums
// in the same order, so this choice may depend on the batch.
template <class T>
int choose_width(const Im2col<T>& x, const Context& context) {
  int width = tile_width_for<T>(x.p.out_channels);
  const int64_t rows = int64_t{ceil_div(x.pixels, kTileHeight)} * x.p.groups;
  while (width > 64 && 2 * rows * ceil_div(x.p.out_channels, width) <= multiprocessors(context)) {
    width /= 2;
  }
  return width;
}

template <class T>
void launch_forward(const GeneralParams& given, const GeneralParams& p, const PhaseGroup& phases,
                    Context& context) {
  const Im2col<T> x{p};
  const bool planes = p.groups == given.groups && p.out_channels > 16 && has_planes<T>(p);
  const int width = planes ? kPlanesWidth : choose_width(x, context);
  const int tiles = ceil_div(p.out_channels, width);
  const FilterMatrix filters = filter_matrix(given, p, phases, context);

  const bool tensor_cores = uses_tensor_cores(p, context);
  const int64_t blocks = int64_t{ceil_div(x.pixels, kTileHeight)} * p.groups * tiles;
  dispatch_value<16, 64, 128>(width, [&](auto tile_width) {
    constexpr int kWidth = tile_width.value;
    const auto run = [&]<class L>(Tag<L>, const char* loader) {
      const int shared_bytes = Pipeline<T, kWidth, L::kTransposed, false>::shared_bytes(context);
      launch(context, kernel_name<T>("gemm", tensor_cores, width, loader, context).c_str(),
             gemm_forward_kernel<T, kWidth, L>, {blocks, kThreads, shared_bytes}, given, x, filters,
             {p, phases, p.axes[kLastAxis].out}, Divisor(tiles), Divisor(p.groups), tensor_cores);
    };
    if constexpr (sizeof(T) == 2 && kWidth == kPlanesWidth) {
      if (planes) return run(Tag<PlaneLoader<T>>{}, "planes");
    }
    if (x.has_chunks()) return run(Tag<CopyLoader<T, false>>{}, "copy");
    run(Tag<GatherLoader<T, false>>{}, "gather");
  });
}

bool may_load_by_tma(const GeneralParams& p, const Context& context) {
  return merge_groups(p, context).groups == p.groups && uses_tensor_cores(p, context) &&
         tma::is_available(context);
}

int64_t input_copy_bytes(const GeneralParams& p, const PhaseGroup& phases) {
  const auto of = [&](const auto& x) { return copy_bytes(x, stacks_rows(x, phases)); };
  return p.dtype == DType::kFloat ? of(Im2col<float>{p}) : of(Im2col<Half>{p});
}

}  // namespace

Refusal Gemm::refuse(const GeneralParams& p, const GeneralGrads& g) {
  if (const Refusal refusal = refuse_extents(p, g)) return refusal;
  const Axis& last = p.axes[kLastAxis];
  const bool is_bank =
      p.out_channels >= kBankFilters && last.taps >= kBankTaps && last.dilation == 1;
  if (p.in_channels == 1 && !is_bank) return "one input channel a group";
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

bool Gemm::try_fused(const GeneralParams& p, const PhaseGroup& phases, const Epilogue& epilogue,
                     Context& context) {
  return may_load_by_tma(p, context) && input_copy_bytes(p, phases) <= kMaxCopyBytes &&
         forward_by_tma(p, phases, epilogue, context);
}

void Gemm::forward(const GeneralParams& whole, const PhaseGroup& phases, Context& context) {
  const bool by_tma = may_load_by_tma(whole, context);
  const auto bytes = [&](const GeneralParams& p) {
    return by_tma ? input_copy_bytes(p, phases) : 0;
  };
  for_each_slice({whole, phases}, context, bytes, [&](const Slice& slice) {
    dispatch_element(whole.dtype, [&]<class T>(Tag<T>) {
      const GeneralParams& p = slice.p;
      const Slice bundled = by_tma ? bundle_rows(slice, context) : slice;
      if (!by_tma || !forward_by_tma(bundled.p, bundled.phases, {}, context)) {
        launch_forward<T>(p, merge_groups(p, context), slice.phases, context);
      } else if (bundled.p.out_channels > p.out_channels) {
        const int pixels = static_cast<int>(p.out_pixels() * p.batch);
        launch(context, "redo_nans", redo_nans_kernel<T>, grid_for_items(pixels), p, PixelGrid(p),
               pixels);
      }
    });
  });
}

}  // namespace causal_conv::gpu::gemm
