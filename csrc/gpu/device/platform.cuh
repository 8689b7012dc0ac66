// Every difference between CUDA, HIP and the emulator that the tests use, but for the host's
// calls to their runtimes, which are in launch.cu.
//
// A "warp" is 32 consecutive threads everywhere: half a wavefront on AMD's gfx9.
#pragma once

#if defined(CC_EMULATOR)
#include "emulator/runtime.h"
#elif defined(CC_HIP)
#include <hip/hip_fp16.h>
#include <hip/hip_runtime.h>
#else
#define CC_CUDA
#include <cuda_runtime.h>
#endif

#include <type_traits>

#include "core/context.h"
#include "core/portable_half.h"

#define CC_DEVICE __device__ __forceinline__
// For a lambda that takes registers by reference: a real call would move them to the stack.
#define CC_INLINE_LAMBDA __attribute__((always_inline))

// The CUDA architecture being compiled for, or 0.
#if defined(CC_CUDA) && defined(__CUDA_ARCH__)
#define CC_SM (__CUDA_ARCH__ / 10)
#else
#define CC_SM 0
#endif

// A path that few threads take. Inlined, its loads would share a scoreboard with a prefetch, and
// all would wait for that where the paths meet.
#if CC_SM
#define CC_RARE static __device__ __noinline__
#else
#define CC_RARE static CC_DEVICE
#endif

// Whether kernels built on gpu/mma.cuh can be chosen for this code. `has_tensor_cores` is its host
// side.
#if CC_SM >= 80 || defined(CC_EMULATOR)
#define CC_MMA 1
#else
#define CC_MMA 0
#endif

// Whether CC_SM is sm_90a, the only one with wgmma. `device_code` is its host side.
#if CC_SM == 90 && defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define CC_WGMMA 1
#else
#define CC_WGMMA 0
#endif

// Marks a kernel's struct parameter, so that references to it do not copy it to the stack.
#ifdef CC_CUDA
#define CC_PARAM const __grid_constant__
#else
#define CC_PARAM const
#endif

// `blocks` a multiprocessor caps registers on CUDA. HIP reads a second figure in another unit,
// so there it is only mentioned, which keeps its constants from counting as unused.
#ifdef CC_CUDA
#define CC_MOST_BLOCKS (CC_SM == 80 || CC_SM == 90 || CC_SM / 10 == 10 ? 32 : 16)
#define CC_BOUNDS(threads, blocks) __launch_bounds__(threads, lesser<int>(blocks, CC_MOST_BLOCKS))
#else
#define CC_BOUNDS(threads, blocks) __launch_bounds__(threads + 0 * (blocks))
#endif

