// Hopper's tensor cores at their full rate. A warpgroup of four warps multiplies straight from
// shared memory and in the background. Only sm_90a has these instructions: see CC_WGMMA.
#pragma once

#include "gpu/device/mma.cuh"

namespace causal_conv::gpu::warpgroup {

#if CC_WGMMA

// Describes a matrix in the 128-byte swizzle, which starts in an atom of 8 rows aligned to its
// size. The next atom along the rows is `slab_bytes` further. This is the low word of a descriptor,
// and adding 1 to it moves the matrix by 16 bytes.
CC_DEVICE uint32_t describe(const void* matrix, int slab_bytes) {
  return (shared_address(matrix) & 0x3ffff) >> 4 | slab_bytes >> 4 << 16;
}

// The high word names the swizzle, and says that the next atom across the rows is adjacent.
CC_DEVICE uint64_t complete(uint32_t low) {
  constexpr uint32_t kAtomBytes = 1024, kSwizzle128 = 1,
                     kHigh = kAtomBytes >> 4 | kSwizzle128 << 30;
  uint64_t descriptor;
  asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(low), "n"(kHigh));
  return descriptor;
}

// Orders this thread's accesses to shared memory before those of the tensor cores and of TMA that
// follow the next barrier.
CC_DEVICE void publish_writes() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Moves registers between a block's warpgroups. All must call one of these, on entering their role.
template <int kCount>
CC_DEVICE void keep_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
CC_DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Products are issued between these two, and make a group.
CC_DEVICE void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
CC_DEVICE void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
CC_DEVICE void await() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of the sums across `begin` or `await`.
template <int kCount>
CC_DEVICE void pin(FragmentC (&sums)[kCount]) {
#pragma unroll
  for (FragmentC& c : sums) asm volatile("" : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]));
}

// Writes four matrices to shared memory: the inverse of `load_matrices`.
template <bool kTransposed>
CC_DEVICE void store_matrices(void* row, const Matrices<4>& m) {
#define CC_STORE(shape)                                                           \
  asm volatile("stmatrix.sync.aligned.m8n8." shape                                \
               ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),  \
               "r"(m.words[0]), "r"(m.words[1]), "r"(m.words[2]), "r"(m.words[3]) \
               : "memory")
  if constexpr (kTransposed) {
    CC_STORE("x4.trans");
  } else {
    CC_STORE("x4");
  }
#undef CC_STORE
}

// clang-format off
#define CC_SUMS_2(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3]), \
                     "+f"(c[i + 1][0]), "+f"(c[i + 1][1]), "+f"(c[i + 1][2]), "+f"(c[i + 1][3])
#define CC_SUMS_8(i) CC_SUMS_2(i), CC_SUMS_2(i + 2), CC_SUMS_2(i + 4), CC_SUMS_2(i + 6)
#define CC_SUMS_16(i) CC_SUMS_8(i), CC_SUMS_8(i + 8)
#define CC_TEN(t) "%" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t "9, "
#define CC_30(a, b, c) CC_TEN(a) CC_TEN(b) CC_TEN(c)
#define CC_90 CC_30(, 1, 2) CC_30(3, 4, 5) CC_30(6, 7, 8)
#define CC_WGMMA_OF(type, shape, operands, ...)                                                  \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" shape ".f32." type "." type " {" operands ";" \
               : __VA_ARGS__ : "l"(complete(a)), "l"(complete(b)), "n"(int{kTransposedA}), "n"(int{kTransposedB}))
#define CC_MULTIPLY(n, operands, transposes, ...)                                                           \
  if constexpr (sizeof(T) == 4) CC_WGMMA_OF("tf32", n "k8", operands ", 1, 1, 1", __VA_ARGS__);             \
  else if constexpr (std::is_same_v<T, Half>)                                                               \
    CC_WGMMA_OF("f16", n "k16", operands ", 1, 1, 1, " transposes, __VA_ARGS__);                            \
  else CC_WGMMA_OF("bf16", n "k16", operands ", 1, 1, 1, " transposes, __VA_ARGS__)

