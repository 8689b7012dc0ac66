// One block's tile of a matrix product, on whichever units the GPU has: wgmma, mma.sync or FMA.
// All three read the same panels and leave their sums in the same kind of fragment. Nothing here
// knows of convolution.
#pragma once

#include <string>

#include "gpu/device/tf32.cuh"
#include "gpu/device/wgmma.cuh"
#include "gpu/gemm/panels.cuh"

namespace causal_conv::gpu::gemm {

// One instruction of the tensor cores goes this deep.
template <class T>
inline constexpr int kMmaDepth = 2 * kChunk<T>;

// With `kWarpgroups` a warp has 16 whole rows, as under wgmma, which the emulator follows too.
template <class T, int kTileWidth, bool kWarpgroups>
struct Tile {
  static constexpr int kWidth = kTileWidth;
  static constexpr bool kByWarpgroup = kWarpgroups && CC_WGMMA;
  // A warp's share, in fragments of 16 x 8. Under mma.sync a squarer one loads fewer operands.
  static constexpr int kDown = kWarpgroups || kWidth == 16 ? 1 : 2, kAcross = kWidth / kDown / 8;

  FragmentC sums[kDown][kAcross];

  // The row and the column in the tile of `sums[m][n][i]`.
  static CC_DEVICE int row(int m, int i) { return first_row(m) + lane_index() / 4 + i / 2 * 8; }
  static CC_DEVICE int column(int n, int i) {
    return first_column(n) + lane_index() % 4 * 2 + i % 2;
  }
  static CC_DEVICE int first_row(int m) { return (threadIdx.x / kWarp / kDown * kDown + m) * 16; }
  static CC_DEVICE int first_column(int n) {
    return (threadIdx.x / kWarp % kDown * kAcross + n) * 8;
  }

  // The operands of a step, as the tensor cores address them.
  template <bool kTransposedA, bool kTransposedB>
  struct Operands {
    Operand<T, kTileHeight, kTransposedA> a;
    Operand<T, kWidth, kTransposedB> b;
    uint32_t left = 0, right = 0;  // a warpgroup's descriptors

    CC_DEVICE Operands(char* first, char* second, int warp) : a{{first}}, b{{second}} {
      if constexpr (kByWarpgroup) {
        // The second warpgroup's rows begin as far into a transposed panel as into a plain one.
        const char* rows = first + warp / 4 * (kTileHeight / 2 * kSwizzleBytes);
        left = warpgroup::describe(rows, a.panel.kSlabBytes);
        right = warpgroup::describe(second, b.panel.kSlabBytes);
      }
    }

    CC_DEVICE Operands further_by(int a_chunks, int b_chunks) const {
      Operands moved = *this;
      moved.a.panel.data += a_chunks * kChunkBytes, moved.b.panel.data += b_chunks * kChunkBytes;
      moved.left += a_chunks, moved.right += b_chunks;
      return moved;
    }
  };

  // Each adds the product of one step's operands. Warpgroups only start theirs: see `await`.
  // A step that is not `kWhole` ends at `depth`. With `starts`, each instruction finds its part of
  // the first operand that many chunks into the panel.
  template <bool kWhole = true, bool kTransposedA, bool kTransposedB, class Starts = std::nullptr_t>
  CC_DEVICE void multiply_on_tensor_cores(const Operands<kTransposedA, kTransposedB>& operands,
                                          int depth = kTileDepth<T>, Starts starts = nullptr) {
    if constexpr (kByWarpgroup) {
      const auto deeper = [](uint32_t matrix, int k, bool transposed) {
        return matrix + (transposed ? k * kSwizzleChunks : k / kChunk<T>);
      };
      const auto multiply = [&](int k) CC_INLINE_LAMBDA {
        uint32_t left = deeper(operands.left, k, kTransposedA);
        if constexpr (std::is_pointer_v<Starts>) left = operands.left + starts[k / kMmaDepth<T>];
        warpgroup::multiply<T, kTransposedA, kTransposedB>(sums[0], left,
                                                           deeper(operands.right, k, kTransposedB));
      };
      // ptxas makes every product wait for the last, unless each branch has its own `begin`.
      if constexpr (kWhole) {
        warpgroup::begin();
#pragma unroll
        for (int k = 0; k < kTileDepth<T>; k += kMmaDepth<T>) multiply(k);
        warpgroup::commit();
      } else {
        int k = 0;
#pragma unroll 1
        do {
          warpgroup::begin(), multiply(k), warpgroup::commit();
        } while ((k += kMmaDepth<T>) < depth);
      }
    } else {
      multiply_by_warp(operands.a, operands.b, depth, starts);
    }
  }

