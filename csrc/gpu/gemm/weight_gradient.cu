// The gradients of the weight and the bias, as an implicit GEMM with a deterministic split-K:
//
//   dweight[k, filter] = sum_pixel im2col[pixel, k] * dy[pixel, filter]
//
// Grid:    one block for each part of the pixels, and tile of 128 values of k by 16 to 128 filters.
// Block:   multiplies along its pixels in steps of 128 bytes, and stores its sums in fp32. A second
//          kernel adds the parts in order.
// Memory:  2 or 3 stages of both operands.
// Why:     a weight has too few tiles to fill a GPU, and atomics would not repeat bit for bit.

#include <utility>

#include "gpu/device/grid_stride.cuh"
#include "gpu/gemm/plan.cuh"
#include "gpu/gemm/slices.cuh"
#include "gpu/gemm/split_k.cuh"

namespace causal_conv::gpu::gemm {
namespace {

// A block's sums take as long to store, and to add to the other parts', as this many steps. Retune
// them with the `general_backward` benchmark. They change the last bits of the result.
constexpr int kStoreSteps = 4, kAddSteps = 8;

template <class T, int kWidth, class InputLoader>
__global__ void CC_BOUNDS(kThreads, (blocks_per_multiprocessor<T, InputLoader>(kWidth)))
    gemm_weight_gradient_kernel(CC_PARAM Im2col<T> x, const T* dy, int64_t pitch,
                                CC_PARAM SplitK split, bool tensor_cores) {
  using Product = Pipeline<T, kWidth, true, true>;
  const SplitK::Item at = split.item<kWidth>(blockIdx.x);
  const int first_pixel = at.part * split.steps * kTileDepth<T>;

  // ---- Set up the loads ----
  await_prior_kernels();
  InputLoader loader(x, {at.group, first_pixel, at.column_tile * (kTileHeight / kChunk<T>)});
  constexpr int kRowChunks = kWidth / kChunk<T>, kRowStep = kThreads / kRowChunks;
  const int own_row = threadIdx.x / kRowChunks, own_column = threadIdx.x % kRowChunks * kChunk<T>;
  const int filter = at.first_filter + own_column;
  const T* source = dy + at.group * round_up(split.filters, kChunk<T>) + filter;
  const int pixels = filter < split.filters ? x.pixels : 0;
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

  // ---- Multiply, sum dy while it is in shared memory, and store ----
  float bias_sum = 0;
  typename Product::Sums tile{};
  Product::accumulate(tile, at.steps, tensor_cores, loader, copy_dy,
                      [&](const auto& b) { split.add_to_bias(bias_sum, at, b); });
  split.store_bias<kWidth>(bias_sum, at);
  split.store<T>(tile, at, [&](int row) {
    const int column = at.column_tile * kTileHeight + row;
    return column < split.columns ? column : -1;
  });
}

template <class T>
SplitK launch_product(const Im2col<T>& x, const Volume& dy, int64_t pitch,
                      const SplitK::Wanted& wanted, Context& context) {
  const GeneralParams& p = x.p;
  const int width = tile_width_for<T>(p.out_channels), steps = ceil_div(x.pixels, kTileDepth<T>);
  const int column_tiles = ceil_div(x.chunks * kChunk<T>, kTileHeight);
  const int64_t tiles = int64_t{column_tiles} * ceil_div(p.out_channels, width) * p.groups;
  const int resident = x.has_chunks() ? blocks_per_multiprocessor<T, CopyLoader<T, true>>(width)
                                      : blocks_per_multiprocessor<T, GatherLoader<T, true>>(width);
  const int slots = multiprocessors(context) * resident;
  const Parts parts =
      choose_parts(tiles, steps, slots, wanted, [&](int64_t blocks, int of_part, bool is_added) {
        return ceil_div(blocks, slots) * (of_part + kStoreSteps + is_added * kAddSteps);
      });
  const SplitK split(x, column_tiles, width, steps, parts.count, wanted, context);

  const bool tensor_cores = uses_tensor_cores(p, context);
  dispatch_value<16, 64, 128>(width, [&](auto tile_width) {
    const auto run = [&]<class L>(Tag<L>, const char* loader) {
      const auto name =
          kernel_name<T>("gemm_weight_gradient", tensor_cores, width, loader, context);
      const int shared_bytes = Pipeline<T, tile_width.value, true, true>::shared_bytes(context);
      launch(context, name.c_str(), gemm_weight_gradient_kernel<T, tile_width.value, L>,
             {split.blocks(), kThreads, shared_bytes}, x, static_cast<const T*>(dy.data), pitch,
             split, tensor_cores);
    };
    x.has_chunks() ? run(Tag<CopyLoader<T, true>>{}, "copy")
                   : run(Tag<GatherLoader<T, true>>{}, "gather");
  });
  return split;
}

// ---- Adding the parts ----

// Numbers the packs of dweight in the order of its memory, and then the elements of dbias. A pack
// is `kPack` channels of one tap.
struct Gradients {
  View dweight, dbias;
  Divisor of_filter, inner, width;  // a filter's packs, and those along its inner and last axes
  Divisor merged_filters, given_filters;
  bool channels_last;
  int in_channels, packs, count;
};

// The fp32 sums of the slices so far, for a call in slices. They are numbered as packs are.
struct Carry {
  static constexpr int kMaxPack = 4;

