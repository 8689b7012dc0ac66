// Hopper's tensor memory accelerator (TMA), and the barriers on which its copies land. One thread
// names a box of a tensor, and the hardware copies it to or from shared memory, where it lies in
// the 128-byte swizzle. What is outside the tensor loads as zeros, and is not stored. Each
// instruction has a twin for the emulator.
#pragma once

#include "gpu/device/tf32.cuh"

// Whether kernels built on this file can be chosen for this code. `is_available` is its host side.
#if CC_WGMMA || defined(CC_EMULATOR)
#define CC_TMA 1
#else
#define CC_TMA 0
#endif

namespace causal_conv::gpu::tma {

#ifdef CC_HIP
inline constexpr bool kMayExist = false;
#else
inline constexpr bool kMayExist = true;
#endif

inline constexpr int kMaxRank = 5, kRowBytes = 128;

// A tensor, from its adjacent axis outwards, and the shape of its boxes. A box has `rows` rows of
// 128 bytes. Floats are rounded to TF32 on their way.
struct Tensor {
  const void* data;
  int element_bytes, rank;
  int64_t sizes[kMaxRank],
      strides[kMaxRank];  // in elements; the strides make multiples of 16 bytes
  int rows;
  // A tiled box has three axes, and its rows follow this one.
  int row_axis = 0;
  // Otherwise it is a piece of an im2col matrix. Its rows are the pixels that a filter's first tap
  // meets: along each axis from `first` to `last` by `step`, and then on into the next sample.
  int first[kMaxRank] = {}, last[kMaxRank] = {}, step[kMaxRank] = {1, 1, 1, 1, 1};
};

// A box's first element, and for an im2col box how far the tap lies from the first.
struct Corner {
  int at[kMaxRank], tap[kMaxRank];
};

#ifdef CC_CUDA
struct alignas(128) Map {
  uint64_t opaque[16];
};
#else
using Map = Tensor;
#endif

bool is_available(const Context& context);
// The most shared memory that a block can have.
int shared_bytes_per_block(const Context& context);
Map describe(const Tensor& tensor, const Context& context);

// A barrier in shared memory. A phase ends once its arrivals and the bytes that they expect are in.
struct Barrier {
#if CC_WGMMA
  uint64_t state;

  CC_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
  }
  CC_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  CC_DEVICE void arrive_expecting(int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }
  // Waits until the phase of this parity has ended. A new barrier counts as having ended an odd
  // one.
  CC_DEVICE void await(int parity) {
    asm volatile(
        "{.reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; "
        "@!ended bra again;}" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
#else
  uint8_t arrivals, missing, running_parity;
  int missing_bytes;

  CC_DEVICE void init(int count) { arrivals = missing = count, running_parity = missing_bytes = 0; }
  CC_DEVICE void arrive() { arrive_expecting(0); }
  CC_DEVICE void arrive_expecting(int bytes) { --missing, receive(-bytes); }
  CC_DEVICE void receive(int bytes) {
    missing_bytes -= bytes;
    if (missing == 0 && missing_bytes == 0) missing = arrivals, running_parity ^= 1;
  }
  CC_DEVICE void await([[maybe_unused]] int parity) {
#ifdef CC_EMULATOR
    emulator::poll([&] { return running_parity != parity; });
#endif
  }
#endif
};

// Lets TMA see the barriers that this thread has made, after the block's next barrier.
CC_DEVICE void publish_barriers() {
#if CC_WGMMA
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
}

// True in one lane, once the whole warp has come. Unlike a test of the lane's index, this tells the
// compiler that a copy is issued once, which saves it a loop over the lanes.
CC_DEVICE bool elect() {
#if CC_WGMMA
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}"
               : "=r"(elected)::"memory");
  return elected;
#else
  sync_warp();
  return lane_index() == 0;
#endif
}

// A barrier of `kCount` threads. Number 0 is the whole block's.
template <int kNumber, int kCount>
CC_DEVICE void sync_named() {
#if CC_WGMMA
  asm volatile("bar.sync %0, %1;" ::"n"(kNumber), "n"(kCount) : "memory");
#elif defined(CC_EMULATOR)
  emulator::sync_named(kNumber, kCount);
#endif
}

// Waits until this thread's stores, but for the newest `kRunning`, have read their boxes. Their
// shared memory is then free.
template <int kRunning>
CC_DEVICE void await_stores() {
#if CC_WGMMA
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kRunning) : "memory");
#endif
}

// A map is a kernel's parameter, so it may be fetched before the prior kernels have ended.
CC_DEVICE void prefetch([[maybe_unused]] const Map& map) {
#if CC_WGMMA
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
#endif
}

#if CC_WGMMA

#define CC_LOAD_BOX(mode, coordinates, ...)                                                   \
  asm volatile("cp.async.bulk.tensor." mode                                                   \
               ".shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, " coordinates \
               ";" ::"r"(shared_address(to)),                                                 \
               "l"(&map), "r"(shared_address(&landed)), __VA_ARGS__                           \
               : "memory")

// Each starts the copy of one box to `to`, which is aligned to 1024 bytes.
CC_DEVICE void load_tiled(void* to, const Map& map, int x, int y, int z, Barrier& landed) {
  CC_LOAD_BOX("3d.tile", "{%3, %4, %5}], [%2]", "r"(x), "r"(y), "r"(z));
}

// Here a corner always has five axes: the channel, three of space, and the sample.
CC_DEVICE void load_im2col(void* to, const Map& map, int rank, const Corner& c, Barrier& landed) {
  const uint16_t w = c.tap[1], h = c.tap[2], d = c.tap[3];
  if (rank == 3) {
    CC_LOAD_BOX("3d.im2col", "{%3, %4, %5}], [%2], {%6}", "r"(c.at[0]), "r"(c.at[1]), "r"(c.at[4]),
                "h"(w));
  } else if (rank == 4) {
    CC_LOAD_BOX("4d.im2col", "{%3, %4, %5, %6}], [%2], {%7, %8}", "r"(c.at[0]), "r"(c.at[1]),
                "r"(c.at[2]), "r"(c.at[4]), "h"(w), "h"(h));
  } else {
    CC_LOAD_BOX("5d.im2col", "{%3, %4, %5, %6, %7}], [%2], {%8, %9, %10}", "r"(c.at[0]),
                "r"(c.at[1]), "r"(c.at[2]), "r"(c.at[3]), "r"(c.at[4]), "h"(w), "h"(h), "h"(d));
  }
}

#undef CC_LOAD_BOX

CC_DEVICE void store_tiled(const void* from, const Map& map, int x, int y, int z) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.tile.bulk_group [%0, {%2, %3, %4}], [%1]; "
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(shared_address(from)), "r"(x), "r"(y), "r"(z)
      : "memory");
}

#elif defined(CC_EMULATOR)

void load_tiled(void* to, const Map& map, int x, int y, int z, Barrier& landed);
void load_im2col(void* to, const Map& map, int rank, const Corner& corner, Barrier& landed);
void store_tiled(const void* from, const Map& map, int x, int y, int z);

#else  // Only named, in branches that are never compiled.

__device__ void load_tiled(void* to, const Map& map, int x, int y, int z, Barrier& landed);
__device__ void load_im2col(void* to, const Map& map, int rank, const Corner&, Barrier& landed);
__device__ void store_tiled(const void* from, const Map& map, int x, int y, int z);

#endif

}  // namespace causal_conv::gpu::tma
