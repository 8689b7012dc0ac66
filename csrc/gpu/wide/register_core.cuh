// One warp's arithmetic on one channel of a tile, by fp32 FMA. Each lane has adjacent outputs, and
// slides the inputs past them in registers. The members are those of TensorCore.
#pragma once

#include "gpu/wide/config.cuh"

namespace causal_conv::gpu::wide {

template <class Config>
struct RegisterCore {
  static constexpr int kOutputs = Config::kWarpTokens / kWarp;  // a lane's, side by side
  using Results = Floats<kOutputs>;

  // ---- The filter, as a table of floats ----

  static CC_INLINE int table_words(int taps) { return round_up(taps, 4); }
  static CC_INLINE int halo(int taps) { return round_up(taps, 8); }

  static constexpr int kTableLead = 0;

  static CC_DEVICE void set(uint32_t* table, int index, float tap) {
    reinterpret_cast<float*>(table)[index] = tap;
  }

  static CC_DEVICE float tap(const uint32_t* table, int k) { return bit_cast<float>(table[k]); }

  // ---- result[t] = bias + sum_k tap[k] * window[t + k] ----

  static CC_DEVICE Results start(float bias) { return splat<kOutputs>(bias); }

  static constexpr int kWholeSection = kSection;

  static CC_DEVICE void add(Results& z, const float* window, const uint32_t* table, int taps) {
    slide(z, window, lane_index() * kOutputs, taps,
          [&](int k) { return Four::load(reinterpret_cast<const float*>(table) + k); });
  }

  static CC_DEVICE float checksum(const Results& z) {
    float sum = z[0];
#pragma unroll
    for (int i = 1; i < kOutputs; ++i) sum += z[i];
    return sum;
  }

  static CC_DEVICE void store(const Results& z, float* buffer) {
    Pack<float, kOutputs>::narrow(z).store(buffer + index_of(lane_index() * kOutputs));
  }

  // ---- sum[k] += sum_t inputs[t] * window[t + k] ----

  // The same sliding sum with the roles swapped: a lane has 16 taps, over one slice of the inputs.
  template <int kTaps>
  class Correlation {
    static constexpr int kLaneTaps = 16;
    static_assert(kTaps <= kLaneTaps * kWarp);

   public:
    CC_DEVICE void add(const float* window, const float* inputs, int taps) {
      total_ +=
          checksum(Pack<float, kOutputs>::load(window + index_of(lane_index() * kOutputs)).widen());
      const int groups = ceil_div(taps, kLaneTaps), slices = kWarp / groups;
      const int length = round_up(ceil_div(Config::kWarpTokens, slices), 4);
      const int first = lane_index() / groups * length;
      if (first >= Config::kWarpTokens) return;
      slide(sums_, window, first + lane_index() % groups * kLaneTaps,
            lesser(length, Config::kWarpTokens - first),
            [&](int t) { return Four::load(inputs + index_of(first + t)); });
    }

    template <class Keep>
    CC_DEVICE void finish(int taps, Keep keep) const {
      const int groups = ceil_div(taps, kLaneTaps), lane = lane_index();
      Floats<kLaneTaps> sums = sums_;
#pragma unroll 1
      for (int distance = groups; distance < kWarp; distance *= 2) {
#pragma unroll
        for (int i = 0; i < kLaneTaps; ++i) {
          const float other = shuffle(sums[i], (lane + distance) % kWarp);
          if (lane + distance < kWarp) sums[i] += other;
        }
      }
#pragma unroll
      for (int i = 0; i < kLaneTaps; ++i) {
        if (lane < groups) keep(lane * kLaneTaps + i, sums[i]);
      }
    }

    CC_DEVICE float total() const { return warp_sum(total_); }

   private:
    Floats<kLaneTaps> sums_{};
    float total_ = 0;
  };

 private:
  using Four = Pack<float, 4>;

  static CC_DEVICE int index_of(int position) { return padded<Config, float>(position); }

  // sums[i] += factors(k) * buffer[first + i + k] for k under `count`, rounded up to fours. The
  // buffer passes through a ring of registers, so 4 * N products take two loads and no moves.
  template <int N, class Factors>
  static CC_DEVICE void slide(Floats<N>& sums, const float* buffer, int first, int count,
                              Factors factors) {
    constexpr int kRing = N / 4 + 1;
    Four ring[kRing];
#pragma unroll
    for (int i = 0; i < kRing - 1; ++i) ring[i] = Four::load(buffer + index_of(first + 4 * i));
#pragma unroll 1
    for (int k = 0;;) {
#pragma unroll
      for (int turn = 0; turn < kRing; ++turn) {
        ring[(turn + kRing - 1) % kRing] = Four::load(buffer + index_of(first + N + k));
        const Four factor = factors(k);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
#pragma unroll
          for (int i = 0; i < N; ++i) {
            sums[i] =
                Math::fma(factor[j], ring[(turn + (i + j) / 4) % kRing][(i + j) % 4], sums[i]);
          }
        }
        if ((k += 4) >= count) return;
      }
    }
  }
};

}  // namespace causal_conv::gpu::wide
