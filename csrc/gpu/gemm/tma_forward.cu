// The product of forward.cu on Hopper, where TMA finds the im2col matrix by itself:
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

#include "gpu/gemm/output_boxes.cuh"

namespace causal_conv::gpu::gemm {
namespace {

// The second operand, as a tensor of (channel, tap, filter), or of (filter, tap, channel) if it is
// transposed. A tap's index is `first_tap` and a step for each axis.
struct FilterBoxes {
  tma::Map map;
  bool transposed;
  int first_tap, tap_steps[kAxes];
};

// The input's gradient sums over the filters. It reads a 1x1 or channels-last weight as it lies,
// transposed and with its taps reversed.
template <class T>
std::optional<FilterBoxes> transposed_filters(const GeneralParams& p, const Context& context) {
  const Filters& w = p.weight;
  int64_t pitch = 0;
  for (int i = 0; i < kAxes; ++i) pitch = std::gcd(pitch, (p.axes[i].taps > 1) * w.strides[i]);
  if (sizeof(T) != 2 || p.groups != 1 || w.out_stride != 1 || w.in_stride <= 0 ||
      (pitch == 0 && p.taps() > 1) || (pitch | w.in_stride) % kChunk<T> != 0 ||
      !is_aligned(w.data, kChunkBytes)) {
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
  const FilterMatrix matrix = filter_matrix(p, p, phases, context);
  const tma::Tensor tensor{
      matrix.data,
      sizeof(T),
      3,
      {q.in_channels, q.taps(), p.filters()},
      {1, round_up(q.in_channels, kChunk<T>), matrix.row_bytes / int64_t{sizeof(T)}},
      rows,
      2};
  return {tma::describe(tensor, context),
          false,
          0,
          {q.axes[1].taps * q.axes[2].taps, q.axes[2].taps, 1}};
}

struct Tiles {
  Divisor across, groups;
  int count, height;
  int pixels, columns;   // the second are those of one group
  int a_bytes, b_bytes;  // of a box of each operand
  int runs, depth;       // of the product

  template <int kWidth>
  CC_DEVICE Place locate(int index, int& group) const {
    const auto [rest, tile] = across.divide(index);
    const auto by_group = groups.divide(rest);
    group = by_group.remainder;
    return {by_group.quotient * height, height, group * columns + tile * kWidth,
            lesser(kWidth, columns - tile * kWidth)};
  }
};

template <class T, int kWidth>
CC_DEVICE void load_tiles(Ring ring, const Boxes& x, const FilterBoxes& filters,
                          const Tiles& tiles) {
  const auto start = [&](int index) CC_INLINE_LAMBDA {
    int group;
    const Place place = tiles.locate<kWidth>(index, group);
    const int second = place.first_row + kBoxRows;
    const int a_boxes = x.planes && place.rows > kBoxRows && second < tiles.pixels ? 2 : 1;
    const int b_boxes = filters.transposed ? ceil_div(place.columns, kBoxRows) : 1;
    const Pixel upper = x.locate(place.first_row);
    return [=, &x, &filters, &tiles](int step, char* a, char* b, bool has_b,
                                     tma::Barrier& landed) CC_INLINE_LAMBDA {
      landed.arrive_expecting(a_boxes * tiles.a_bytes + (has_b ? 0 : b_boxes * tiles.b_bytes));
      const Tap tap = x.tap<T>(step);
      x.load(a, upper, group, tap, landed);
      if (a_boxes > 1) x.load(a + kBoxBytes, x.locate(second), group, tap, landed);
      if (has_b) return;
      const int which = filters.first_tap + tap.d * filters.tap_steps[0] +
                        tap.h * filters.tap_steps[1] + tap.w * filters.tap_steps[2];
#pragma unroll 1
      for (int i = 0; i < b_boxes; ++i) {
        const int column = place.first_column + i * kBoxRows;
        tma::load_tiled(b + i * kBoxBytes, filters.map, filters.transposed ? column : tap.channel,
                        which, filters.transposed ? tap.channel : column, landed);
      }
    };
  };
  ring.produce(tiles.count, [&](int) { return x.count; }, start);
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

    const bool by_boxes = sizeof(T) == 2 && y;
    int turn = 0;
#pragma unroll 1
    for (int index = blockIdx.x; index < tiles.count; index += gridDim.x) {
      int group;
      const Place place = tiles.locate<kWidth>(index, group);
      await_prior_kernels();
      const auto bias = output.fetch_bias(place);
      if (!by_boxes) output.template write_tables<kWidth>(place, ring.own_memory());

      Tile<T, kWidth, CC_WGMMA> tile{};
      const auto accumulate = [&](auto a, auto b) CC_INLINE_LAMBDA {
        ring.accumulate<T, a.value, b.value>(tile, tiles.runs, tiles.depth, [](const auto&) {});
      };
      constexpr std::false_type kPlain;
      constexpr std::bool_constant<sizeof(T) == 2> kTransposed;  // floats never are
      if (kTransposed.value && x.planes) {
        filters.transposed ? accumulate(kTransposed, kTransposed) : accumulate(kTransposed, kPlain);
      } else if (kTransposed.value && filters.transposed) {
        accumulate(kPlain, kTransposed);
      } else {
        accumulate(kPlain, kPlain);
      }
      if (index + int(gridDim.x) >= tiles.count) admit_next_kernel();
      output.add_bias(tile, bias, ring.own_memory(), [] { sync_consumers(); });
      by_boxes ? y.store<T>(tile, place, ring.own_memory(), turn)
               : output.store(tile, place, ring.own_memory(), [] { sync_consumers(); });
    }
    y.await();
  }
}

struct Shape {
  int height, width;
};

// The tile that takes the fewest cycles. A low one rests a warpgroup, to spread a small product
// over more multiprocessors. Every shape sums in the same order, so this may depend on the batch.
Shape choose_shape(int pixels, const GeneralParams& p, const Context& context) {
  const int count = multiprocessors(context);
  Shape best{};
  int64_t least = INT64_MAX;
  for (const int height : {kTileHeight, kBoxRows}) {
    for (int width = 32; width <= kWidestTile; width += lesser(width, 64)) {
      const int64_t tiles =
          int64_t{ceil_div(pixels, height)} * p.groups * ceil_div(p.out_channels, width);
      const int64_t cycles =
          step_cycles(tiles, lesser(height, pixels), width, p.out_channels, count);
      if (cycles < least) least = cycles, best = {height, width};
    }
  }
  return best;
}

template <class T>
bool launch_forward(const GeneralParams& p, const PhaseGroup& phases, Context& context) {
  const std::optional<Boxed> input = box_input(Im2col<T>{p}, phases.count() == 1, context);
  if (!input) return false;
  const GeneralParams& q = input->p;
  const int pixels = static_cast<int>(input->pixels());
  const int taps = static_cast<int>(q.taps());
  const bool whole_steps = q.in_channels % kTileDepth<T> == 0;
  const int steps = taps * ceil_div(q.in_channels, kTileDepth<T>);
  const auto [height, width] = choose_shape(pixels, p, context);
  const int across = ceil_div(p.out_channels, width);
  const int a_rows = input->planes ? kBoxRows : lesser(height, pixels),
            b_rows = lesser(width, p.out_channels);
  const FilterBoxes filters = filter_boxes<T>(p, *input, phases, b_rows, context);
  const Tiles tiles{Divisor(across),
                    Divisor(p.groups),
                    ceil_div(pixels, height) * p.groups * across,
                    height,
                    pixels,
                    p.out_channels,
                    a_rows * kSwizzleBytes,
                    filters.transposed ? kBoxBytes : b_rows * kSwizzleBytes,
                    whole_steps ? 1 : taps,
                    whole_steps ? steps * kTileDepth<T> : q.in_channels};
  GeneralParams written = q;
  if (input->planes) written.y.strides[kLastAxis] = 1;
  const OutputBoxes y(written, phases, pixels, width, context);
  const RingLayout layout({tiles.count, width, steps, ceil_div(lesser(height, pixels), kBoxRows),
                           round_up(width, filters.transposed ? kBoxRows : 1),
                           y ? OutputBoxes::kSharedBytes : kOutputBytes, across * p.groups},
                          context);

  dispatch_ring_width<32, 64>(width, [&](auto tile_width) {
    const auto name = kernel_name<T>("gemm", true, tile_width.value,
                                     input->planes ? "tma_planes" : "tma", context) +
                      (y ? "[boxes]" : "");
    launch(context, name.c_str(), tma_forward_kernel<T, tile_width.value>, layout.grid,
           {*input, a_rows, context}, filters, {written, phases, input->padded_width()}, y, tiles,
           layout);
  });
  return true;
}

}  // namespace

bool forward_by_tma(const GeneralParams& p, const PhaseGroup& phases, Context& context) {
  bool taken = false;
  dispatch_element(p.dtype,
                   [&]<class T>(Tag<T>) { taken = launch_forward<T>(p, phases, context); });
  return taken;
}

}  // namespace causal_conv::gpu::gemm
