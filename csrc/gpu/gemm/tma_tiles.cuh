// What the two forward kernels on TMA share: their tiles, the choice of those, and their producers.
#pragma once

#include "gpu/gemm/output_boxes.cuh"

namespace causal_conv::gpu::gemm {

// The second operand, as a tensor of (channel, tap, filter), or of (filter, tap, channel) if it is
// transposed. A tap's index is `first_tap` and a step for each axis.
struct FilterBoxes {
  tma::Map map;
  bool transposed;
  int first_tap, tap_steps[kAxes];
};

// The filters of `p` as a matrix, whose columns divide into taps as those of `q` do.
template <class T>
FilterBoxes packed_filters(const GeneralParams& p, const GeneralParams& q, const PhaseGroup& phases,
                           int rows, Context& context) {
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

struct Shape {
  int height, width;
};

struct Tiles {
  Divisor across, groups;
  int count, height;
  int pixels, columns;     // the second are those of one group
  int a_bytes, b_bytes;    // of a box of each operand
  int steps, runs, depth;  // of the product

  // A step never goes on from one tap of `q` into the next.
  Tiles(const GeneralParams& q, int pixels, Shape shape, int a_rows, int b_rows)
      : across(ceil_div(q.out_channels, shape.width)),
        groups(q.groups),
        count(ceil_div(pixels, shape.height) * q.groups * across.value()),
        height(shape.height),
        pixels(pixels),
        columns(q.out_channels),
        a_bytes(a_rows * kSwizzleBytes),
        b_bytes(b_rows * kSwizzleBytes) {
    const int step_depth = kSwizzleBytes / size_of(q.dtype), taps = static_cast<int>(q.taps());
    steps = taps * ceil_div(q.in_channels, step_depth);
    runs = q.in_channels % step_depth == 0 ? 1 : taps;
    depth = taps / runs * q.in_channels;
  }

  RingWork work(int width, int b_rows, int own_bytes, int line_bytes = 0) const {
    const int a_boxes = ceil_div(lesser(height, pixels), kBoxRows);
    return {count,     width, steps, a_boxes, b_rows, own_bytes, across.value() * groups.value(),
            line_bytes};
  }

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

// The tile that takes the fewest cycles. A low one rests a warpgroup, to spread a small product
// over more multiprocessors. Every shape sums in the same order, so this may depend on the batch.
inline Shape choose_shape(int pixels, const GeneralParams& p, std::initializer_list<int> widths,
                          const Context& context) {
  const int count = multiprocessors(context);
  Shape best{};
  int64_t least = INT64_MAX;
  for (const int height : {kTileHeight, kBoxRows}) {
    for (const int width : widths) {
      if (width > kWidestTile) continue;
      const int64_t tiles =
          int64_t{ceil_div(pixels, height)} * p.groups * ceil_div(p.out_channels, width);
      const int64_t cycles =
          step_cycles(tiles, lesser(height, pixels), width, p.out_channels, count);
      if (cycles < least) least = cycles, best = {height, width};
    }
  }
  return best;
}

// Takes the call if it has an epilogue or floats, or if that kernel is the faster one.
bool forward_layer(const GeneralParams& p, const Boxed& input, const PhaseGroup& phases,
                   const Epilogue& epilogue, Context& context);

}  // namespace causal_conv::gpu::gemm
