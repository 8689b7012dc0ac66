// One warp's arithmetic on one row of a tile, on tensor cores.
//
// The row is cut into 8 segments, which are the columns of a product. The filter is its banded
// left side: step `s` holds tap `16 * s + k - m` at (m, k). Walking along the segments uses each
// fragment of the row for several blocks of outputs.
#pragma once

#include "gpu/device/mma.cuh"
#include "gpu/wide/timeline.cuh"

namespace causal_conv::gpu::wide {

template <class Team>
struct TensorCore {
  using E = typename Team::E;
  static constexpr int kSegment = Team::kTokens / 8, kBlocks = kSegment / 16;

  struct Results {
    FragmentC blocks[kBlocks];
  };

  // ---- The filter, as a table of words: entry `i` has taps `i - 16` and `i - 15` ----

  static CC_INLINE constexpr int steps(int taps) { return ceil_div(taps + 15, 16); }  // 2 or more
  static CC_INLINE int table_words(int taps) { return 16 * steps(taps) + 16; }
  // The positions read beyond a tile's own.
  static CC_INLINE int reach(int taps) { return 16 * (steps(taps) - 1); }

  static constexpr int kTableLead = 16;

  // Enters tap `index - kTableLead`, which is zero outside the filter.
  static CC_DEVICE void set(uint32_t* table, int index, E tap) {
    E* halves = reinterpret_cast<E*>(table + index);
    halves[0] = tap;
    if (index > 0) halves[-1] = tap;
  }

  static CC_DEVICE float tap(const uint32_t* table, int index) {
    return Math::widen(*reinterpret_cast<const E*>(table + kTableLead + index));
  }

  // ---- result[t] = bias + sum_k tap[k] * window[t + k] ----

  static CC_DEVICE Results start(float bias) {
    Results z;
#pragma unroll
    for (FragmentC& block : z.blocks) block = splat<4>(bias);
    return z;
  }

  static CC_DEVICE void add(Results& z, const E* window, const uint32_t* table, int taps) {
    constexpr int kMaxSteps = steps(kMaxWideTaps);
    FragmentB inputs[kBlocks + kMaxSteps];
    const auto load_two = [&](int block) CC_INLINE_LAMBDA {
      const auto m = load_matrices<4>(matrix_rows(window, 2 * block));
      inputs[block] = {m.words[0], m.words[1]}, inputs[block + 1] = {m.words[2], m.words[3]};
    };
#pragma unroll
    for (int i = 0; i < kBlocks; i += 2) load_two(i);

    const uint32_t* diagonal = table + kTableLead + lane_index() % 4 * 2 - lane_index() / 4;
    uint32_t lower = diagonal[-8];
    const auto multiply = [&](int step) CC_INLINE_LAMBDA {
      const uint32_t middle = diagonal[16 * step], upper = diagonal[16 * step + 8];
      const FragmentA band{middle, lower, upper, middle};
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) mma<E>(z.blocks[i], band, inputs[step + i]);
      lower = upper;
    };
    // Unrolled to the widest filter, so that every address is a constant and no fragment moves.
    multiply(0);
#pragma unroll
    for (int step = 1; step < kMaxSteps; step += 2) {
      load_two(kBlocks + step - 1);
      multiply(step);
      if (step + 1 >= lesser(steps(taps), kMaxSteps)) break;
      multiply(step + 1);
      if (step + 2 >= steps(taps)) break;
    }
  }

  // Not finite, in some lane, if any input is not: one spoils a whole column of its block.
  static CC_DEVICE float witness(const Results& z) {
    float sum = z.blocks[0][0] + z.blocks[0][1];
#pragma unroll
    for (int i = 1; i < kBlocks; ++i) sum += z.blocks[i][0] + z.blocks[i][1];
    return sum;
  }

