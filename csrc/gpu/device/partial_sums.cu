// Adds up the parts of a filter's gradient: dweight[f, k] = sum of sums[part, k, c] over all parts,
// and over the channels c that share filter f.
//
// Grid:    a block for one tap of 32 filters, or for one tap of a filter that many channels share.
//          The blocks of the bias come last.
// Thread:  adds its warp's share of the parts, with 16 loads in flight.
// Memory:  the warps' sums meet in shared memory, in a fixed order.
#include "gpu/device/math.cuh"
#include "gpu/device/partial_sums.cuh"

namespace causal_conv::gpu {
namespace {

constexpr int kMaxSlices = 32;
constexpr int kBatch = 16;  // loads that a thread has in flight

// From this many channels a filter on, a block is better spent on one filter than on 32.
CC_INLINE bool is_widely_shared(int channels_per_filter) { return channels_per_filter >= 8; }

// The sum over the block's warps of each lane's `value`, in the first warp.
template <class Real>
CC_DEVICE Real sum_slices(Real value) {
  Real* slices = shared_memory<Real>();
  slices[threadIdx.x] = value;
  __syncthreads();
  if (threadIdx.x >= kWarp) return 0;
  for (unsigned other = threadIdx.x + kWarp; other < blockDim.x; other += kWarp)
    value += slices[other];
  return value;
}

template <class Real>
__global__ void CC_BOUNDS(kMaxSlices* kWarp, 1)
    partial_sums_kernel(CC_PARAM PartialSums<Real> sums, CC_PARAM View dweight, CC_PARAM View dbias,
                        int channels_per_filter, unsigned tap_blocks) {
  const int lane = lane_index(), slice = threadIdx.x / kWarp, width = sums.taps - 1;
  const bool is_bias = blockIdx.x >= tap_blocks;
  const int tap = is_bias ? width : blockIdx.x % width;
  const int64_t group = is_bias ? blockIdx.x - tap_blocks : blockIdx.x / width;
  const int channels = is_bias ? 1 : channels_per_filter;
  const bool together = is_widely_shared(channels);
  const int64_t target = together ? group : group * kWarp + lane;
  const bool exists = target * channels < sums.dim;

  const int64_t part_stride = int64_t{sums.taps} * sums.dim;

  await_prior_kernels();
  Real sum = 0;
  for (int c = together ? lane : 0; exists && c < channels; c += together ? kWarp : 1) {
    const int channel = static_cast<int>(target * channels + c);
    for (int64_t part = slice * kBatch; part < sums.parts; part += blockDim.x / kWarp * kBatch) {
      const int count = static_cast<int>(lesser<int64_t>(sums.parts - part, kBatch));
      const Real* address = &sums.at(part, tap, channel);
      Real values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i, address += part_stride) values[i] = i < count ? *address : 0;
#pragma unroll
      for (const Real value : values) sum += value;
    }
  }
  sum = sum_slices(sum);
  if (slice != 0) return;
  if (together) sum = warp_sum(sum);
  if (exists && (!together || lane == 0))
    store_any<Math>(is_bias ? dbias : dweight, 0, target, is_bias ? 0 : tap, sum);
}

}  // namespace

template <class Real>
void PartialSums<Real>::reduce(const View& dweight, const View& dbias, int channels_per_filter,
                               Context& context) const {
  const int filters_of_block = is_widely_shared(channels_per_filter) ? 1 : kWarp;
  const int64_t tap_blocks =
      ceil_div(int64_t{dim} / channels_per_filter, filters_of_block) * (taps - 1);
  const int64_t bias_blocks = dbias ? ceil_div(int64_t{dim}, kWarp) : 0;
  const int threads =
      static_cast<int>(clamp<int64_t>(ceil_div(parts, kBatch), 1, kMaxSlices)) * kWarp;
  const Grid grid{tap_blocks + bias_blocks, threads, threads * int{sizeof(Real)}};
  launch(context, "reduce_partial_sums", partial_sums_kernel<Real>, grid, *this, dweight, dbias,
         channels_per_filter, static_cast<unsigned>(tap_blocks));
}

template void PartialSums<float>::reduce(const View&, const View&, int, Context&) const;
template void PartialSums<double>::reduce(const View&, const View&, int, Context&) const;

}  // namespace causal_conv::gpu
