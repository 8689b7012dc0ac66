// One warp's arithmetic on one channel of a tile, on tensor cores.
//
// A convolution is a product with a Toeplitz matrix, whose diagonals are the taps. The tile is cut
// into 8 segments, which are the 8 columns of an m16n8k16 MMA. Each *step* multiplies by one 16x16
// square of the Toeplitz matrix: step `s` has tap `16 * s + k - m` at (m, k). A fragment of inputs
// is loaded once, and serves another fragment of outputs in each step.
#pragma once

#include "gpu/device/mma.cuh"
#include "gpu/wide/config.cuh"

namespace causal_conv::gpu::wide {

template <class Config>
struct TensorCore {
  using E = typename Config::E;
  static constexpr int kSegment = Config::kWarpTokens / 8, kFragments = kSegment / 16;
  static_assert(kSegment == 32 || kSegment == 64,
                "loads take 32 positions, and `segment` knows these");

  struct Results {
    FragmentC fragments[kFragments];
  };

  // ---- The filter, as a table of words: entry `i` has taps `i - 16` and `i - 15` ----

  static CC_INLINE constexpr int steps(int taps) { return ceil_div(taps + 15, 16); }  // 2 or more
  static CC_INLINE int table_words(int taps) { return 16 * steps(taps) + 16; }
  // How many positions beyond a tile the core reads.
  static CC_INLINE int halo(int taps) { return 16 * (steps(taps) - 1); }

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
    for (FragmentC& fragment : z.fragments) fragment = splat<4>(bias);
    return z;
  }

  // So many taps take the 16 steps of a section, and the next section goes on from there.
  static constexpr int kWholeSection = kSection - 15;

  static CC_DEVICE void add(Results& z, const E* window, const uint32_t* table, int taps) {
    constexpr int kMaxSteps = steps(kMaxTaps);
    FragmentB inputs[kFragments + kMaxSteps];
    const auto load_two = [&](int fragment) CC_INLINE_LAMBDA {
      const auto m = load_matrices<4>(matrix_rows(window, 2 * fragment));
      inputs[fragment] = {m.words[0], m.words[1]}, inputs[fragment + 1] = {m.words[2], m.words[3]};
    };
#pragma unroll
    for (int i = 0; i < kFragments; i += 2) load_two(i);

    // Of a square's four 8x8 quarters, two are equal, and the lower left is the last step's upper
    // right. So a step loads only two words.
    const uint32_t* diagonal = table + kTableLead + lane_index() % 4 * 2 - lane_index() / 4;
    // The compiler does not know that this is zero. Where it knows that two registers of a fragment
    // are equal, it copies the fragment anew for every product.
    const uint32_t zero = static_cast<uint32_t>(taps) >> 31;
    uint32_t lower = diagonal[-8];
    const auto multiply = [&](int step) CC_INLINE_LAMBDA {
      const uint32_t middle = diagonal[16 * step], upper = diagonal[16 * step + 8];
      const FragmentA toeplitz{middle, lower ^ zero, upper, middle ^ zero};
#pragma unroll
      for (int i = 0; i < kFragments; ++i) mma<E>(z.fragments[i], toeplitz, inputs[step + i]);
      lower = upper;
    };
    // Unrolled to the widest filter, so that every address is a constant and no fragment moves.
    multiply(0);
#pragma unroll
    for (int step = 1; step < kMaxSteps; step += 2) {
      load_two(kFragments + step - 1);
      multiply(step);
      if (step + 1 >= lesser(steps(taps), kMaxSteps)) break;
      multiply(step + 1);
      if (step + 2 >= steps(taps)) break;
    }
  }

  static CC_DEVICE void scale(Results& z, float factor) {
#pragma unroll
    for (FragmentC& fragment : z.fragments) fragment = fragment * splat<4>(factor);
  }

  // If any input is NaN or Inf then so is this sum in some lane, because such an input spoils a
  // whole column of a fragment.
  static CC_DEVICE float checksum(const Results& z) {
    float sum = z.fragments[0][0] + z.fragments[0][1];
#pragma unroll
    for (int i = 1; i < kFragments; ++i) sum += z.fragments[i][0] + z.fragments[i][1];
    return sum;
  }

