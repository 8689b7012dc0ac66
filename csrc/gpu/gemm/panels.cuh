// How the operands of a matrix product lie in shared memory. Nothing here knows of convolution.
#pragma once

#include "gpu/device/mma.cuh"

namespace causal_conv::gpu::gemm {

// A block is two warpgroups, and each takes 64 rows of the tile, as wgmma prescribes.
inline constexpr int kThreads = 256, kTileHeight = 128;
static_assert(kTileHeight == kThreads / (4 * kWarp) * 64);
// Data moves in chunks. The swizzle permutes the 8 chunks of a row, and repeats after an atom.
inline constexpr int kChunkBytes = 16, kSwizzleBytes = 128,
                     kSwizzleChunks = kSwizzleBytes / kChunkBytes;
inline constexpr int kAtomBytes = kSwizzleChunks * kSwizzleBytes;
// The chunks of the first operand that a thread loads in one step.
inline constexpr int kThreadChunks = kTileHeight * kSwizzleChunks / kThreads;

// The elements of a chunk.
template <class T>
inline constexpr int kChunk = kChunkBytes / sizeof(T);
// A product advances along its inner dimension by steps of this many elements.
template <class T>
inline constexpr int kTileDepth = kSwizzleBytes / sizeof(T);

// The 128-byte swizzle that Hopper's tensor cores read. It puts the same chunk of eight consecutive
// rows in eight different groups of banks, so that reading down a column has no bank conflict.
CC_INLINE unsigned swizzled(unsigned row, unsigned byte) {
  return row * kSwizzleBytes + (byte ^ row % kSwizzleChunks * kChunkBytes);
}

// A swizzled matrix of `kRows` rows. Each 128 bytes of its width make a slab, stored as a whole.
template <class T, int kRows>
struct Panel {
  static constexpr int kSlabBytes = kRows * kSwizzleBytes;

  char* data;

  // In bytes.
  static CC_DEVICE unsigned offset(unsigned row, unsigned column) {
    const unsigned byte = column * sizeof(T);
    return byte / kSwizzleBytes * kSlabBytes + swizzled(row, byte % kSwizzleBytes);
  }
  CC_DEVICE T* at(unsigned row, unsigned column) const {
    return reinterpret_cast<T*>(data + offset(row, column));
  }
  // The element `rows` below another, whose row is a multiple of a larger power of two. This takes
  // one instruction, and no register that outlives it.
  CC_DEVICE const T* below(unsigned offset, int rows) const {
    return reinterpret_cast<T*>(data + (offset ^ rows * kChunkBytes) + rows * kSwizzleBytes);
  }
};

// One step of an operand: `kExtent` rows or columns of the product, by kTileDepth<T> of depth.
// A transposed operand is MN-major: its panel has a row for each value of depth.
template <class T, int kExtent, bool kTransposed>
struct Operand {
  using Storage = Panel<T, kTransposed ? kTileDepth<T> : kExtent>;
  static constexpr int kBytes =
      (kTransposed ? round_up(kExtent, kTileDepth<T>) : kExtent) * kSwizzleBytes;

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
      // A lane takes two neighbouring depths, so that the warp's loads meet no bank twice. That
      // reorders the sum, which is right because floats are only transposed in both operands.
      // Whole slabs and atoms only add to an address, so that all fragments share a few registers.
      const unsigned own = Storage::offset(lane % 4 * 2, lane / 4) ^ i % kTileDepth<T> * sizeof(T);
      const Storage atom{panel.data + i / kTileDepth<T> * Storage::kSlabBytes + k * kSwizzleBytes};
      Matrices<4> m;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        m.words[j] = load_vector<uint32_t>(atom.below(own ^ j % 2 * 8 * sizeof(T), j / 2));
      }
      return m;
    }
  }

  // Four values of depth from `k` on.
  CC_DEVICE Floats<4> quad(int i, int k) const {
    if constexpr (kTransposed) {
      Floats<4> values;
#pragma unroll
      for (int j = 0; j < 4; ++j) values[j] = Math::widen(*panel.below(panel.offset(k, i), j));
      return values;
    } else {
      return Pack<T, 4>::load(at(i, k)).widen();
    }
  }

  // The quads of an even `i` and of the next. Transposed, the two share each load.
  CC_DEVICE void load_quads(Floats<4> (&quads)[2], int i, int k) const {
    if constexpr (kTransposed) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const Floats<2> pair = Pack<T, 2>::load(panel.below(panel.offset(k, i), j)).widen();
        quads[0][j] = pair[0], quads[1][j] = pair[1];
      }
    } else {
      quads[0] = quad(i, k), quads[1] = quad(i + 1, k);
    }
  }
};

}  // namespace causal_conv::gpu::gemm