namespace causal_conv::gpu {

inline constexpr int kWarp = 32;
// HIP counts a grid's threads in 32 bits, and kernels count them in an int.
inline constexpr int64_t kMaxGridThreads = (int64_t{1} << 31) - 1024;
// What CUDA grants without being asked, and what every GPU has.
inline constexpr int kDefaultSharedBytes = 48 << 10, kMaxSharedBytes = 64 << 10;

// ---- Threads ----

CC_DEVICE int lane_index() { return threadIdx.x % kWarp; }

// threadIdx.x, as a value that the compiler has not seen. What follows from it is computed anew,
// and holds no register until then.
CC_DEVICE int fresh_thread_index() {
  int index = threadIdx.x;
#ifdef CC_CUDA
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
#endif
  return index;
}

// `value` as lane `source` of this warp holds it. The whole warp must call it.
template <class T>
CC_DEVICE T shuffle(T value, int source) {
#ifdef CC_CUDA
  return __shfl_sync(0xffffffffu, value, source);
#else
  return __shfl(value, source, kWarp);
#endif
}

template <class T>
CC_DEVICE T shuffle_xor(T value, int lane_mask) {
#ifdef CC_CUDA
  return __shfl_xor_sync(0xffffffffu, value, lane_mask);
#else
  return __shfl_xor(value, lane_mask, kWarp);
#endif
}

// The bitwise or over the warp, in every lane.
CC_DEVICE uint32_t warp_or(uint32_t bits) {
#if CC_SM >= 80
  return __reduce_or_sync(0xffffffffu, bits);
#else
  for (int lanes = kWarp / 2; lanes > 0; lanes /= 2) bits |= shuffle_xor(bits, lanes);
  return bits;
#endif
}

CC_DEVICE bool in_any_lane(bool condition) {
#ifdef CC_CUDA
  return __any_sync(0xffffffffu, condition);
#else
  return warp_or(condition);
#endif
}

CC_DEVICE int count_lanes(bool condition) {
#ifdef CC_CUDA
  return __popc(__ballot_sync(0xffffffffu, condition));
#else
  return __builtin_popcount(warp_or(uint32_t{condition} << lane_index()));
#endif
}

// Orders a warp's accesses to shared memory.
CC_DEVICE void sync_warp() {
#ifdef CC_HIP
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
#else
  __syncwarp();
#endif
}

// Programmatic dependent launch: from Hopper on, a kernel is set up while the one before it drains.
// So every kernel must call this before it touches global memory.
CC_DEVICE void await_prior_kernels() {
#if CC_SM >= 90
  asm volatile("griddepcontrol.wait;" ::: "memory");
#elif defined(CC_EMULATOR)
  emulator::await_prior_kernels();
#endif
}

// Lets the next kernel be set up while this one's last blocks still run, and not only as they
// leave. That kernel still awaits this one before it touches memory, but its blocks hold their
// multiprocessors meanwhile. So a large kernel calls this late, or not at all.
CC_DEVICE void admit_next_kernel() {
#if CC_SM >= 90
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// ---- Memory ----

// The block's shared memory, whose size the launch gives.
template <class T>
CC_DEVICE T* shared_memory() {
#ifdef CC_EMULATOR
  return static_cast<T*>(emulator::shared_memory());
#else
  extern __shared__ uint4 shared_words[];
  return reinterpret_cast<T*>(shared_words);
#endif
}

// One access of sizeof(Vector) bytes, which must be aligned to that size.
template <class Vector>
CC_DEVICE Vector load_vector(const void* address) {
#ifdef CC_EMULATOR
  return emulator::load_aligned<Vector>(address);
#else
  return *static_cast<const Vector*>(address);
#endif
}

template <class Vector>
CC_DEVICE void store_vector(void* address, Vector value) {
#ifdef CC_EMULATOR
  emulator::store_aligned(address, value);
#else
  *static_cast<Vector*>(address) = value;
#endif
}

// `base + index * stride` bytes. ptxas turns this into a product and two additions.
CC_DEVICE char* offset_by(const void* base, int index, int stride) {
#ifdef CC_CUDA
  char* address;
  asm("mad.wide.s32 %0, %1, %2, %3;" : "=l"(address) : "r"(index), "r"(stride), "l"(base));
  return address;
#else
  return const_cast<char*>(static_cast<const char*>(base)) + int64_t{index} * stride;
#endif
}

// The same in one instruction. That shares its pipe with FMAs, so it suits only code that moves
// data, or leaves its products to the tensor cores.
CC_DEVICE char* fused_offset_by(const void* base, int index, int stride) {
#ifdef CC_CUDA
  char* address;
  asm("{.reg .u32 low, high; mov.b64 {low, high}, %3;"
      "mad.lo.cc.s32 low, %1, %2, low; madc.hi.s32 high, %1, %2, high; mov.b64 %0, {low, high};}"
      : "=l"(address)
      : "r"(index), "r"(stride), "l"(base));
  return address;
#else
  return offset_by(base, index, stride);
#endif
}

template <int kBytes>
using VectorOf = std::conditional_t<
    kBytes == 16, uint4,
    std::conditional_t<kBytes == 8, uint2,
                       std::conditional_t<kBytes == 4, uint32_t,
                                          std::conditional_t<kBytes == 2, uint16_t, uint8_t>>>>;

// An instruction under a predicate, which is operand `n`. An `if` would often become a branch, and
// a branch keeps the compiler from overlapping one token's work with the next one's.
#define CC_PTX_IF(n, instruction) "{.reg .pred p; setp.ne.u32 p, %" #n ", 0; @p " instruction ";}"

// Moves 1, 2, 4, 8 or 16 aligned bytes of global memory into `words`, or leaves those as they are.
template <int kBytes>
CC_DEVICE void load_global_if(bool wanted, const void* address, uint32_t* words) {
#ifdef CC_CUDA
  const uint32_t flag = wanted;
  if constexpr (kBytes == 1) {
    asm volatile(CC_PTX_IF(2, "ld.global.u8 %0, [%1]")
                 : "+r"(words[0])
                 : "l"(address), "r"(flag)
                 : "memory");
  } else if constexpr (kBytes == 2) {
    asm volatile(CC_PTX_IF(2, "ld.global.u16 %0, [%1]")
                 : "+r"(words[0])
                 : "l"(address), "r"(flag)
                 : "memory");
  } else if constexpr (kBytes == 4) {
    asm volatile(CC_PTX_IF(2, "ld.global.u32 %0, [%1]")
                 : "+r"(words[0])
                 : "l"(address), "r"(flag)
                 : "memory");
  } else if constexpr (kBytes == 8) {
    asm volatile(CC_PTX_IF(3, "ld.global.v2.u32 {%0, %1}, [%2]")
                 : "+r"(words[0]), "+r"(words[1])
                 : "l"(address), "r"(flag)
                 : "memory");
  } else {
    asm volatile(CC_PTX_IF(5, "ld.global.v4.u32 {%0, %1, %2, %3}, [%4]")
                 : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
                 : "l"(address), "r"(flag)
                 : "memory");
  }
#else
  if (!wanted) return;
  const auto vector = load_vector<VectorOf<kBytes>>(address);
  if constexpr (kBytes <= 2) {
    words[0] = vector;
  } else {
    __builtin_memcpy(words, &vector, kBytes);
  }
#endif
}

template <int kBytes>
CC_DEVICE void store_global_if(bool wanted, void* address, const uint32_t* words) {
#ifdef CC_CUDA
  const uint32_t flag = wanted;
  if constexpr (kBytes == 2) {
    asm volatile(CC_PTX_IF(0, "st.global.u16 [%1], %2")::"r"(flag), "l"(address), "r"(words[0])
                 : "memory");
  } else if constexpr (kBytes == 4) {
    asm volatile(CC_PTX_IF(0, "st.global.u32 [%1], %2")::"r"(flag), "l"(address), "r"(words[0])
                 : "memory");
  } else if constexpr (kBytes == 8) {
    asm volatile(CC_PTX_IF(0, "st.global.v2.u32 [%1], {%2, %3}")::"r"(flag), "l"(address),
                 "r"(words[0]), "r"(words[1])
                 : "memory");
  } else {
    asm volatile(CC_PTX_IF(0, "st.global.v4.u32 [%1], {%2, %3, %4, %5}")::"r"(flag), "l"(address),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  }
#else
  if (!wanted) return;
  VectorOf<kBytes> vector;
  __builtin_memcpy(static_cast<void*>(&vector), words, kBytes);
  store_vector(address, vector);
#endif
}

// ---- Arithmetic ----

// The same bits, but the compiler forgets where they came from, and so cannot compute them anew.
CC_DEVICE uint32_t opaque(uint32_t bits) {
#ifdef CC_CUDA
  asm volatile("" : "+r"(bits));
#endif
  return bits;
}

// a * b + c, or c.
CC_DEVICE float fma_if(bool wanted, float a, float b, float c) {
#ifdef CC_CUDA
  asm(CC_PTX_IF(3, "fma.rn.f32 %0, %1, %2, %0") : "+f"(c) : "f"(a), "f"(b), "r"(uint32_t{wanted}));
  return c;
#else
  return wanted ? __builtin_fmaf(a, b, c) : c;
#endif
}

// The least `n` with `value <= 1 << n`, for a positive value.
CC_DEVICE int ceil_log2(int value) {
#ifdef CC_CUDA
  return 32 - __clz(value - 1);
#else
  return 31 - __builtin_clz(2 * value - 1);
#endif
}

CC_DEVICE float half_to_float(uint16_t bits) {
#if defined(CC_CUDA)
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
#elif defined(CC_HIP)
  return static_cast<float>(bit_cast<_Float16>(bits));
#else
  return portable::widen(Half{bits});
#endif
}

// Two floats rounded to T, the first in the low half of the word.
template <class T>
CC_DEVICE uint32_t round_pair(float low, float high) {
  const auto join = [](uint32_t a, uint32_t b) { return a | b << 16; };
  [[maybe_unused]] uint32_t word;
  if constexpr (CC_SM >= 80) {
#if CC_SM >= 80
    if constexpr (std::is_same_v<T, Half>) {
      asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
    } else {
      asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
    }
#endif
    return word;
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return join(portable::to_bfloat16(low).bits, portable::to_bfloat16(high).bits);
  } else {
    const auto round = [](float value) {
#if defined(CC_CUDA)
      uint16_t bits;
      asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
      return bits;
#elif defined(CC_HIP)
      // Opaque to the compiler, which would fuse a product into the conversion and round once less.
      asm("" : "+v"(value));
      return bit_cast<uint16_t>(static_cast<_Float16>(value));
#else
      return portable::to_half(value).bits;
#endif
    };
    return join(round(low), round(high));
  }
}

// The hardware's approximations, each good to about 2^-22 over its whole range.
CC_DEVICE float fast_exp2(float x) {
#if defined(CC_CUDA)
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return exp2f(x);
#endif
}

CC_DEVICE float fast_reciprocal(float x) {
#if defined(CC_CUDA)
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#elif defined(CC_HIP)
  return __builtin_amdgcn_rcpf(x);
#else
  return 1 / x;
#endif
}

CC_DEVICE float fast_rsqrt(float x) {
#if defined(CC_CUDA)
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#elif defined(CC_HIP)
  return rsqrtf(x);
#else
  return 1 / sqrtf(x);
#endif
}

// ---- Launching ----

// A one-dimensional launch.
struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
};

// The code that runs on a device, which may be for an older one.
struct DeviceCode {
  int sm = 0;  // its CC_SM
  int wgmma = 0;
};

#ifdef CC_CUDA
inline constexpr bool kMayHaveWgmma = true;
#else
inline constexpr bool kMayHaveWgmma = false;
#endif

DeviceCode device_code(const Context& context);
// Whether to choose kernels built on gpu/mma.cuh.
bool has_tensor_cores(const Context& context);
int multiprocessors(const Context& context);
int shared_bytes_per_multiprocessor(const Context& context);
void start_kernel(const Context& context, const char* name, const void* kernel, Grid grid,
                  void** arguments);

template <class... Params>
void launch(Context& context, const char* name, void (*kernel)(Params...), Grid grid,
            const std::type_identity_t<Params>&... args) {
  if (grid.blocks == 0 || !context.announce(name)) return;
#ifdef CC_EMULATOR
  emulator::launch(name, grid.blocks, grid.threads, grid.shared_bytes, [&] { kernel(args...); });
#else
  void* arguments[] = {const_cast<Params*>(&args)...};
  start_kernel(context, name, reinterpret_cast<const void*>(kernel), grid, arguments);
#endif
}

}  // namespace causal_conv::gpu
