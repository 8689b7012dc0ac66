// Tensor cores, and the loads that feed them. Each instruction is PTX where the GPU has it, and
// in the emulator a twin made of shuffles, with the same layout. Launchers ask `has_tensor_cores`,
// and kernels CC_MMA.
//
// Everything is built of 8x8 matrices of 16-bit values. A warp holds one in a single register: lane
// `l` has row `l / 4`, columns `2 * (l % 4)` and the next. The whole warp must make each call.
#pragma once

#include "gpu/device/async_copy.cuh"
#include "gpu/device/pack.cuh"

namespace causal_conv::gpu {

template <int kCount>
struct Matrices {
  uint32_t words[kCount];
};

// 16x16 as (m, k). The matrices are at (0, 0), (8, 0), (0, 8) and (8, 8).
using FragmentA = Matrices<4>;
// 8x16 as (n, k). The matrices are at (0, 0) and (0, 8).
using FragmentB = Matrices<2>;
// 16x8 as (m, n), in fp32: the lane's two columns of its row, then those of the row 8 below.
using FragmentC = Floats<4>;

// c[m, n] += sum_k a[m, k] * b[n, k], for T = Half or BFloat16.
template <class T>
CC_DEVICE void mma(FragmentC& c, const FragmentA& a, const FragmentB& b) {
#if CC_SM >= 80
#define CC_PRODUCT(type)                                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                 \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                       \
      : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "r"(b.words[0]), \
        "r"(b.words[1]))
  if constexpr (std::is_same_v<T, Half>) {
    CC_PRODUCT("f16");
  } else {
    CC_PRODUCT("bf16");
  }
#undef CC_PRODUCT
#else
  // Two words of lane `source`: four of the sixteen values along k.
  const auto fetch = [](uint32_t low, uint32_t high, int source) {
    const unsigned long long both = shuffle(low | 1ull * high << 32, source);
    return Pack<T, 4>{{static_cast<uint32_t>(both), static_cast<uint32_t>(both >> 32)}}.widen();
  };
  const int row = lane_index() / 4, column = lane_index() % 4 * 2;
#pragma unroll 1
  for (int quarter = 0; quarter < 4; ++quarter) {
    const Floats<4> upper = fetch(a.words[0], a.words[2], 4 * row + quarter);
    const Floats<4> lower = fetch(a.words[1], a.words[3], 4 * row + quarter);
    const Floats<4> left = fetch(b.words[0], b.words[1], 4 * column + quarter);
    const Floats<4> right = fetch(b.words[0], b.words[1], 4 * column + 4 + quarter);
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      c[0] += upper[k] * left[k], c[1] += upper[k] * right[k];
      c[2] += lower[k] * left[k], c[3] += lower[k] * right[k];
    }
  }
#endif
}

// The twins' way to the 16 bytes of shared memory that lane `source` points at.
CC_DEVICE char* row_of_lane(const void* row, int source) {
  char* base = shared_memory<char>();
  (void)load_vector<uint4>(row);  // for the emulator, which checks its alignment
  return base + shuffle(static_cast<int>(static_cast<const char*>(row) - base), source);
}

// Reads 2 or 4 matrices from shared memory. Lane `8 * i + r` gives the address of row `r` of
// matrix `i`, aligned to 16 bytes; the other lanes give any such address.
template <int kCount, bool kTransposed = false>
CC_DEVICE Matrices<kCount> load_matrices(const void* row) {
  static_assert(kCount == 2 || kCount == 4);
  Matrices<kCount> m;
#if CC_SM >= 80
#define CC_LOAD(shape, registers, ...)                                      \
  asm volatile("ldmatrix.sync.aligned.m8n8." shape ".shared.b16 " registers \
               : __VA_ARGS__                                                \
               : "r"(shared_address(row))                                   \
               : "memory")
  uint32_t* w = m.words;
  if constexpr (kCount == 2 && kTransposed) {
    CC_LOAD("x2.trans", "{%0, %1}, [%2];", "=r"(w[0]), "=r"(w[1]));
  } else if constexpr (kCount == 2) {
    CC_LOAD("x2", "{%0, %1}, [%2];", "=r"(w[0]), "=r"(w[1]));
  } else if constexpr (kTransposed) {
    CC_LOAD("x4.trans", "{%0, %1, %2, %3}, [%4];", "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]));
  } else {
    CC_LOAD("x4", "{%0, %1, %2, %3}, [%4];", "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]));
  }
#undef CC_LOAD
#else
  const int own_row = lane_index() / 4, column = lane_index() % 4 * 2;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if constexpr (kTransposed) {
      const uint32_t low = load_vector<uint16_t>(row_of_lane(row, 8 * i + column) + 2 * own_row);
      const uint32_t high =
          load_vector<uint16_t>(row_of_lane(row, 8 * i + column + 1) + 2 * own_row);
      m.words[i] = low | high << 16;
    } else {
      m.words[i] = load_vector<uint32_t>(row_of_lane(row, 8 * i + own_row) + 2 * column);
    }
  }
#endif
  return m;
}

}  // namespace causal_conv::gpu
