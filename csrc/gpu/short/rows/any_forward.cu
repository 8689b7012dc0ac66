// Convolution of the channel-first rows that channel_first_forward.cu does not take, forward: most
// dilations, and fused or masked tensors that are not aligned alike. The formula is the same.
//
// Grid:    a warp for each tile of one row.
// Thread:  takes every 32nd token, so a tap is one address and the steps are constant offsets.
// Memory:  the tile's inputs with their halo, as they lie in memory. Where the taps are further
//          apart than a tile is long, each has a tile of inputs of its own.
// Why:     in shared memory a tap can lie at any distance, and a row can start anywhere.
#include "gpu/device/excerpt.cuh"
#include "gpu/short/rows/row.cuh"

namespace causal_conv::gpu::short_filter {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarp;
// Longer tiles spend less on their set-up and their halo, and leave fewer warps resident.
constexpr int kMostTokens = 1024, kMostWarpBytes = 7 << 10;
// A lane takes this many steps together. They make a *batch* of the warp's tokens.
constexpr int kBatchSteps = 4, kBatch = kBatchSteps * kWarp;

struct ForwardPlan {
  int tokens;  // of a tile
  // The inputs are staged as one excerpt, or as one for each tap, oldest first.
  int excerpts, halo, excerpt_pitch;
  int gates, side, masks, warp_bytes;  // offsets into a warp's shared memory, and its size
  const void *x_end, *gate_end, *side_end;
  Divisor tiles_per_row, channels;

