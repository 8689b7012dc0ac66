// One block's tile of a matrix product, on whichever units the GPU has: wgmma, mma.sync or plain
// FMA. All three read the same panels and leave their sums in the same kind of fragment.
#pragma once

#include <string>

#include "gpu/device/tf32.cuh"
#include "gpu/device/wgmma.cuh"
#include "gpu/gemm/tiles.cuh"

namespace causal_conv::gpu::gemm {

inline constexpr int kWidestTile = 256;  // only wgmma has the registers and shared memory for it
inline constexpr int kWidestMerge = 64;  // the channels of merged groups
inline constexpr int kAtomBytes = kLineChunks * kLineBytes;

// The steps that shared memory holds at once: within 64 KB, or the 99 KB of any GPU from sm_80 on.
CC_INLINE constexpr int stages_for(int sm, int width) {
  return width == kWidestTile ? 4 : sm >= 80 ? 3 : 2;
}

// As many as registers allow. Narrow tiles have little arithmetic to hide their loads behind.
template <class T, class InputLoader>
constexpr int blocks_per_multiprocessor(int width) {
  const bool lean = sizeof(T) == 2 && !InputLoader::kHoldsTile;
  return width == kWidestTile ? 1 : width <= (lean ? 64 : 16) ? 3 : 2;
}

// The narrowest tile that covers `channels`, or the one that wastes least on them.
template <class T>
int tile_width_for(int channels, const Context& context) {
  if (channels <= 16) return 16;
  if (channels <= 64 || (sizeof(T) == 4 && round_up(channels, 128) - channels >= 64)) return 64;
  const bool widest = sizeof(T) == 2 && round_up(channels, 128) % kWidestTile == 0;
  return widest && device_code(context).wgmma ? kWidestTile : 128;
}

template <class T, class F>
void dispatch_tile_width(int width, F&& f) {
  if constexpr (sizeof(T) == 2 && kMayHaveWgmma) {
    dispatch_value<16, 64, 128, kWidestTile>(width, f);
  } else {
    dispatch_value<16, 64, 128>(width, f);
  }
}

inline bool uses_tensor_cores(const GeneralParams& p, const Context& context) {
  return has_tensor_cores(context) && (p.dtype != DType::kFloat || p.allow_tf32);
}

// Narrow groups would each fill a fraction of a line and of a tile. Neighbouring ones then run as a
// single group, whose filters are zero outside their own channels.
inline GeneralParams merge_groups(GeneralParams p, const Context& context) {
  const int room = uses_tensor_cores(p, context) ? kWidestMerge : 16;
  int count = greater(room / greater(p.in_channels, p.out_channels), 1);
  while (p.groups % count != 0) --count;
  p.groups /= count, p.in_channels *= count, p.out_channels *= count;
  return p;
}

// One step of an operand: `kExtent` rows or columns of the product, by a line's worth of depth.
template <class T, int kExtent, bool kTransposed>
struct Operand {
  using Storage = Panel<T, kTransposed ? kLine<T> : kExtent>;
  static constexpr int kBytes = (kTransposed ? round_up(kExtent, kLine<T>) : kExtent) * kLineBytes;

  Storage panel;

  CC_DEVICE const T* at(int i, int k) const {
    return kTransposed ? panel.at(k, i) : panel.at(i, k);
  }

  // Rows `i` to `i + 15` by two chunks of depth from `k` on, as four 8-row matrices in the order of
  // a FragmentA.
  CC_DEVICE Matrices<4> fragment(int i, int k) const {
    const int lane = lane_index(), down = lane / 8 % 2 * 8, deeper = lane / 16 * kChunk<T>;
    if constexpr (!kTransposed) {
      return load_matrices<4>(at(i + down + lane % 8, k + deeper));
    } else if constexpr (sizeof(T) == 2) {
      return load_matrices<4, true>(at(i + down, k + deeper + lane % 8));
    } else {
      Matrices<4> m;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        m.words[j] = load_vector<uint32_t>(at(i + j % 2 * 8 + lane / 4, k + j / 2 * 4 + lane % 4));
      }
      return m;
    }
  }

  // Four values of depth from `k` on.
  CC_DEVICE Floats<4> quad(int i, int k) const {
    if constexpr (kTransposed) {
      Floats<4> values;
#pragma unroll
      for (int j = 0; j < 4; ++j) values[j] = Math::widen(*at(i, k + j));
      return values;
    } else {
      return Pack<T, 4>::load(at(i, k)).widen();
    }
  }
};

template <class T, int kWidth, bool kTransposedA, bool kTransposedB>
class TileProduct {
 public:
  using A = Operand<T, kTileHeight, kTransposedA>;
  using B = Operand<T, kWidth, kTransposedB>;

  static constexpr bool kByWarpgroup = CC_WGMMA && sizeof(T) == 2;
  // A warp's share, in fragments of 16 x 8. Under mma.sync a squarer one loads fewer operands.
  static constexpr int kDown = kByWarpgroup || kWidth == 16 ? 1 : 2, kAcross = kWidth / kDown / 8;

  FragmentC sums[kDown][kAcross];

  // The place in the tile of `sums[m][n][i]`.
  static CC_DEVICE int row(int m, int i) { return first_row(m) + lane_index() / 4 + i / 2 * 8; }
  static CC_DEVICE int column(int n, int i) {
    return first_column(n) + lane_index() % 4 * 2 + i % 2;
  }

  // For people: the units, the tile, and how the input is read.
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

#pragma unroll 1
    for (int step = 0; step < kAhead; ++step) start_copies(step);
    loader.fetch(0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      loader.finish(stage(step));
      await_copies<kAhead - 1>();
      // Before the next fetch, whose loads this would wait for.
      if constexpr (kByWarpgroup) warpgroup::publish_writes();
      if (step + 1 < steps) loader.fetch(step + 1);
      if constexpr (kByWarpgroup) warpgroup::await<kRunning>();
      __syncthreads();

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
      return transposed ? k * kLineChunks : k / kChunk<T>;
    };
    warpgroup::begin();
#pragma unroll
    for (int k = 0; k < kLine<T>; k += 16) {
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
    for (int k = 0; k < kLine<T>; k += 2 * kChunk<T>) {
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
    for (int k = 0; k < kLine<T>; k += 4) {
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
