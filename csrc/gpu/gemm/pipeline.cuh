// The pipeline that any GPU can run: all threads of a block load a step's operands, and all
// multiply them. ring.cuh is its counterpart for TMA.
#pragma once

#include "gpu/gemm/tile.cuh"

namespace causal_conv::gpu::gemm {

// The steps that shared memory holds at once: within 64 KB, or the 99 KB of any GPU from sm_80 on.
CC_INLINE constexpr int stages_for(int sm) { return sm >= 80 ? 3 : 2; }

template <class T, int kWidth, bool kTransposedA, bool kTransposedB>
struct Pipeline {
  using Sums = Tile<T, kWidth, CC_WGMMA && sizeof(T) == 2>;
  using A = Operand<T, kTileHeight, kTransposedA>;
  using B = Operand<T, kWidth, kTransposedB>;
  static constexpr int kStageBytes = A::kBytes + B::kBytes;
  static_assert(A::kBytes % kAtomBytes == 0 && B::kBytes % kAtomBytes == 0);

  static int shared_bytes(const Context& context) {
    return stages_for(device_code(context).sm) * kStageBytes + alignment_bytes(context);
  }

  // Adds `steps` products to the tile. `start_b(step, panel)` starts to copy a step's second
  // operand, and `inspect(b)` may read that while it is multiplied.
  template <class LoadA, class StartB, class Inspect>
  static CC_DEVICE void accumulate(Sums& tile, int steps, bool tensor_cores, LoadA& loader,
                                   StartB start_b, Inspect inspect) {
    constexpr int kStages = stages_for(CC_SM), kAhead = kStages - 1;
    char* const stages = aligned_shared_memory();
    const auto stage = [&](unsigned step) { return stages + step % kStages * kStageBytes; };
    const auto start_copies = [&](int step) CC_INLINE_LAMBDA {
      if (step < steps) start_b(step, stage(step) + A::kBytes), loader.start(step, stage(step));
      commit_copies();
    };

    // ---- Fill the pipeline ----
#pragma unroll 1
    for (int step = 0; step < kAhead; ++step) start_copies(step);
    loader.fetch(0);
#if CC_WGMMA
    __builtin_assume(steps > 0);  // or ptxas would make every product wait for the last
#endif
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      // ---- Wait until this step's operands are in, and the stage to refill is free ----
      loader.finish(stage(step));
      await_copies<kAhead - 1>();
      // The fence comes before the next fetch, or it would wait for that one's loads.
      if constexpr (Sums::kByWarpgroup) warpgroup::publish_writes();
      if (step + 1 < steps) loader.fetch(step + 1);
      tile.template await<0>();
      __syncthreads();

      // ---- Multiply, and start the copies of a later step ----
      const typename Sums::template Operands<kTransposedA, kTransposedB> operands(
          stage(step), stage(step) + A::kBytes, threadIdx.x / kWarp);
      if constexpr (Sums::kByWarpgroup) {
        tile.multiply_on_tensor_cores(operands);
        start_copies(step + kAhead);
      } else {
        start_copies(step + kAhead);
        const bool always = CC_SM >= 80 && sizeof(T) == 2;
        always || (CC_MMA && tensor_cores) ? tile.multiply_on_tensor_cores(operands)
                                           : tile.multiply_by_thread(operands.a, operands.b);
      }
      inspect(operands.b);
    }
    tile.finish();
  }
};

}  // namespace causal_conv::gpu::gemm
