// fp32 on tensor cores, which keep 10 bits of each operand's fraction. The fragments are those of
// mma.cuh with one value in a word, and so half as deep.
#pragma once

#include "gpu/device/mma.cuh"

namespace causal_conv::gpu {

// To nearest, since the tensor cores by themselves would truncate. Ties go away from zero, but to
// even from sm_90 on, where that takes half the instructions.
CC_DEVICE Matrices<4> round_to_tf32(Matrices<4> m) {
#pragma unroll
  for (uint32_t& word : m.words) {
#if CC_SM >= 90
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(word) : "f"(bit_cast<float>(word)));
#elif CC_SM >= 80
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(bit_cast<float>(word)));
#else
    if ((word & 0x7f800000) != 0x7f800000) word = (word + 0x1000) & 0xffffe000;
#endif
  }
  return m;
}

// c[m, n] += sum_k a[m, k] * b[n, k]
CC_DEVICE void mma_tf32(FragmentC& c, const FragmentA& a, const FragmentB& b) {
#if CC_SM >= 80
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "r"(b.words[0]),
        "r"(b.words[1]));
#else
  const int row = lane_index() / 4, column = lane_index() % 4 * 2;
  const auto fetch = [](uint32_t shallow, uint32_t deep, int source) {
    return bit_cast<Floats<2> >(shuffle(shallow | 1ull * deep << 32, source));
  };
#pragma unroll 1
  for (int k = 0; k < 4; ++k) {
    const Floats<2> rows[] = {fetch(a.words[0], a.words[2], 4 * row + k),
                              fetch(a.words[1], a.words[3], 4 * row + k)};
    const Floats<2> columns[] = {fetch(b.words[0], b.words[1], 4 * column + k),
                                 fetch(b.words[0], b.words[1], 4 * column + 4 + k)};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Floats<2> products = rows[i / 2] * columns[i % 2];
      c[i] += products[0] + products[1];
    }
  }
#endif
}

}  // namespace causal_conv::gpu