// c[m, n] += sum_k a[m, k] * b[n, k] over 64 x (8 * kCount) x 32 bytes. Warp `w` of the four holds
// rows from `16 * w` on. The rows of a transposed operand run along m or n, not along k. Floats
// cannot be transposed, and are truncated to TF32.
template <class T, bool kTransposedA, bool kTransposedB, int kCount>
CC_DEVICE void multiply(FragmentC (&c)[kCount], uint32_t a, uint32_t b) {
  static_assert(sizeof(T) == 2 || !(kTransposedA || kTransposedB));
  if constexpr (kCount == 2) {
    CC_MULTIPLY("16", "%0, %1, %2, %3, %4, %5, %6, %7}, %8, %9", "%10, %11", CC_SUMS_2(0));
  } else if constexpr (kCount == 4) {
    CC_MULTIPLY("32", CC_TEN() "%10, %11, %12, %13, %14, %15}, %16, %17", "%18, %19",
                CC_SUMS_2(0), CC_SUMS_2(2));
  } else if constexpr (kCount == 8) {
    CC_MULTIPLY("64", CC_30(, 1, 2) "%30, %31}, %32, %33", "%34, %35", CC_SUMS_8(0));
  } else if constexpr (kCount == 12) {
    CC_MULTIPLY("96", CC_30(, 1, 2) CC_TEN(3) "%40, %41, %42, %43, %44, %45, %46, %47}, %48, %49",
                "%50, %51", CC_SUMS_8(0), CC_SUMS_2(8), CC_SUMS_2(10));
  } else if constexpr (kCount == 16) {
    CC_MULTIPLY("128", CC_30(, 1, 2) CC_30(3, 4, 5) "%60, %61, %62, %63}, %64, %65", "%66, %67",
                CC_SUMS_16(0));
  } else if constexpr (kCount == 20) {
    CC_MULTIPLY("160", CC_30(, 1, 2) CC_30(3, 4, 5) CC_TEN(6) "%70, %71, %72, %73, %74, %75, %76, "
                "%77, %78, %79}, %80, %81", "%82, %83", CC_SUMS_16(0), CC_SUMS_2(16), CC_SUMS_2(18));
  } else if constexpr (kCount == 24) {
    CC_MULTIPLY("192", CC_90 "%90, %91, %92, %93, %94, %95}, %96, %97", "%98, %99",
                CC_SUMS_16(0), CC_SUMS_8(16));
  } else {
    CC_MULTIPLY("256", CC_90 CC_30(9, 10, 11) "%120, %121, %122, %123, %124, %125, %126, %127}, "
                "%128, %129", "%130, %131", CC_SUMS_16(0), CC_SUMS_16(16));
  }
}
// clang-format on

#undef CC_MULTIPLY
#undef CC_WGMMA_OF
#undef CC_90
#undef CC_30
#undef CC_TEN
#undef CC_SUMS_16
#undef CC_SUMS_8
#undef CC_SUMS_2

#else  // Only named, in branches that are never compiled.

__device__ uint32_t describe(const void* matrix, int slab_bytes);
__device__ void publish_writes();
template <int kCount>
__device__ void keep_registers();
template <int kCount>
__device__ void claim_registers();
__device__ void begin();
__device__ void commit();
template <int kPending>
__device__ void await();
template <int kCount>
__device__ void pin(FragmentC (&sums)[kCount]);
template <bool kTransposed>
__device__ void store_matrices(void* row, const Matrices<4>& m);
template <class T, bool kTransposedA, bool kTransposedB, int kCount>
__device__ void multiply(FragmentC (&c)[kCount], uint32_t a, uint32_t b);

#endif

}  // namespace causal_conv::gpu::warpgroup
