// The 16-bit product of forward.cu on Hopper, where TMA finds the im2col matrix by itself:
//
//   y[pixel, filter] = bias[filter] + sum_k im2col[pixel, k] * weight[filter, k]
//
// Grid:    one or two blocks for each multiprocessor. They take tiles of 128 pixels by 32 to 256
//          filters in turn, and neighbouring blocks share pixels.
// Block:   four warps load the steps in turn, up to 16 ahead. Two warpgroups multiply and store.
// Memory:  a ring of stages, and one or two slabs through which the tile leaves.
// Why:     threads that compute addresses cannot keep wgmma busy, and a block that ends with its
//          tile loads nothing while it stores.
#include <numeric>

#include "gpu/gemm/tma_tiles.cuh"

namespace causal_conv::gpu::gemm {
namespace {

// The input's gradient sums over the filters. It reads a 1x1 or channels-last weight as it lies,
// transposed and with its taps reversed.
template <class T>
std::optional<FilterBoxes> transposed_filters(const GeneralParams& p, const Context& context) {
  const Filters& w = p.weight;
  int64_t pitch = 0;
  for (int i = 0; i < kAxes; ++i) pitch = std::gcd(pitch, (p.axes[i].taps > 1) * w.strides[i]);
  if (p.groups != 1 || w.out_stride != 1 || w.in_stride <= 0 || (pitch == 0 && p.taps() > 1) ||
      (pitch | w.in_stride) % kChunk<T> != 0 || !is_aligned(w.data, kChunkBytes)) {
    return {};
  }
  FilterBoxes boxes{{}, true, 0, {}};
  int64_t taps = 1;
  for (int i = 0; i < kAxes; ++i) {
    const int64_t step = p.axes[i].taps > 1 ? w.strides[i] / pitch : 0;
    const int64_t reach = std::abs(step) * (p.axes[i].taps - 1);
    if ((taps += reach) > kMaxLength) return {};
    boxes.tap_steps[i] = int(step), boxes.first_tap += step < 0 ? int(reach) : 0;
  }
  const T* lowest = static_cast<const T*>(w.data) - boxes.first_tap * pitch;
  boxes.map = tma::describe({lowest,
                             sizeof(T),
                             3,
                             {p.out_channels, taps, p.in_channels},
                             {1, pitch, w.in_stride},
                             kBoxRows,
                             2},
                            context);
  return boxes;
}

template <class T>
FilterBoxes filter_boxes(const GeneralParams& p, const Boxed& input, const PhaseGroup& phases,
                         int rows, Context& context) {
  const GeneralParams& q = input.p;
  if (phases.count() == 1 && q.taps() == p.taps()) {
    if (const auto boxes = transposed_filters<T>(p, context)) return *boxes;
  }
  return packed_filters<T>(p, q, phases, rows, context);
}

template <class T, int kWidth>
__global__ void CC_BOUNDS(kRingThreads, ring_blocks_per_multiprocessor(kWidth))
    tma_forward_kernel(CC_PARAM Boxes x, CC_PARAM FilterBoxes filters, CC_PARAM Output<T> output,
                       CC_PARAM OutputBoxes y, CC_PARAM Tiles tiles, CC_PARAM RingLayout layout) {
  if constexpr (CC_TMA) {
    if (threadIdx.x == kThreads) tma::prefetch(x.map), tma::prefetch(filters.map);
    if (threadIdx.x == kThreads + kWarp) y.prefetch();
    Ring ring(layout);
    if (!ring.consumes()) return load_tiles<T, kWidth>(ring, x, filters, tiles);

    int turn = 0;
#pragma unroll 1
    for (int index = blockIdx.x; index < tiles.count; index += gridDim.x) {
      int group;
      const Place place = tiles.locate<kWidth>(index, group);
      await_prior_kernels();
      const auto bias = output.fetch_bias(place);
      if (!y) output.template write_tables<kWidth>(place, ring.own_memory());

      Tile<T, kWidth, true> tile{};
      const auto accumulate = [&](auto a, auto b) CC_INLINE_LAMBDA {
        ring.accumulate<T, a.value, b.value>(tile, tiles.runs, tiles.depth, [](const auto&) {});
      };
      constexpr std::false_type kPlain;
      constexpr std::true_type kTransposed;
      if (x.planes) {
        filters.transposed ? accumulate(kTransposed, kTransposed) : accumulate(kTransposed, kPlain);
      } else {
        filters.transposed ? accumulate(kPlain, kTransposed) : accumulate(kPlain, kPlain);
      }
      if (index + int(gridDim.x) >= tiles.count) admit_next_kernel();
      output.share_bias(bias, ring.own_memory(), [] { sync_consumers(); });
      output.add_bias(tile, ring.own_memory());
      y ? y.store<T>(tile, place, ring.own_memory(), turn)
        : output.store(tile, place, ring.own_memory(), [] { sync_consumers(); });
    }
    y.await();
  }
}

template <class T>
void launch_forward(const GeneralParams& p, const Boxed& input, const PhaseGroup& phases,
                    Context& context) {
  const GeneralParams& q = input.p;
  const int pixels = static_cast<int>(input.pixels());
  const Shape shape = choose_shape(pixels, p, {32, 64, 128, 192, 256}, context);
  const int width = shape.width, b_rows = lesser(width, p.out_channels);
  const int a_rows = input.planes ? kBoxRows : lesser(shape.height, pixels);
  const FilterBoxes filters = filter_boxes<T>(p, input, phases, b_rows, context);
  const Tiles tiles(q, pixels, shape, a_rows, filters.transposed ? kBoxRows : b_rows);
  GeneralParams written = q;
  if (input.planes) written.y.strides[kLastAxis] = 1;
  const OutputBoxes y(written, phases, pixels, width, context);
  const RingLayout layout(tiles.work(width, round_up(width, filters.transposed ? kBoxRows : 1),
                                     y ? OutputBoxes::kSharedBytes : kOutputBytes),
                          context);

  dispatch_ring_width<32, 64, 128, 192, 256>(width, [&](auto tile_width) {
    const auto name = kernel_name<T>("gemm", true, tile_width.value,
                                     input.planes ? "tma_planes" : "tma", context) +
                      (y ? "[boxes]" : "");
    launch(context, name.c_str(), tma_forward_kernel<T, tile_width.value>, layout.grid,
           {input, a_rows, context}, filters, {written, phases, input.padded_width()}, y, tiles,
           layout);
  });
}

}  // namespace

bool forward_by_tma(const GeneralParams& p, const PhaseGroup& phases, const Epilogue& epilogue,
                    Context& context) {
  if (epilogue && !has_matrix_output(p, phases)) return false;
  bool taken = false;
  dispatch_element(p.dtype, [&]<class T>(Tag<T>) {
    const GeneralParams q = stacks_rows(Im2col<T>{p}, phases) ? stack_rows(p, context) : p;
    const bool may_be_planes = phases.count() == 1 && !epilogue;
    const std::optional<Boxed> input = box_input(Im2col<T>{q}, may_be_planes, context);
    taken = input.has_value();
    if (!taken || forward_layer(q, *input, phases, epilogue, context)) return;
    if constexpr (sizeof(T) == 2) launch_forward<T>(q, *input, phases, context);
  });
  return taken;
}

}  // namespace causal_conv::gpu::gemm