  float* sums = nullptr;
  bool is_first = true;
};

// `1 << lane_bits` adjacent lanes share a pack, and take its parts in turn.
template <class T, int kPack>
__global__ void reduce_split_k_kernel(CC_PARAM Im2col<T> x, CC_PARAM Gradients g,
                                      CC_PARAM SplitK split, Carry carry, int lane_bits,
                                      int64_t threads) {
  admit_next_kernel();
  for_each_item(threads, [&](int64_t thread) {
    const int index = static_cast<int>(thread >> lane_bits), lanes = 1 << lane_bits;
    const int lane = static_cast<int>(thread) & (lanes - 1);
    Floats<kPack> sum{};
    T* target = nullptr;
    if (index < g.packs) {
      const auto [filter, pack] = g.of_filter.divide(index);
      const auto [slow, fast] = g.inner.divide(pack);
      const int tap = g.channels_last ? slow : fast,
                channel = (g.channels_last ? fast : slow) * kPack;
      const auto [row, w] = g.width.divide(tap);
      // Merged groups also leave sums for each other's channels.
      const int group = g.given_filters.divide(g.merged_filters.divide(filter).remainder).quotient;
      const float* first = split.sums + int64_t{filter} * split.columns +
                           x.index_of(row, w, group * g.in_channels + channel);
      const int64_t stride = int64_t{x.p.filters()} * split.columns;
#pragma unroll 4
      for (int part = lane; part < split.count; part += lanes) {
        sum = sum + Pack<float, kPack>::load(first + part * stride).widen();
      }
      target = element<T>(g.dweight, channel, filter, tap);
    } else if (index < g.count) {
#pragma unroll 4
      for (int slice = lane; slice < split.count * split.bias_slices; slice += lanes) {
        sum[0] += split.bias_sums[int64_t{slice} * x.p.filters() + index - g.packs];
      }
      target = element<T>(g.dbias, 0, index - g.packs);
    }
    for (int other = 1; other < lanes; other *= 2) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) sum[i] += shuffle_xor(sum[i], other);
    }
    if (lane != 0 || !target) return;
    if (carry.sums) {
      float* own = carry.sums + int64_t{index} * kPack;
      sum = sum + Pack<float, kPack>::load_if(!carry.is_first, own).widen();
      Pack<float, kPack>::narrow(sum).store(own);
    }
    const auto result = Pack<T, kPack>::narrow(sum);
    if (index < g.packs && g.dweight.batch_stride == 1) return result.store(target);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (i == 0 || index < g.packs) target[i * g.dweight.batch_stride] = result[i];
    }
  });
}

template <class T>
void reduce(const GeneralParams& given, const Im2col<T>& x, const GeneralGrads& g,
            const SplitK& split, const Carry& carry, Context& context) {
  const int pack = given.in_channels % Carry::kMaxPack == 0 && !x.folded ? Carry::kMaxPack : 1;
  const int taps = static_cast<int>(given.taps()), of_tap = given.in_channels / pack;
  const int packs = split.in_place ? 0 : given.filters() * taps * of_tap;
  const bool channels_last = g.dweight.time_stride != 1;
  const Gradients gradients{g.dweight,
                            g.dbias,
                            Divisor(of_tap * taps),
                            Divisor(channels_last ? of_tap : taps),
                            Divisor(given.axes[kLastAxis].taps),
                            Divisor(x.p.out_channels),
                            Divisor(given.out_channels),
                            channels_last,
                            given.in_channels,
                            packs,
                            packs + (g.dbias ? given.filters() : 0)};
  // A small weight has many parts, and too few packs to keep the loads of a GPU in flight.
  constexpr int kThreadsPerMultiprocessor = 1024, kMinParts = 4;
  const int wanted = multiprocessors(context) * kThreadsPerMultiprocessor / greater(packs, 1);
  int lane_bits = 0;
  while (2 << lane_bits <= lesser(lesser(wanted, split.count / kMinParts), kWarp)) ++lane_bits;
  const int64_t threads = round_up(int64_t{gradients.count} << lane_bits, kItemThreads);
  launch(context, "reduce_weight_gradient",
         pack > 1 ? reduce_split_k_kernel<T, Carry::kMaxPack> : reduce_split_k_kernel<T, 1>,
         grid_for_items(threads), x, gradients, split, carry, lane_bits, threads);
}

