// The product of tma_forward.cu for the layers of VAEs and codecs: many pixels, and few channels.
//
//   y[pixel, filter] = activation(bias + sum_k im2col[pixel, k] * weight[filter, k] + residual)
//
// Grid:    as in tma_forward.cu, with tiles of 96 and 160 filters too.
// Block:   one warp may load lines (lines.cuh), and the others then load only the filters. Each of
//          the eight that multiply stores its own rows (epilogue.cuh).
// Memory:  a ring of stages, possibly one of lines, and one or two slabs.
// Why:     L2 cannot feed a narrow tile a box for each tap. It is a kernel of its own because a
//          small or thin product pays for every instruction between two tiles.
#include "gpu/gemm/epilogue.cuh"
#include "gpu/gemm/lines.cuh"
#include "gpu/gemm/tma_tiles.cuh"

namespace causal_conv::gpu::gemm {
namespace {

constexpr int kWidestOnLines = 160;  // a wider tile keeps the tensor cores busy on a box a tap
constexpr int kLeastStages = 3;      // beside the lines
// Two warpgroups that store at the same time leave the tensor cores idle. So where tiles are short,
// the second starts this many cycles late, and stays behind.
constexpr int kLagCycles = 1500;

// One warp loads the lines, and the others the steps of the filters that meet each.
template <class T, int kWidth>
CC_DEVICE void load_lines(Ring ring, const Boxes& x, const FilterBoxes& filters, const Tiles& tiles,
                          const LineWalk& walk, const Divisor& line_steps) {
  const auto start_lines = [&](int index) CC_INLINE_LAMBDA {
    int group;
    const Pixel first = x.locate(tiles.locate<kWidth>(index, group).first_row);
    return [&, first, group](int line, char* a, tma::Barrier& landed) CC_INLINE_LAMBDA {
      landed.arrive_expecting(walk.slabs * tiles.a_bytes);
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
    return [&, column](int step, char*, char* b, bool has_b, auto& landed) CC_INLINE_LAMBDA {
      landed.arrive_expecting(has_b ? 0 : tiles.b_bytes);
      const auto [line, within] = line_steps.divide(step);
      if (!has_b) tma::load_tiled(b, filters.map, within * kTileDepth<T>, line, column, landed);
    };
  };
  ring.produce(tiles.count, [&](int) { return tiles.steps; }, start_steps);
}

[[maybe_unused]] CC_DEVICE void idle([[maybe_unused]] int cycles) {
#if CC_WGMMA
  for (const long long start = clock64(); clock64() - start < cycles;) {
  }
#endif
}

template <class T, int kWidth>
__global__ void CC_BOUNDS(kRingThreads, ring_blocks_per_multiprocessor(kWidth))
    tma_layer_kernel(CC_PARAM Boxes x, CC_PARAM FilterBoxes filters, CC_PARAM WarpBoxes y,
                     CC_PARAM Output<T> output, CC_PARAM Tiles tiles, CC_PARAM RingLayout layout,
                     CC_PARAM Divisor line_steps, int lag, CC_PARAM LineWalk walk) {
  if constexpr (CC_TMA) {
    if (threadIdx.x == kThreads) tma::prefetch(x.map), tma::prefetch(filters.map);
    Ring ring(layout);
    const bool on_lines = kWidth <= kWidestOnLines && walk;
    // The widest tile's sums leave too few of an even share of registers for its epilogue.
    constexpr bool kMovesRegisters = CC_WGMMA && kWidth == 256;
    if (!ring.consumes()) {
      if constexpr (kMovesRegisters) warpgroup::keep_registers<56>();
      return on_lines ? load_lines<T, kWidth>(ring, x, filters, tiles, walk, line_steps)
                      : load_tiles<T, kWidth>(ring, x, filters, tiles);
    }

    if constexpr (kMovesRegisters) warpgroup::claim_registers<224>();
    char* const shared = ring.own_memory();
    const auto sync = [] { sync_consumers(); };
    int turn = 0, shared_columns = -1;
    await_prior_kernels();
#pragma unroll 1
    for (int index = blockIdx.x; index < tiles.count; index += gridDim.x) {
      int group;
      const Place place = tiles.locate<kWidth>(index, group);
      // A block mostly keeps its columns. Its warps then meet at no barrier.
      if (place.first_column != shared_columns) {
        shared_columns = place.first_column;
        output.share_bias(output.fetch_bias(place), shared, sync);
        y.share_snake<T>(place, output.own_channel(place), shared, sync);
      }
      WarpRows<T, kWidth> rows(y, place, ring.warp());
      if (!y) output.template write_tables<kWidth>(place, shared);

      Tile<T, kWidth, true> tile{};
      on_lines
          ? ring.accumulate<T>(tile, walk)
          : ring.accumulate<T, false, false>(tile, tiles.runs, tiles.depth, [](const auto&) {});
      if (index + int(gridDim.x) >= tiles.count) admit_next_kernel();
      if (index == int(blockIdx.x) && threadIdx.x >= kThreads / 2) idle(lag);
      output.add_bias(tile, shared);
      y ? rows.store(tile, shared, turn) : output.store(tile, place, shared, sync);
    }
    y.await();
  }
}

// Whether lines save clearly more in loads than their dropped rows cost.
bool lines_pay(const GeneralParams& p, const GeneralParams& lines, const LineWalk& walk, int width,
               const Context& context) {
  // When all multiprocessors load at once, L2 takes this long over a box of pixels, a third longer
  // if those straddle its lines, and this long over a filter's step.
  constexpr int kBoxCycles = 435, kFilterCycles = 2;
  constexpr int kStoreCycles = 20;  // more for a column of planes, which then leave without TMA
  const bool straddles = p.in_channels * size_of(p.dtype) % kSwizzleBytes != 0;
  const int taps = p.axes[kLastAxis].taps, box = kBoxCycles + straddles * kBoxCycles / 3;
  const auto cycles = [&](const GeneralParams& q, int boxes, int storing) {
    const int loading =
        walk.slabs * (boxes * box + taps * lesser(width, p.out_channels) * kFilterCycles);
    const int64_t of_line = greater(walk.instructions * width, loading);
    const int64_t tiles =
        ceil_div(Boxed{q}.pixels(), kTileHeight) * p.groups * ceil_div(p.out_channels, width);
    return ceil_div(tiles, multiprocessors(context)) * (walk.lines * of_line + storing);
  };
  const int storing = p.y.channel_stride == 1 ? 0 : width * kStoreCycles;
  return cycles(lines, 1, storing) * 6 / 5 < cycles(p, taps, 0);
}

template <class T>
bool launch_layer(const GeneralParams& p, const Boxed& input, const PhaseGroup& phases,
                  const Epilogue& epilogue, Context& context) {
  // ---- The tile ----
  const GeneralParams& q = input.p;
  const int pixels = static_cast<int>(input.pixels());
  Shape shape = choose_shape(pixels, p, {32, 64, 96, 128, 160, 192, 256}, context);
  const bool is_matrix = has_matrix_output(q, phases);
  if (is_matrix && !WarpBoxes::fits(p, shape.width)) {
    shape = choose_shape(pixels, p, {64, 128, 192, 256}, context);
  }
  const int width = shape.width, b_rows = lesser(width, p.out_channels);
  Tiles tiles(q, pixels, shape, lesser(shape.height, pixels), b_rows);
  const bool is_large =
      shape.height == kTileHeight && tiles.count >= kLeastWaves * multiprocessors(context);
  const bool is_optional = !epilogue && sizeof(T) == 2;
  if (is_optional && (!is_large || input.planes)) return false;

  // ---- A box for each tap, or a line for each row of taps ----
  Boxed x{as_lines(q, is_matrix ? kWarpRows : p.y.channel_stride == 1 ? 1 : kChunk<T>)};
  // Two taps save too little for the phases of a gradient, which TMA cannot store.
  const bool has_taps = q.axes[kLastAxis].taps > (is_matrix ? 1 : 2);
  LineWalk walk =
      is_large && has_taps && width <= kWidestOnLines ? walk_lines<T>(q, x.p) : LineWalk{};
  // The filters' steps run on through the taps of a line, as if those were more channels.
  GeneralParams stepped = x.p;
  const auto layout_of = [&](const Tiles& t, int slabs) {
    const int own_bytes = is_matrix ? WarpBoxes::shared_bytes(slabs, epilogue) : kOutputBytes;
    return RingLayout(t.work(width, width, own_bytes, walk.slabs * walk.slab_bytes()), context);
  };
  // A second slab's room is better spent on stages where a tile has several lines, since its store
  // is then too short to matter, or where those stages can keep the weight.
  const auto slabs_for = [&](const Tiles& t) {
    const bool then_keeps = walk && layout_of(t, 1).keeps_b && !layout_of(t, 2).keeps_b;
    return walk.lines > 1 || then_keeps ? 1 : 2;
  };
  if (walk) {
    stepped.in_channels *= q.axes[kLastAxis].taps;
    const Tiles on_lines(stepped, static_cast<int>(x.pixels()), shape, walk.pixels, b_rows);
    const bool fits =
        layout_of(on_lines, slabs_for(on_lines)).stages >= lesser(on_lines.steps, kLeastStages);
    if (fits && lines_pay(q, x.p, walk, width, context)) {
      tiles = on_lines;
    } else {
      walk = {};
    }
  }
  if (!walk) {
    // The other kernel cannot store phases by TMA.
    if (is_optional && !(is_matrix && phases.count() > 1)) return false;
    x = input;
    stepped = q;
  }

  const int slabs = slabs_for(tiles);
  const FilterBoxes filters = packed_filters<T>(p, stepped, phases, b_rows, context);
  const WarpBoxes y =
      is_matrix ? WarpBoxes(q, x.padded_width(), slabs, epilogue, context) : WarpBoxes();
  const RingLayout layout = layout_of(tiles, slabs);
  const int lag = is_large && is_matrix && walk.lines == 1 ? kLagCycles : 0;
  dispatch_ring_width<32, 64, 96, 128, 160, 192, 256>(width, [&](auto tile_width) {
    const auto name =
        kernel_name<T>("gemm", true, tile_width.value, walk ? "tma_lines" : "tma", context) +
        (epilogue ? "[epilogue]"
         : y      ? "[boxes]"
                  : "");
    launch(context, name.c_str(), tma_layer_kernel<T, tile_width.value>, layout.grid,
           {x, tiles.a_bytes / kSwizzleBytes, context}, filters, y, {q, phases, x.padded_width()},
           tiles, layout, Divisor(tiles.steps / greater(walk.lines, 1)), lag, walk);
  });
  return true;
}

}  // namespace

bool forward_layer(const GeneralParams& p, const Boxed& input, const PhaseGroup& phases,
                   const Epilogue& epilogue, Context& context) {
  bool taken = false;
  dispatch_element(p.dtype, [&]<class T>(Tag<T>) {
    taken = launch_layer<T>(p, input, phases, epilogue, context);
  });
  return taken;
}

}  // namespace causal_conv::gpu::gemm
