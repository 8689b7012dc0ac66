// The product of forward.cu on Hopper, where TMA finds the im2col matrix by itself:
//
//   y[pixel, filter] = bias[filter] + sum_k im2col[pixel, k] * weight[filter, k]
//
// Grid:    one or two blocks for each multiprocessor. They take tiles of 128 pixels by 32 to 256
//          filters in turn, and neighbouring blocks share pixels.
// Block:   four warps load the steps in turn, up to 16 ahead. Two warpgroups multiply and store.
// Memory:  a ring of stages, possibly one of lines, and one or two slabs through which the tile
// leaves. Why:     threads that compute addresses cannot keep wgmma busy, and a block that ends
// with its
//          tile loads nothing while it stores.
#include <numeric>

#include "gpu/gemm/lines.cuh"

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

// `q` is the call as the steps divide it.
template <class T>
FilterBoxes filter_boxes(const GeneralParams& p, const GeneralParams& q, const PhaseGroup& phases,
                         int rows, Context& context) {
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
  Divisor line_steps;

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

// One warp loads the lines, and the others the steps of the filters that meet each.
template <class T, int kWidth>
CC_DEVICE void load_lines(Ring ring, const Boxes& x, const FilterBoxes& filters, const Tiles& tiles,
                          const LineWalk& walk) {
  const auto start_lines = [&](int index) CC_INLINE_LAMBDA {
    int group;
    const Pixel first = x.locate(tiles.locate<kWidth>(index, group).first_row);
    return [=, &x, &walk](int line, char* a, tma::Barrier& landed) CC_INLINE_LAMBDA {
      landed.arrive_expecting(walk.slabs * walk.pixels * kSwizzleBytes);
#pragma unroll 1
      for (int slab = 0; slab < walk.slabs; ++slab, a += walk.slab_bytes()) {
        x.load(a, first, group, x.tap<T>(line * walk.slabs + slab), landed);
      }
    };
  };
  if (ring.produces_lines()) return ring.produce_lines(tiles.count, walk.lines, start_lines);

  const auto start_steps = [&](int index) CC_INLINE_LAMBDA {
    int group;
    const int column = tiles.locate<kWidth>(index, group).first_column;
    return [=, &filters, &tiles](int step, char*, char* b, bool has_b, tma::Barrier& landed)
               CC_INLINE_LAMBDA {
                 landed.arrive_expecting(has_b ? 0 : tiles.b_bytes);
                 const auto [line, within] = tiles.line_steps.divide(step);
                 if (!has_b)
                   tma::load_tiled(b, filters.map, within * kTileDepth<T>, line, column, landed);
               };
  };
  ring.produce(tiles.count, [&](int) { return walk.lines * walk.steps(); }, start_steps);
}

// Wider tiles keep the tensor cores busy on a box a tap.
constexpr int kWidestOnLines = 192;
constexpr int kLeastStages = 3;  // beside the lines

template <class T, int kWidth>
CC_DEVICE void multiply(Ring& ring, Tile<T, kWidth, true>& tile, const Boxes& x,
                        const FilterBoxes& filters, const Tiles& tiles, const LineWalk& walk) {
  const auto accumulate = [&](auto a, auto b) CC_INLINE_LAMBDA {
    ring.accumulate<T, a.value, b.value>(tile, tiles.runs, tiles.depth, [](const auto&) {});
  };
  constexpr std::false_type kPlain;
  constexpr std::bool_constant<sizeof(T) == 2> kTransposed;  // floats never are
  if (kWidth <= kWidestOnLines && walk) {
    ring.accumulate<T>(tile, walk);
  } else if (kTransposed.value && x.planes) {
    filters.transposed ? accumulate(kTransposed, kTransposed) : accumulate(kTransposed, kPlain);
  } else if (kTransposed.value && filters.transposed) {
    accumulate(kPlain, kTransposed);
  } else {
    accumulate(kPlain, kPlain);
  }
}

template <class T, int kWidth>
__global__ void CC_BOUNDS(kRingThreads, ring_blocks_per_multiprocessor(kWidth))
    tma_forward_kernel(CC_PARAM Boxes x, CC_PARAM FilterBoxes filters, CC_PARAM OutputBoxes y,
                       CC_PARAM Output<T> output, CC_PARAM Epilogue epilogue, CC_PARAM Tiles tiles,
                       CC_PARAM RingLayout layout, CC_PARAM LineWalk walk) {
  if constexpr (CC_TMA) {
    if (threadIdx.x == kThreads) tma::prefetch(x.map), tma::prefetch(filters.map);
    if (threadIdx.x == kThreads + kWarp) y.prefetch();
    Ring ring(layout);
    // The widest tile's sums leave too few of an even share of registers for its epilogue.
    constexpr bool kMovesRegisters = CC_WGMMA && kWidth == 256;
    if (!ring.consumes()) {
      if constexpr (kMovesRegisters) warpgroup::keep_registers<56>();
      return kWidth <= kWidestOnLines && walk ? load_lines<T, kWidth>(ring, x, filters, tiles, walk)
                                              : load_tiles<T, kWidth>(ring, x, filters, tiles);
    }

    if constexpr (kMovesRegisters) warpgroup::claim_registers<224>();
    char* const shared = ring.own_memory();
    float* const snake = reinterpret_cast<float*>(shared + y.shared_bytes());
    int turn = 0, shared_columns = -1;
#pragma unroll 1
    for (int index = blockIdx.x; index < tiles.count; index += gridDim.x) {
      int group;
      const Place place = tiles.locate<kWidth>(index, group);
      await_prior_kernels();
      const auto bias = output.fetch_bias(place);
      SlabEpilogue<T, kWidth> fused;
      if (epilogue.to_residual) fused.start(epilogue, y.own_rows<T>(place));
      if (!y) output.template write_tables<kWidth>(place, shared);

      Tile<T, kWidth, true> tile{};
      multiply(ring, tile, x, filters, tiles, walk);
      if (index + int(gridDim.x) >= tiles.count) admit_next_kernel();

      // A block mostly keeps its columns. Its warps then need no barrier, and may drift apart.
      if (place.first_column != shared_columns) {
        shared_columns = place.first_column;
        sync_consumers();
        output.share_bias(bias, shared);
        share_snake(epilogue, place, snake);
        sync_consumers();
      }
      output.add_bias(tile, shared);
      const auto finish = [&](char* slab, int first) CC_INLINE_LAMBDA {
        if (epilogue) fused.apply(epilogue, y.own_rows<T>(place), first, {slab}, snake);
      };
      y ? y.store<T>(tile, place, shared, turn, finish)
        : output.store(tile, place, shared, [] { sync_consumers(); });
    }
    y.await();
  }
}

struct Shape {
  int height, width;
};

// The tile that takes the fewest cycles. A low one rests a warpgroup, to spread a small product
// over more multiprocessors. Every shape sums in the same order, so this may depend on the batch.
Shape choose_shape(int pixels, const GeneralParams& p, bool needs_boxes, const Context& context) {
  constexpr int kLongProduct = 4096;
  const int count = multiprocessors(context);
  Shape best{};
  int64_t least = INT64_MAX;
  for (const int height : {kTileHeight, kBoxRows}) {
    for (const int width : {32, 64, 96, 128, 160, 192, 256}) {
      // Boxes cannot store some widths side by side, and a thin product needs them.
      const bool is_odd = width > kBoxRows && !OutputBoxes::fits_tiles(p, width);
      if (width > kWidestTile || (is_odd && p.taps() * p.in_channels < kLongProduct)) continue;
      if (needs_boxes && !OutputBoxes::fits_tiles(p, width)) continue;
      const int64_t tiles =
          int64_t{ceil_div(pixels, height)} * p.groups * ceil_div(p.out_channels, width);
      const int64_t cycles =
          step_cycles(tiles, lesser(height, pixels), width, p.out_channels, count);
      if (cycles < least) least = cycles, best = {height, width};
    }
  }
  return best;
}

// Whether lines save more in loads than their dropped rows cost.
bool lines_pay(const GeneralParams& p, const LineWalk& walk, int width, const Context& context) {
  constexpr int kSlabCycles = 600;  // that a multiprocessor waits for L2 when all load at once
  constexpr int kStoreCycles = 20;  // for a column that leaves without TMA, as padded planes do
  const auto cycles = [&](const GeneralParams& q, int slabs_loaded, int storing) {
    const int64_t tiles =
        ceil_div(Boxed{q}.pixels(), kTileHeight) * p.groups * ceil_div(p.out_channels, width);
    const int64_t of_line = greater(walk.instructions * width, slabs_loaded * kSlabCycles);
    return ceil_div(tiles, multiprocessors(context)) * (walk.lines * of_line + storing);
  };
  const bool has_padded_planes = p.y.channel_stride != 1 && p.axes[0].out * p.axes[1].out > 1;
  return cycles(as_lines(p), walk.slabs, has_padded_planes * width * kStoreCycles) <
         cycles(p, walk.slabs * p.axes[kLastAxis].taps, 0);
}

template <class T>
void launch_forward(const GeneralParams& p, const Boxed& input, const PhaseGroup& phases,
                    const Epilogue& epilogue, Context& context) {
  const GeneralParams& q = input.p;
  const auto [height, width] =
      choose_shape(static_cast<int>(input.pixels()), p, bool(epilogue), context);
  const int across = ceil_div(p.out_channels, width);
  const auto tiles_of = [&, height = height](const Boxed& x) {
    return static_cast<int>(ceil_div(x.pixels(), height)) * p.groups * across;
  };

  // ---- A box for each tap, or a line for each row of taps ----
  LineWalk walk =
      height == kTileHeight && width <= kWidestOnLines ? walk_lines<T>(input) : LineWalk{};
  const auto work_on = [&, height = height, width = width](const Boxed& x, int steps, int b_rows,
                                                           int own_bytes) {
    const int a_boxes = ceil_div(int(lesser<int64_t>(height, x.pixels())), kBoxRows);
    return RingWork{tiles_of(x),
                    width,
                    steps,
                    a_boxes,
                    b_rows,
                    own_bytes,
                    across * p.groups,
                    walk.slabs * walk.slab_bytes()};
  };
  const bool has_snake = epilogue.activation.kind == Nonlinearity::kSnake;
  // Behind several lines a tile's store is too short to matter, and a second slab's room is not.
  const auto slabs = [&] { return walk.lines > 1 ? 1 : 2; };
  const auto boxes_bytes = [&] {
    return OutputBoxes::shared_bytes(slabs()) + has_snake * kSnakeBytes;
  };
  if (walk) {
    const RingWork work = work_on({as_lines(q)}, walk.lines * walk.steps(), width,
                                  greater(boxes_bytes(), kOutputBytes));
    const bool fits = RingLayout(work, context).stages >= lesser(work.steps, kLeastStages);
    if (!fits || !lines_pay(q, walk, width, context)) walk = {};
  }
  const Boxed x = walk ? Boxed{as_lines(q)} : input;
  // The filters' steps run on through the taps of a line, as if those were more channels.
  GeneralParams stepped = x.p;
  if (walk) stepped.in_channels *= q.axes[kLastAxis].taps;

  const int pixels = static_cast<int>(x.pixels()), taps = static_cast<int>(stepped.taps());
  const bool whole_steps = stepped.in_channels % kTileDepth<T> == 0;
  const int steps = taps * ceil_div(stepped.in_channels, kTileDepth<T>);
  const int a_rows = walk ? walk.pixels : x.planes ? kBoxRows : lesser(height, pixels);
  const int b_rows = lesser(width, p.out_channels);
  const FilterBoxes filters = filter_boxes<T>(p, stepped, phases, b_rows, context);
  const Tiles tiles{Divisor(across),
                    Divisor(p.groups),
                    tiles_of(x),
                    height,
                    pixels,
                    p.out_channels,
                    a_rows * kSwizzleBytes,
                    filters.transposed ? kBoxBytes : b_rows * kSwizzleBytes,
                    whole_steps ? 1 : taps,
                    whole_steps ? steps * kTileDepth<T> : stepped.in_channels,
                    Divisor(greater(walk.steps(), 1))};

  // ---- The output ----
  GeneralParams written = q;
  if (x.planes) written.y.strides[kLastAxis] = 1;
  const OutputBoxes y(written, phases, x.padded_width(), width, slabs(), bool(epilogue), context);
  const RingLayout layout(work_on(x, steps, round_up(width, filters.transposed ? kBoxRows : 1),
                                  y ? boxes_bytes() : kOutputBytes),
                          context);

  dispatch_ring_width<32, 64, 96, 128, 160, 192, 256>(width, [&](auto tile_width) {
    const char* loader = walk ? "tma_lines" : x.planes ? "tma_planes" : "tma";
    const char* way_out = epilogue ? "[epilogue]" : y ? "[boxes]" : "";
    const auto name = kernel_name<T>("gemm", true, tile_width.value, loader, context) + way_out;
    launch(context, name.c_str(), tma_forward_kernel<T, tile_width.value>, layout.grid,
           {x, a_rows, context}, filters, y, {written, phases, x.padded_width()}, epilogue, tiles,
           layout, walk);
  });
}

}  // namespace

bool forward_by_tma(const GeneralParams& p, const PhaseGroup& phases, const Epilogue& epilogue,
                    Context& context) {
  bool taken = false;
  dispatch_element(p.dtype, [&]<class T>(Tag<T>) {
    if (epilogue && !OutputBoxes::is_channels_last(p, phases)) return;
    const GeneralParams q = stacks_rows(Im2col<T>{p}, phases) ? stack_rows(p, context) : p;
    const bool may_be_planes = phases.count() == 1 && !epilogue;
    const std::optional<Boxed> input = box_input(Im2col<T>{q}, may_be_planes, context);
    if ((taken = input.has_value())) launch_forward<T>(q, *input, phases, epilogue, context);
  });
  return taken;
}

}  // namespace causal_conv::gpu::gemm