// Whether dy is a matrix with a row for each pixel, and whole chunks for each group.
template <class T>
bool is_matrix(const GeneralParams& p, const Volume& dy) {
  return p.out_channels % kChunk<T> == 0 && dy.channel_stride == 1 &&
         has_pixel_pitch(p, dy, p.filters()) && is_aligned(dy.data, kChunkBytes) &&
         (p.batch == 1 || dy.batch_stride == p.out_pixels() * p.filters());
}

template <class T>
Volume backward(const GeneralParams& given, const GeneralGrads& g, const Carry& carry,
                Context& context) {
  const Im2col<T> x{merge_groups(given, context)};
  GeneralParams of_dy = pointwise_on(x.p, g.dy, x.p.out_channels, &Axis::out);
  const bool lies_as_sums = !carry.sums && x.p.groups == given.groups &&
                            given.in_channels % kChunk<T> == 0 &&
                            (given.taps() == 1 || g.dweight.time_stride != 1);
  const SplitK::Wanted wanted{lies_as_sums ? g.dweight.data : nullptr, static_cast<bool>(g.dbias)};
  const bool by_tma = sizeof(T) == 2 && tma::is_available(context);
  if (by_tma) {
    const auto x_planes = as_planes<T>(x.p), dy_planes = as_planes<T>(of_dy);
    if (x_planes && dy_planes) {
      if (!g.dweight) return g.dy;
      reduce(given, x, g, weight_gradient_by_tma(x.p, *x_planes, *dy_planes, wanted, context),
             carry, context);
      return g.dy;
    }
  }

  of_dy.in_channels = round_up(x.p.out_channels, kChunk<T>);
  const int64_t pitch = int64_t{x.p.groups} * of_dy.in_channels;
  if (!is_matrix<T>(x.p, g.dy)) {
    of_dy.x = store_im2col(pointwise_on(x.p, g.dy, x.p.out_channels, &Axis::out), context);
  }
  if (g.dweight) {
    const auto boxed = by_tma ? box_input(x, false, context) : std::nullopt;
    reduce(given, x, g,
           boxed ? weight_gradient_by_tma(x.p, *boxed, {of_dy}, wanted, context)
                 : launch_product(x, of_dy.x, pitch, wanted, context),
           carry, context);
  }
  return pitch == x.p.filters() && has_int_strides(of_dy.x) ? of_dy.x : g.dy;
}

template <class T>
Volume backward_in_slices(GeneralParams whole, const GeneralGrads& g, Context& context) {
  const auto bytes = [&](const GeneralParams& given) -> int64_t {
    const Im2col<T> x{merge_groups(given, context)};
    const GeneralParams of_dy = pointwise_on(x.p, given.y, x.p.out_channels, &Axis::out);
    const bool by_tma = sizeof(T) == 2 && tma::is_available(context);
    if (by_tma && as_planes<T>(x.p) && as_planes<T>(of_dy)) return 0;
    const int64_t row_bytes = x.p.groups * round_up(x.p.out_channels, kChunk<T>) * sizeof(T);
    return (is_matrix<T>(x.p, given.y) ? 0 : given.batch * given.out_pixels() * row_bytes) +
           (by_tma && g.dweight ? copy_bytes(x, false) : 0);
  };
  const GeneralParams given = whole;
  whole.y = g.dy;
  if (bytes(whole) <= kMaxCopyBytes) return backward<T>(given, g, {}, context);
  if (!g.dweight) return g.dy;
  const int64_t weights = whole.taps() * whole.in_channels;
  Carry carry{context.scratch<float>((weights + Carry::kMaxPack) * whole.filters())};
  for_each_slice({whole, {}}, context, bytes, [&](Slice slice) {
    const Volume dy = std::exchange(slice.p.y, {});
    backward<T>(slice.p, {dy, {}, g.dweight, g.dbias}, carry, context);
    carry.is_first = false;
  });
  return g.dy;
}

}  // namespace

Volume Gemm::backward(const GeneralParams& p, const GeneralGrads& g, Context& context) {
  Volume dy;
  dispatch_element(p.dtype, [&]<class T>(Tag<T>) { dy = backward_in_slices<T>(p, g, context); });
  return dy;
}

}  // namespace causal_conv::gpu::gemm