  static CC_DEVICE void store(const Results& z, float* row) {
    row += Team::template slot<float>(kSegment * segment(lane_index() % 4 * 2)) + lane_index() / 4;
#pragma unroll
    for (int i = 0; i < 4 * kBlocks; ++i) {
      row[Team::template slot<float>(kSegment * segment(i % 2) + i / 2 * 8)] =
          z.blocks[i / 4][i % 4];
    }
  }

  // ---- sum[k] += sum_t inputs[t] * window[t + k], for up to `kMaxTaps` taps ----

  // The products of all window offsets `j` with all input offsets `m < 8`, summed over a row's
  // groups of 8. Tap `k` is the diagonal `j - m == k`, which is added up once, at the end.
  template <int kMaxTaps>
  class Correlation {
    static constexpr int kTiles = ceil_div(kMaxTaps + 7, 16), kGroups = kSegment / 8;

   public:
    CC_DEVICE void add(const E* window, const E* inputs, int taps) {
      uint32_t u[kGroups]{}, w[kGroups + 2 * kTiles + 4]{};
      const auto load_four = [](uint32_t* to, const E* row, int group) {
        const auto m = load_matrices<4, true>(matrix_rows(row, group));
#pragma unroll
        for (int i = 0; i < 4; ++i) to[group + i] = m.words[i];
      };
      const auto four = [&](int first) {
        return FragmentA{w[first], w[first + 1], w[first + 2], w[first + 3]};
      };
      const uint32_t ones = std::is_same_v<E, Half> ? 0x3c003c00 : 0x3f803f80;
      FragmentC totals{};
#pragma unroll
      for (int group = 0; group < kGroups; group += 4) {
        load_four(u, inputs, group);
        load_four(w, window, group);
        mma<E>(totals, four(group), {ones, ones});
      }
      total_ += totals[0] + totals[2];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        if (16 * tile >= taps + 7) break;
        if (tile % 2 == 0) load_four(w, window, kGroups + 2 * tile);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          // The halves of the inner axis are the segments at this group, and two groups on.
          if (group % 4 < 2) mma<E>(tiles_[tile], four(group + 2 * tile), {u[group], u[group + 2]});
        }
      }
    }

    // Calls `keep(tap, sum)` in one lane for each tap, and for some beyond the last.
    template <class Keep>
    CC_DEVICE void finish(int taps, Keep keep) const {
      const int j = lane_index() / 4, pair = lane_index() % 4;
#pragma unroll
      for (int half = 0; half < 2 * kTiles; ++half) {
        if (8 * half >= taps) break;
        const int next = lesser(half + 1, 2 * kTiles - 1);
        float sum = 0;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int m = 2 * pair + i;
          const float own = tiles_[half / 2][half % 2 * 2 + i];
          const float wrapped = tiles_[next / 2][next % 2 * 2 + i];
          sum += shuffle(j >= m ? own : wrapped, (j + m) % 8 * 4 + pair);
        }
        sum += shuffle_xor(sum, 1);
        sum += shuffle_xor(sum, 2);
        if (pair == 0) keep(8 * half + j, sum);
      }
    }

    // The sum of each window's first `kTokens` positions.
    CC_DEVICE float total() const { return warp_sum(lane_index() % 4 == 0 ? total_ : 0.0f); }

   private:
    FragmentC tiles_[kTiles]{};
    float total_ = 0;
  };

 private:
  // The segment in column `n`, chosen so that `store` meets no bank twice.
  static CC_DEVICE int segment(int n) { return kSegment == 64 ? n / 2 + n % 2 * 4 : n; }

  // For `load_matrices`: four groups of 8 positions, from `group` on, in every segment.
  static CC_DEVICE const E* matrix_rows(const E* row, int group) {
    const int own = kSegment * segment(lane_index() % 8) + lane_index() / 8 * 8;
    return row + Team::template slot<E>(own) + Team::template slot<E>(8 * group);
  }
};

}  // namespace causal_conv::gpu::wide
