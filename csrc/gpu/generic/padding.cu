// Counts the padding at either end of each row of `seq_idx`, which states skip.
//
// Grid:    a warp for each end of each row.
// Warp:    reads ids from its end inwards, many at once, until it meets a real token.
// Why:     the host cannot know the counts without waiting for the GPU.
#include "core/backends.h"
#include "gpu/device/grid_stride.cuh"

namespace causal_conv::gpu {
namespace {

constexpr int kLoads = 16;  // that a thread has in flight

template <class Id>
__global__ void count_padding_kernel(CC_PARAM View ids, int64_t lanes, int seqlen, int* counts) {
  admit_next_kernel();
  for_each_item(lanes, [&](int64_t lane) {
    const int64_t end = lane / kWarp;
    int count = seqlen;
    for (int64_t first = 0; first < count; first += kLoads * kWarp) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int depth = lesser<int64_t>(first + i * kWarp + lane_index(), seqlen - 1);
        const Id id = *ids.at<Id>(end / 2, 0, end % 2 ? seqlen - 1 - depth : depth);
        count = id < 0 ? count : lesser(count, depth);
      }
      for (int apart = 1; apart < kWarp; apart *= 2)
        count = lesser(count, shuffle_xor(count, apart));
    }
    if (lane_index() == 0) counts[end] = count;
  });
}

}  // namespace

void count_padding(const Sequences& p, int* counts, Context& context) {
  const int64_t lanes = int64_t{p.batch} * 2 * kWarp;
  const auto kernel = p.seq_idx.dtype == DType::kInt32 ? count_padding_kernel<int32_t>
                                                       : count_padding_kernel<int64_t>;
  launch(context, "count_padding", kernel, grid_for_items(lanes), p.seq_idx, lanes, p.seqlen,
         counts);
}

}  // namespace causal_conv::gpu
