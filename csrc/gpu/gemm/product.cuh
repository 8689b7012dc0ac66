// One block's tile of a matrix product, on whichever units the GPU has: wgmma, mma.sync or FMA.
// All three read the same panels and leave their sums in the same kind of fragment. Nothing here
// knows of convolution.
#pragma once

#include <string>

#include "gpu/device/tf32.cuh"
#include "gpu/device/wgmma.cuh"
#include "gpu/gemm/panels.cuh"

namespace causal_conv::gpu::gemm {

inline constexpr int kWidestTile = 256;  // only wgmma has the registers and shared memory for it

// The steps that shared memory holds at once: within 64 KB, or the 99 KB of any GPU from sm_80 on.
CC_INLINE constexpr int stages_for(int sm, int width) {
  return width == kWidestTile ? 4 : sm >= 80 ? 3 : 2;
}

template <class T, int kWidth, bool kTransposedA, bool kTransposedB>
class TileProduct {
 public:
  using A = Operand<T, kTileHeight, kTransposedA>;
  using B = Operand<T, kWidth, kTransposedB>;

  static constexpr bool kByWarpgroup = CC_WGMMA && sizeof(T) == 2;
  // A warp's share, in fragments of 16 x 8. Under mma.sync a squarer one loads fewer operands.
  static constexpr int kDown = kByWarpgroup || kWidth == 16 ? 1 : 2, kAcross = kWidth / kDown / 8;

  FragmentC sums[kDown][kAcross];

  // The row and the column in the tile of `sums[m][n][i]`.
  static CC_DEVICE int row(int m, int i) { return first_row(m) + lane_index() / 4 + i / 2 * 8; }
  static CC_DEVICE int column(int n, int i) {
    return first_column(n) + lane_index() % 4 * 2 + i % 2;
  }

  // The kernel's name in a trace: the product, the units, the tile's width and the loader.
  static std::string name(std::string product, const char* loader, bool tensor_cores,
                          const Context& context) {
    const char* units = !tensor_cores                ? "_fma_"
                        : sizeof(T) == 4             ? "_tf32_"
                        : device_code(context).wgmma ? "_wgmma_"
                                                     : "_mma_";
    return product.append(units).append(std::to_string(kWidth)).append("_").append(loader);
  }

  static int shared_bytes(const Context& context) {
    const int alignment = device_code(context).wgmma ? kAtomBytes : 0;
    return stages_for(device_code(context).sm, kWidth) * kStageBytes + alignment;
  }

  // wgmma needs its panels to start at a whole atom.
  static CC_DEVICE char* shared() {
    char* base = shared_memory<char>();
#if CC_WGMMA
    base += (kAtomBytes - shared_address(base) % kAtomBytes) % kAtomBytes;
#endif
    return base;
  }

  // Adds `steps` products to the sums. `start_b(step, panel)` starts to copy a step's second
  // operand, and `inspect(b)` may read that while it is multiplied.
  template <class LoadA, class StartB, class Inspect>
  CC_DEVICE void accumulate(int steps, bool tensor_cores, LoadA& loader, StartB start_b,
                            Inspect inspect) {
    constexpr int kStages = stages_for(CC_SM, kWidth);
    // With a multiprocessor to itself, a block keeps one step's product running over the barrier.
    constexpr int kRunning = kWidth == kWidestTile ? 1 : 0, kAhead = kStages - 1 - kRunning;
    char* const stages = shared();
    const auto stage = [&](unsigned step) { return stages + step % kStages * kStageBytes; };
    const auto start_copies = [&](int step) CC_INLINE_LAMBDA {
      if (step < steps) start_b(step, stage(step) + A::kBytes), loader.start(step, stage(step));
      commit_copies();
    };

    // ---- Fill the pipeline ----
#pragma unroll 1
    for (int step = 0; step < kAhead; ++step) start_copies(step);
    loader.fetch(0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      // ---- Wait until this step's operands are in, and the stage to refill is free ----
      loader.finish(stage(step));
      await_copies<kAhead - 1>();
      // The fence comes before the next fetch, or it would wait for that one's loads.
      if constexpr (kByWarpgroup) warpgroup::publish_writes();
      if (step + 1 < steps) loader.fetch(step + 1);
      if constexpr (kByWarpgroup) warpgroup::await<kRunning>();
      __syncthreads();

      // ---- Multiply, and start the copies of a later step ----
      const A a{{stage(step)}};
      const B b{{stage(step) + A::kBytes}};
      if constexpr (kByWarpgroup) {
        multiply_by_warpgroup(a, b);
        start_copies(step + kAhead);
      } else {
        start_copies(step + kAhead);
        const bool always = CC_SM >= 80 && sizeof(T) == 2;
        always || (CC_MMA && tensor_cores) ? multiply_by_warp(a, b) : multiply_by_thread(a, b);
      }
      inspect(b);
    }
    if constexpr (kByWarpgroup) warpgroup::await<0>(), warpgroup::pin(sums[0]);
  }