  explicit ForwardPlan(const DepthwiseParams& p) : channels(p.dim) {
    const int size = size_of(p.x.dtype);
    for (tokens = kMostTokens;; tokens /= 2) {
      const bool apart = p.dilation >= tokens;
      excerpts = apart ? p.width : 1, halo = apart ? 0 : p.history();
      excerpt_pitch = excerpt_bytes(tokens + halo, size);
      gates = excerpts * excerpt_pitch, side = gates * (p.gated() ? 2 : 1);
      masks = side + (fusion_of(p) == Fusion::kNone ? 0 : excerpt_bytes(tokens, size));
      warp_bytes = masks + (needs_tap_masks(p, {}) ? tokens : 0);
      if (warp_bytes <= kMostWarpBytes || tokens == kBatch) break;
    }
    const auto end = [&](const View& view, int length) {
      return view ? static_cast<const char*>(view.data) + span_of(p, view, length) * size : nullptr;
    };
    x_end = end(p.x, p.seqlen), gate_end = end(p.in_gate, p.seqlen);
    side_end = end(side_input(p, fusion_of(p)), p.out_len);
    tiles_per_row = Divisor(ceil_div(p.out_len, tokens));
  }
};

template <class T>
CC_DEVICE Floats<kBatchSteps> load_batch(const T* first) {
  Floats<kBatchSteps> values;
#pragma unroll
  for (int step = 0; step < kBatchSteps; ++step)
    values[step] = Pack<T, 1>::load(first + step * kWarp).widen()[0];
  return values;
}

template <class T, int kTaps>
__global__ void CC_BOUNDS(kThreads, 8)
    channel_first_any_forward_kernel(CC_PARAM DepthwiseParams p, CC_PARAM ForwardPlan plan,
                                     CC_PARAM TapMasks masks) {
  // The shuffle shows the compiler that the warp agrees on its tile.
  const int lane = lane_index(), warp = shuffle<int>(threadIdx.x / kWarp, 0);
  const auto place = plan.tiles_per_row.divide(blockIdx.x * kWarps + warp);
  const auto split = plan.channels.divide(place.quotient);
  const int row = split.quotient, channel = split.remainder;
  if (row >= p.batch) return;
  const int first = place.remainder * plan.tokens, tokens = lesser(p.out_len - first, plan.tokens);
  const Fusion fusion = fusion_of(p);
  char* shared = shared_memory<char>() + warp * plan.warp_bytes;
  const auto staged = [&](int offset, int excerpt = 0) {
    return reinterpret_cast<T*>(shared + offset + excerpt * plan.excerpt_pitch);
  };
  const T *x = element<T>(p.x, row, channel), *gate = element<T>(p.in_gate, row, channel);
  const auto inputs = [&](const T* of, int excerpt) {
    return Excerpt<T, kWarp>(of, p.seqlen, first - p.pad_left + excerpt * p.dilation,
                             tokens + plan.halo);
  };

  // ---- Stage the tile ----
  await_prior_kernels();
#pragma unroll 1
  for (int i = 0; i < plan.excerpts; ++i) {
    inputs(x, i).request(staged(0, i), plan.x_end);
    if (p.gated()) inputs(gate, i).request(staged(plan.gates, i), plan.gate_end);
  }
  const T* side = staged(plan.side) + lane;
  if (fusion != Fusion::kNone) {
    const Excerpt<T, kWarp> excerpt(element<T>(side_input(p, fusion), row, channel), p.out_len,
                                    first, tokens);
    excerpt.request(staged(plan.side), plan.side_end);
    side += excerpt.skew();
  }
#pragma unroll 1
  for (int i = lane * 16; masks.data && i < tokens; i += kWarp * 16)
    copy_async(shared + plan.masks + i, masks.of(row) + first + i);
  commit_copies();
  const Filter<kTaps, 1> filter(p, channel);
  await_copies();
  sync_warp();

  // ---- Make it the filter's input ----
#pragma unroll 1
  for (int i = 0; i < plan.excerpts; ++i) {
    inputs(x, i).clip(staged(0, i));
    if (!p.gated()) continue;
    inputs(gate, i).clip(staged(plan.gates, i));
    sync_warp();
    T* values = staged(0, i) + inputs(x, i).skew();
    const T* gates = staged(plan.gates, i) + inputs(gate, i).skew();
#pragma unroll 4
    for (int t = lane; t < tokens + plan.halo; t += kWarp) {
      const Input<T, 1, true> input{Pack<T, 1>::load(values + t), Pack<T, 1>::load(gates + t)};
      Pack<T, 1>::narrow(input.widen()).store(values + t);
    }
  }
  sync_warp();
  const T* taps[kTaps];
#pragma unroll
  for (int lag = 0; lag < kTaps; ++lag) {
    // A tap that the filter lacks reads the oldest input again, and is then left out.
    const int tap = greater(p.width - 1 - lag, 0), excerpt = plan.halo ? 0 : tap;
    taps[lag] =
        staged(0, excerpt) + inputs(x, excerpt).skew() + (tap - excerpt) * p.dilation + lane;
  }

  // ---- Compute it a batch at a time ----
  T* y = element<T>(p.y, row, channel) + first + lane;
  const auto compute = [&](auto masked) CC_INLINE_LAMBDA {
    constexpr bool kMasked = decltype(masked)::value;
#pragma unroll 1
    for (int done = 0; done < tokens; done += kBatch) {
      uint32_t own_masks[kBatchSteps]{};
#pragma unroll
      for (int step = 0; kMasked && step < kBatchSteps; ++step)
        own_masks[step] = static_cast<uint8_t>(shared[plan.masks + done + step * kWarp + lane]);
      auto z = splat<kBatchSteps>(filter.bias[0]);
#pragma unroll
      for (int lag = kTaps - 1; lag >= 0; --lag) {
        auto u = load_batch(taps[lag] + done);
#pragma unroll
        for (int step = 0; kMasked && lag > 0 && step < kBatchSteps; ++step)
          u[step] = counts(own_masks[step], lag) ? u[step] : 0;
        z = fma_if(has_tap<kTaps>(p.width, lag), splat<kBatchSteps>(filter.taps[lag][0]), u, z);
      }
      z = fusion == Fusion::kNone
              ? activate<Math>(p.activation, z)
              : epilogue<Math>(fusion, p.activation, z, load_batch(side + done));
#pragma unroll
      for (int step = 0; step < kBatchSteps; ++step) {
        const uint32_t mask = kMasked ? own_masks[step] : all_taps(1);
        masked_output<T>(mask, Floats<1>{z[step]})
            .store_if((step * kWarp < tokens - lane - done) & (mask != kPrefixToken),
                      y + step * kWarp);
      }
      y += kBatch;
    }
  };
  masks.data ? compute(std::true_type{}) : compute(std::false_type{});
}

}  // namespace

void ChannelFirstAny::forward(const DepthwiseParams& p, Context& context) {
  const TapMasks masks = build_tap_masks(p, {}, 1, context);
  const ForwardPlan plan(p);
  const Grid grid{ceil_div(int64_t{p.batch} * p.dim * plan.tiles_per_row.value(), kWarps), kThreads,
                  kWarps * plan.warp_bytes};
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    dispatch_taps(p.width, [&](auto taps) {
      launch(context, "channel_first_any_forward", channel_first_any_forward_kernel<T, taps.value>,
             grid, p, plan, masks);
    });
  });
}

}  // namespace causal_conv::gpu::short_filter
