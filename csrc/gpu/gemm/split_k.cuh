// The weight's gradient has too few tiles to fill a GPU, so its sum over the pixels is split into
// parts. Each leaves fp32 sums, and a second kernel adds those in a fixed order.
#pragma once

#include "gpu/gemm/boxes.cuh"

namespace causal_conv::gpu::gemm {

// The most waves of blocks to try. Retune it with the `general_backward` benchmark.
inline constexpr int kMaxWaves = 4;

struct SplitK {
  struct Wanted {
    void* in_place;  // dweight, if it lies as a part's sums do. A sum of one part then goes
                     // straight there
    bool bias;
  };

  // The first is (part, filter, column of the im2col matrix), and the second (part, slice, filter).
  float *sums, *bias_sums;
  void* in_place;
  Divisor column_tiles, filter_tiles, groups;
  int filters;  // of one group
  int count, steps, all_steps, columns;
  // The bias's gradient is the sum of dy. The blocks that read the same tile of dy each sum a
  // slice.
  int bias_slices;

  // `x` is the call with its groups merged.
  template <class T>
  SplitK(const Im2col<T>& x, int column_tiles, int width, int all_steps, int parts,
         const Wanted& wanted, Context& context)
      : column_tiles(column_tiles),
        filter_tiles(ceil_div(x.p.out_channels, width)),
        groups(x.p.groups),
        filters(x.p.out_channels),
        steps(ceil_div(all_steps, parts)),
        all_steps(all_steps),
        columns(x.chunks * kChunk<T>),
        bias_slices(wanted.bias ? lesser(column_tiles, kSwizzleChunks) : 0) {
    count = ceil_div(all_steps, steps);
    in_place = count == 1 ? wanted.in_place : nullptr;
    const int64_t rows = int64_t{count} * x.p.filters();
    sums = in_place ? nullptr : context.scratch<float>(rows * columns);
    bias_sums = wanted.bias ? context.scratch<float>(rows * bias_slices) : nullptr;
  }

  CC_INLINE int blocks() const {
    return count * groups.value() * filter_tiles.value() * column_tiles.value();
  }

  // One tile of one part.
  struct Item {
    int part, group, first_filter, column_tile, steps;
  };

  template <int kWidth>
  CC_DEVICE Item item(int index) const {
    const auto by_column = column_tiles.divide(index);
    const auto by_filter = filter_tiles.divide(by_column.quotient);
    const auto [part, group] = groups.divide(by_filter.quotient);
    return {part, group, by_filter.remainder * kWidth, by_column.remainder,
            lesser(steps, all_steps - part * steps)};
  }

  // A thread sums dy for one filter, over its block's slice of each step.
  template <int kWidth>
  CC_DEVICE bool sums_bias(const Item& at) const {
    return at.column_tile < bias_slices &&
           static_cast<int>(threadIdx.x) < lesser(filters - at.first_filter, kWidth);
  }

  template <class T, int kWidth, bool kTransposed>
  CC_DEVICE void add_to_bias(float& sum, const Item& at,
                             const Operand<T, kWidth, kTransposed>& dy) const {
    if (!sums_bias<kWidth>(at)) return;
#pragma unroll 1
    for (int chunk = at.column_tile; chunk < kSwizzleChunks; chunk += bias_slices) {
#pragma unroll
      for (int k = 0; k < kChunk<T>; k += 4) {
        const Floats<4> values = dy.quad(threadIdx.x, chunk * kChunk<T> + k);
        sum += (values[0] + values[1]) + (values[2] + values[3]);
      }
    }
  }

  template <int kWidth>
  CC_DEVICE void store_bias(float sum, const Item& at) const {
    if (!sums_bias<kWidth>(at)) return;
    const int64_t slice = int64_t{at.part} * bias_slices + at.column_tile;
    bias_sums[(slice * groups.value() + at.group) * filters + at.first_filter + threadIdx.x] = sum;
  }

  // `column_of(row)` is the column of the im2col matrix that a row of the tile holds, or -1.
  template <class T, class Sums, class ColumnOf>
  CC_DEVICE void store(const Sums& tile, const Item& at, ColumnOf column_of) const {
    const int filter = at.group * filters + at.first_filter, all = groups.value() * filters;
    const int own = Sums::column(0, 0), left = filters - at.first_filter - own;
    const auto store_as = [&]<class U>(const U* matrix) CC_INLINE_LAMBDA {
#pragma unroll
      for (int i = 0; i < 2 * Sums::kDown; ++i) {
        const int column = column_of(Sums::row(i / 2, i % 2 * 2));
        if (column < 0) continue;
        const U* first = matrix + (int64_t{at.part} * all + filter + own) * columns + column;
#pragma unroll
        for (int j = 0; j < 2 * Sums::kAcross; ++j) {
          const int across = j / 2 * 8 + j % 2;
          const auto sum = Pack<U, 1>::narrow({{tile.sums[i / 2][j / 2][i % 2 * 2 + j % 2]}});
          sum.store_if(across < left, offset_by(first, columns, across * sizeof(U)));
        }
      }
    };
    if (sizeof(T) == 2 && in_place) return store_as(static_cast<const T*>(in_place));
    store_as(in_place ? static_cast<const float*>(in_place) : sums);
  }
};

struct Parts {
  int count;
  int64_t cost;
};

// The cheapest count of parts on a GPU that runs `slots` blocks at a time. `cost_of(blocks, steps,
// is_added)` is that of so many blocks, with so many steps each, whose sums may have to be added.
template <class Cost>
Parts choose_parts(int64_t tiles, int steps, int slots, const SplitK::Wanted& wanted,
                   Cost cost_of) {
  Parts best{0, INT64_MAX};
  // It is one part, or as many as fill some count of waves.
  for (int waves = 0; waves <= kMaxWaves; ++waves) {
    const int count = static_cast<int>(clamp<int64_t>(waves * slots / tiles, 1, steps));
    const int64_t cost =
        cost_of(tiles * count, ceil_div(steps, count), count > 1 || !wanted.in_place);
    if (cost < best.cost) best = {count, cost};
  }
  return best;
}

// `x` and `dy` are both planes, or neither.
SplitK weight_gradient_by_tma(const GeneralParams& p, const Boxed& x, const Boxed& dy,
                              const SplitK::Wanted& wanted, Context& context);

}  // namespace causal_conv::gpu::gemm