 private:
  static constexpr int kStageBytes = A::kBytes + B::kBytes;
  static_assert(A::kBytes % kAtomBytes == 0 && B::kBytes % kAtomBytes == 0);

  static CC_DEVICE int first_row(int m) { return (threadIdx.x / kWarp / kDown * kDown + m) * 16; }
  static CC_DEVICE int first_column(int n) {
    return (threadIdx.x / kWarp % kDown * kAcross + n) * 8;
  }

  CC_DEVICE void multiply_by_warpgroup(const A& a, const B& b) {
    const int top = threadIdx.x / (4 * kWarp) * 64;
    const uint64_t left = warpgroup::describe(a.at(top, 0), A::Storage::kSlabBytes);
    const uint64_t right = warpgroup::describe(b.at(0, 0), B::Storage::kSlabBytes);
    // A descriptor counts its address in chunks.
    const auto chunks_to = [](int k, bool transposed) {
      return transposed ? k * kSwizzleChunks : k / kChunk<T>;
    };
    warpgroup::begin();
#pragma unroll
    for (int k = 0; k < kTileDepth<T>; k += 16) {
      warpgroup::multiply<T, kTransposedA, kTransposedB>(sums[0], left + chunks_to(k, kTransposedA),
                                                         right + chunks_to(k, kTransposedB));
    }
    warpgroup::commit();
  }

  CC_DEVICE void multiply_by_warp(const A& a, const B& b) {
    const auto fragment = [](const auto& operand, int i, int k) {
      return sizeof(T) == 4 ? round_to_tf32(operand.fragment(i, k)) : operand.fragment(i, k);
    };
    [[maybe_unused]] constexpr int kUnrolled = CC_SM >= 80 && sizeof(T) == 2 ? 4 : 1;
#pragma unroll kUnrolled
    for (int k = 0; k < kTileDepth<T>; k += 2 * kChunk<T>) {
      FragmentA left[kDown];
#pragma unroll
      for (int m = 0; m < kDown; ++m) left[m] = fragment(a, first_row(m), k);
#pragma unroll
      for (int n = 0; n < kAcross; n += 2) {
        const Matrices<4> right = fragment(b, first_column(n), k);
#pragma unroll
        for (int i = 0; i < 2 * kDown; ++i) {
          const FragmentB half{{right.words[i % 2], right.words[i % 2 + 2]}};
          if constexpr (sizeof(T) == 4) {
            mma_tf32(sums[i / 2][n + i % 2], left[i / 2], half);
          } else {
            mma<T>(sums[i / 2][n + i % 2], left[i / 2], half);
          }
        }
      }
    }
  }

  CC_DEVICE void multiply_by_thread(const A& a, const B& b) {
#pragma unroll 1
    for (int k = 0; k < kTileDepth<T>; k += 4) {
      Floats<4> left[kDown][2];
#pragma unroll
      for (int i = 0; i < 2 * kDown; ++i) left[i / 2][i % 2] = a.quad(row(i / 2, i % 2 * 2), k);
#pragma unroll
      for (int j = 0; j < 2 * kAcross; ++j) {
        const Floats<4> right = b.quad(column(j / 2, j % 2), k);
#pragma unroll
        for (int i = 0; i < 2 * kDown; ++i) {
          float& sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
#pragma unroll
          for (int depth = 0; depth < 4; ++depth) {
            sum = Math::fma(left[i / 2][i % 2][depth], right[depth], sum);
          }
        }
      }
    }
  }
};

}  // namespace causal_conv::gpu::gemm
