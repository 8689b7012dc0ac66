// The part of a GPU that the kernels use, on the host. platform.cuh is its only client.
//
// Blocks run one at a time, and a block's threads as fibers that switch only at a barrier, a
// shuffle or a poll. Two environment variables, read at each launch, choose the machine:
//
//   CAUSAL_CONV_EMULATOR_WAVE   32 or 64: the lanes of a wavefront
//   CAUSAL_CONV_EMULATOR_ORDER  forward, backward or shuffled: of blocks, wavefronts and lanes
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct uint2 {
  uint32_t x, y;
};
struct uint4 {
  uint32_t x, y, z, w;
};

namespace emulator {

struct Index {
  unsigned x;
};

// Runs the kernel to its end. Throws where a GPU would refuse the launch, fault or hang, and where
// the kernel would race with the one before it.
void launch(const char* name, int64_t blocks, int threads, int shared_bytes,
            const std::function<void()>& kernel);

// A launch in which no thread calls this is refused.
void await_prior_kernels();
void* shared_memory();
void sync_block();
void sync_wave();
// One of the block's 16 named barriers, for `count` threads.
void sync_named(int number, int count);
// Lets the block's other threads run until `is_done()`. Faults if none of them can bring that
// about.
void poll(const std::function<bool()>& is_done);
int lane();
int wave_size();
// Offers `value` to the wavefront, and returns what lane `source` offered.
uint64_t exchange(uint64_t value, int source);
void expect_aligned(const void* address, size_t bytes);

template <class Vector>
Vector load_aligned(const void* address) {
  expect_aligned(address, sizeof(Vector));
  Vector value;
  std::memcpy(&value, address, sizeof(Vector));
  return value;
}

template <class Vector>
void store_aligned(void* address, Vector value) {
  expect_aligned(address, sizeof(Vector));
  std::memcpy(address, &value, sizeof(Vector));
}

}  // namespace emulator

extern emulator::Index threadIdx, blockIdx, blockDim, gridDim;

inline void __syncthreads() { emulator::sync_block(); }
inline void __syncwarp() { emulator::sync_wave(); }

inline int __syncthreads_or(int condition) {
  static thread_local int any;
  __syncthreads();
  any = 0;
  __syncthreads();
  any |= condition != 0;
  __syncthreads();
  return any;
}

// Threads take turns, so any access is atomic.
inline void atomicMax(int* address, int value) { *address = *address < value ? value : *address; }

// As in HIP: `source` counts within the caller's group of `width` lanes.
template <class T>
T __shfl(T value, int source, int width) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits = emulator::exchange(bits, emulator::lane() / width * width + source % width);
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}

template <class T>
T __shfl_xor(T value, int lane_mask, int width) {
  return __shfl(value, emulator::lane() ^ lane_mask, width);
}
