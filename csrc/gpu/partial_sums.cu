#include "gpu/math.cuh"
#include "gpu/partial_sums.cuh"

namespace causal_conv::gpu {
namespace {

constexpr int kSlices = 8;

// A block takes one tap of 32 filters. Each of its warps adds every eighth part.
template <class Real>
__global__ void reduce_kernel(CC_PARAM PartialSums<Real> sums, CC_PARAM View dweight,
                              CC_PARAM View dbias, int channels_per_filter) {
  const int lane = threadIdx.x % kWarp, slice = threadIdx.x / kWarp;
  const int tap = blockIdx.x % sums.taps;
  const bool is_bias = tap == sums.taps - 1;
  if (is_bias && !dbias) return;
  const int channels = is_bias ? 1 : channels_per_filter;
  const int64_t target = int64_t{blockIdx.x / sums.taps} * kWarp + lane;
  const bool exists = target * channels < sums.dim;

  await_prior_kernels();
  Real sum = 0;
  for (int c = 0; exists && c < channels; ++c) {
    const int channel = static_cast<int>(target * channels + c);
#pragma unroll 8
    for (int64_t part = slice; part < sums.parts; part += kSlices)
      sum += sums.at(part, tap, channel);
  }
  Real* slices = shared_memory<Real>();
  slices[threadIdx.x] = sum;
  __syncthreads();
  if (slice != 0 || !exists) return;
  for (int other = 1; other < kSlices; ++other) sum += slices[other * kWarp + lane];
  store_any<Math>(is_bias ? dbias : dweight, 0, target, is_bias ? 0 : tap, sum);
}

}  // namespace

template <class Real>
void reduce_partial_sums(const Conv1dParams& p, const Conv1dGrads& g, const PartialSums<Real>& sums,
                         Context& context) {
  constexpr int kThreads = kSlices * kWarp;
  const Grid grid{ceil_div(int64_t{p.dim}, kWarp) * sums.taps, kThreads, kThreads * sizeof(Real)};
  launch(context, "reduce_partial_sums", reduce_kernel<Real>, grid, sums, g.dweight, g.dbias,
         p.channels_per_filter);
}

template void reduce_partial_sums(const Conv1dParams&, const Conv1dGrads&,
                                  const PartialSums<float>&, Context&);
template void reduce_partial_sums(const Conv1dParams&, const Conv1dGrads&,
                                  const PartialSums<double>&, Context&);

}  // namespace causal_conv::gpu