  template <class A, class B>
  CC_DEVICE void multiply_by_thread(const A& a, const B& b) {
#pragma unroll 1
    for (int k = 0; k < kTileDepth<T>; k += 4) {
      Floats<4> left[kDown][2];
#pragma unroll
      for (int i = 0; i < 2 * kDown; ++i) left[i / 2][i % 2] = a.quad(row(i / 2, i % 2 * 2), k);
      Floats<4> right[2];
#pragma unroll
      for (int j = 0; j < 2 * kAcross; ++j) {
        if (j % 2 == 0) b.load_quads(right, column(j / 2, 0), k);
#pragma unroll
        for (int i = 0; i < 2 * kDown; ++i) {
          float& sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
#pragma unroll
          for (int depth = 0; depth < 4; ++depth) {
            sum = Math::fma(left[i / 2][i % 2][depth], right[j % 2][depth], sum);
          }
        }
      }
    }
  }

  // Waits for all steps' products but the newest `kRunning`.
  template <int kRunning>
  CC_DEVICE void await() {
    if constexpr (kByWarpgroup) warpgroup::await<kRunning>();
  }
  // After this the sums may be read.
  CC_DEVICE void finish() {
    if constexpr (kByWarpgroup) warpgroup::await<0>(), warpgroup::pin(sums[0]);
  }

 private:
  template <class A, class B, class Starts>
  CC_DEVICE void multiply_by_warp(const A& a, const B& b, int depth, Starts starts) {
    const auto fragment = [](const auto& operand, int i, int k) {
      return sizeof(T) == 4 ? round_to_tf32(operand.fragment(i, k)) : operand.fragment(i, k);
    };
    [[maybe_unused]] constexpr int kUnrolled = CC_SM >= 80 && sizeof(T) == 2 ? 4 : 1;
#pragma unroll kUnrolled
    for (int k = 0; k < depth; k += kMmaDepth<T>) {
      FragmentA left[kDown];
#pragma unroll
      for (int m = 0; m < kDown; ++m) {
        if constexpr (std::is_pointer_v<Starts>) {
          const int start = starts[k / kMmaDepth<T>];
          left[m] = fragment(a, first_row(m) + start / kSwizzleChunks,
                             start % kSwizzleChunks * kChunk<T>);
        } else {
          left[m] = fragment(a, first_row(m), k);
        }
      }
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
};

// A kernel's name in a trace: the product, the units, the tile's width and the loader.
template <class T>
std::string kernel_name(std::string product, bool tensor_cores, int width, const char* loader,
                        const Context& context) {
  const char* units = !tensor_cores                ? "_fma_"
                      : sizeof(T) == 4             ? "_tf32_"
                      : device_code(context).wgmma ? "_wgmma_"
                                                   : "_mma_";
  return product.append(units).append(std::to_string(width)).append("_").append(loader);
}

// The block's shared memory from a whole atom on, which wgmma and TMA need. That may skip up to
// `alignment_bytes`.
CC_DEVICE char* aligned_shared_memory() {
  char* base = shared_memory<char>();
#if CC_WGMMA
  base += (kAtomBytes - shared_address(base) % kAtomBytes) % kAtomBytes;
#endif
  return base;
}

inline int alignment_bytes(const Context& context) {
  return device_code(context).wgmma ? kAtomBytes : 0;
}

}  // namespace causal_conv::gpu::gemm