  static CC_DEVICE void store(const Results& z, float* buffer) {
    buffer += padded<Config, float>(kSegment * segment(lane_index() % 4 * 2)) + lane_index() / 4;
#pragma unroll
    for (int i = 0; i < 4 * kFragments; ++i) {
      buffer[padded<Config, float>(kSegment * segment(i % 2) + i / 2 * 8)] =
          z.fragments[i / 4][i % 4];
    }
  }

  // ---- sum[k] += sum_t inputs[t] * window[t + k], for up to `kTaps` taps ----

  // Accumulates the products of every window offset `j` with every input offset `m < 8`, over all
  // octets. Tap `k` is the sum of the diagonal `j - m == k`, which is added up once, at the end.
  template <int kTaps>
  class Correlation {
    static constexpr int kSums = ceil_div(kTaps + 7, 16), kOctets = kSegment / 8;

   public:
    CC_DEVICE void add(const E* window, const E* inputs, int taps) {
      uint32_t u[kOctets]{}, w[kOctets + 2 * kSums + 4]{};
      const auto load_four = [](uint32_t* to, const E* buffer, int octet, bool paired = false) {
        const auto m = load_matrices<4, true>(matrix_rows(buffer, octet, paired));
#pragma unroll
        for (int i = 0; i < 4; ++i) to[octet + i] = m.words[i];
      };
      const auto four = [&](int first) {
        return FragmentA{w[first], w[first + 1], w[first + 2], w[first + 3]};
      };
      // A product with ones adds up the window, for the bias gradient.
      const uint32_t ones = std::is_same_v<E, Half> ? 0x3c003c00 : 0x3f803f80;
      FragmentC totals{};
#pragma unroll
      for (int octet = 0; octet < kOctets; octet += 4) {
        load_four(u, inputs, octet, true);
        load_four(w, window, octet);
        mma<E>(totals, four(octet), {ones, ones});
      }
      total_ += totals[0] + totals[2];
#pragma unroll
      for (int i = 0; i < kSums; ++i) {
        if (16 * i >= taps + 7) break;
        if (i % 2 == 0) load_four(w, window, kOctets + 2 * i);
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) {
          // An MMA's inner axis is the 8 segments at this octet, and again two octets on.
          const uint32_t* pair = u + octet + octet % 2;
          if (octet % 4 < 2) mma<E>(sums_[i], four(octet + 2 * i), {pair[0], pair[1]});
        }
      }
    }

    // Calls `keep(tap, sum)` in one lane for each tap, and for some beyond the last.
    template <class Keep>
    CC_DEVICE void finish(int taps, Keep keep) const {
      const int j = lane_index() / 4, pair = lane_index() % 4;
#pragma unroll
      for (int half = 0; half < 2 * kSums; ++half) {
        if (8 * half >= taps) break;
        const int next = lesser(half + 1, 2 * kSums - 1);
        float sum = 0;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int m = 2 * pair + i;
          const float own = sums_[half / 2][half % 2 * 2 + i];
          const float wrapped = sums_[next / 2][next % 2 * 2 + i];
          sum += shuffle(j >= m ? own : wrapped, (j + m) % 8 * 4 + pair);
        }
        sum += shuffle_xor(sum, 1);
        sum += shuffle_xor(sum, 2);
        if (pair == 0) keep(8 * half + j, sum);
      }
    }

    // The sum of each window's first `kWarpTokens` positions.
    CC_DEVICE float total() const { return warp_sum(lane_index() % 4 == 0 ? total_ : 0.0f); }

   private:
    FragmentC sums_[kSums]{};
    float total_ = 0;
  };

 private:
  // The segment in column `n`, chosen so that `store` meets no bank twice.
  static CC_DEVICE int segment(int n) { return kSegment == 64 ? n / 2 + n % 2 * 4 : n; }

  // For `load_matrices`: four octets, from `octet` on, in every segment. `paired` gives them in the
  // order 0, 2, 1, 3, so that each half is a fragment as it stands.
  static CC_DEVICE const E* matrix_rows(const E* buffer, int octet, bool paired = false) {
    const int matrix = lane_index() / 8;
    const int own =
        kSegment * segment(lane_index() % 8) + (paired ? matrix % 2 * 2 + matrix / 2 : matrix) * 8;
    return buffer + padded<Config, E>(own) + padded<Config, E>(8 * octet);
  }
};

}  // namespace causal_conv::gpu::wide
