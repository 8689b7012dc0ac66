// The choices that forward and the weight's gradient share: tile widths, occupancy, the arithmetic
// units and the merging of groups. docs/internals/gemm.md says how to retune them.
#pragma once

#include "gpu/gemm/family.cuh"
#include "gpu/gemm/loaders.cuh"
#include "gpu/gemm/pipeline.cuh"

namespace causal_conv::gpu::gemm {

// Groups are merged up to this many channels. Tensor cores multiply the added zeros almost for
// free, and FMA units do not.
inline constexpr int kWidestMerge = 64, kWidestFmaMerge = 16;

// As many blocks as fit without spills. Narrow tiles need the most, since they have little
// arithmetic to hide their loads behind. A loader that holds its tile in registers leaves fewer.
template <class T, class InputLoader>
constexpr int blocks_per_multiprocessor(int width) {
  const bool lean = sizeof(T) == 2 && !InputLoader::kHoldsTile;
  return width <= (lean ? 64 : 16) ? 3 : 2;
}

// The narrowest tile that covers `channels`, or the one that wastes least on them.
template <class T>
int tile_width_for(int channels) {
  if (channels <= 16) return 16;
  return channels <= 64 || (sizeof(T) == 4 && round_up(channels, 128) - channels >= 64) ? 64 : 128;
}

inline bool uses_tensor_cores(const GeneralParams& p, const Context& context) {
  return has_tensor_cores(context) && (p.dtype != DType::kFloat || p.allow_tf32);
}

// Narrow groups would each fill a fraction of a step and of a tile. Neighbouring ones then run as a
// single group, whose filters are zero outside their own channels.
inline GeneralParams merge_groups(GeneralParams p, const Context& context) {
  const int room = uses_tensor_cores(p, context) ? kWidestMerge : kWidestFmaMerge;
  int count = greater(room / greater(p.in_channels, p.out_channels), 1);
  while (p.groups % count != 0) --count;
  p.groups /= count, p.in_channels *= count, p.out_channels *= count;
  return p;
}

}  // namespace causal_conv::gpu::gemm
