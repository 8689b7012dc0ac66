// An update of one token a sequence, in the layouts that models and servers use:
//
//   y[c] = epilogue(bias[c] + sum_k tap[c, k] * (state[c, :], u[c])[k])
//   state[c, :] moves on by u[c]
//
// Grid:    one thread for each sequence and pack of 4 channels.
// Thread:  loads its slot's index, then everything else at once. It stores the token and the state.
// Memory:  no shared memory.
// Why:     a small batch runs one warp on each scheduler, so every instruction and every round trip
//          to memory shows in its time. So the state's shape is a template parameter here, and the
//          launcher does what arithmetic it can.
#include "gpu/short/serving/decode.cuh"

namespace causal_conv::gpu::short_filter {
namespace {

constexpr int kThreads = 128;

template <class Shape>
__global__ void CC_BOUNDS(kThreads, 1) decode_kernel(CC_PARAM DecodeParams p) {
  using T = typename Shape::T;
  const auto [row, pack] = p.packs.divide(blockIdx.x * kThreads + threadIdx.x);
  if (row >= p.batch) return;
  const uint32_t channel = pack * kDecodeChannels;
  const Decoded token = decode_token<Shape, true>(p, row, channel, true);
  Pack<T, kDecodeChannels>::narrow(token.filled(token.y))
      .store_if(true, p.y.at(row, channel * sizeof(T)));
}

// Whether `view` holds rows of `count` elements back to back, from an aligned address.
bool is_dense(const View& view, int count) {
  return view.time_stride == 1 && view.channel_stride == count && is_aligned(view.data, 16) &&
         view.batch_stride * size_of(view.dtype) % 16 == 0;
}

}  // namespace

Refusal Decode::refuse(const DepthwiseParams& p, const DepthwiseGrads&) {
  const States& states = p.states;
  const View& pool = states.initial;
  const bool in_place =
      pool && pool.data == states.final.data && states.initial_len == states.final_len;
  if (p.seqlen != 1 || !in_place) return "anything but an update of one token";
  if (p.width < 2 || p.width > 4 || columns_in_use(p) > p.width)
    return "this width or length of state";
  if (p.dim > 1 << 24 || p.batch > kMaxGridThreads / p.dim) return "a tensor this large";
  const auto fits = [&](const View& view) {
    return (view.dtype == p.x.dtype || view.dtype == DType::kFloat) &&
           greater(view.batch_stride, view.time_stride) <= kMaxStride;
  };
  const auto packs = [&](const View& view) {
    return fits(view) && packs_channels(view, kDecodeChannels);
  };
  const bool dense = p.dim % kDecodeChannels == 0 && all_token_views(p, {}, packs) &&
                     fits(p.weight) && is_dense(p.weight, p.width) &&
                     (!p.bias || (p.bias.dtype == p.weight.dtype && packs(p.bias))) && fits(pool) &&
                     (is_dense(pool, columns_in_use(p)) || packs(pool));
  return dense ? nullptr : "this layout or mix of dtypes";
}

void Decode::forward(const DepthwiseParams& p, Context& context) {
  const DecodeParams params = decode_params(p);
  const Grid grid{ceil_div(int64_t{p.batch} * params.packs.value(), kThreads), kThreads};
  dispatch_decode<2, 3, 4>(p, [&]<class Shape>(Shape) {
    launch(context, "decode", decode_kernel<Shape>, grid, params);
  });
}

}  // namespace causal_conv::gpu::short_filter
