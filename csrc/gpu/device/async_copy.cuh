// Reads that pass no register: prefetches, and copies from global to shared memory. Those are
// asynchronous from sm_80 on, and elsewhere done at once.
#pragma once

#include "gpu/device/platform.cuh"

namespace causal_conv::gpu {

#if CC_SM >= 80
CC_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}
#endif

// Starts a copy of 16 aligned bytes. Where not `wanted` it writes zeros: `from` may be anything.
CC_DEVICE void copy_async(void* to, const void* from, bool wanted = true) {
#if CC_SM >= 80
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(wanted ? 16 : 0)
               : "memory");
#else
  store_vector(to, wanted ? load_vector<uint4>(from) : uint4{0, 0, 0, 0});
#endif
}

// The same for 2 to 16 bytes, through L1, so that copies which share a sector fetch it once. The
// hardware cannot copy 2 bytes, which are therefore moved at once.
template <int kBytes>
CC_DEVICE void copy_cached_async(void* to, const void* from, bool wanted) {
#if CC_SM >= 80
  if constexpr (kBytes >= 4) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)),
                 "l"(from), "n"(kBytes), "r"(wanted ? kBytes : 0)
                 : "memory");
  } else
#endif
    store_vector(to, wanted ? load_vector<VectorOf<kBytes>>(from) : VectorOf<kBytes>{});
}

// A hint that the line at `address` will soon be read from the cache of that level.
template <int kLevel = 1>
CC_DEVICE void prefetch_if([[maybe_unused]] bool wanted, [[maybe_unused]] const void* address) {
#if CC_SM
  asm volatile(CC_PTX_IF(1, "prefetch.global.L%2 [%0]")::"l"(address), "r"(uint32_t{wanted}),
               "n"(kLevel));
#endif
}

// Makes a group of this thread's copies since the last group.
CC_DEVICE void commit_copies() {
#if CC_SM >= 80
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's groups but the newest `kPending`. Others need a barrier after it.
template <int kPending = 0>
CC_DEVICE void await_copies() {
#if CC_SM >= 80
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

}  // namespace causal_conv::gpu
