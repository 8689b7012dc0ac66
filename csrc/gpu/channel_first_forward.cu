#include "gpu/channel_first.cuh"
#include "gpu/conv1d_kernels.cuh"
#include "gpu/tap_masks.cuh"

namespace causal_conv::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kSteps = 2;
constexpr int kMaxDilation = 4;  // a register is picked at compile time, so each is a kernel

// A warp takes `kSteps` runs of 32 packs, and loads them all before it computes the first.
template <class T, int kTaps, Fusion kFusion, int kDilation>
__global__ void CC_BOUNDS(kThreads, 1)
    forward_kernel(CC_PARAM Conv1dParams p, CC_PARAM RowPacking packing) {
  using Window = PackWindow<T, kTaps, kFusion == Fusion::kGate, kDilation>;
  constexpr int kTokens = Window::kTokens;
  const auto [channel, stretch, exists] =
      packing.job((blockIdx.x * kThreads + threadIdx.x) / kWarp);
  if (!exists) return;

  await_prior_kernels();
  RowPacking::Place places[kSteps];
  Window windows[kSteps];
  Pack<T, kTokens> sides[kSteps]{};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const int index = (stretch * kSteps + step) * kWarp + threadIdx.x % kWarp;
    const auto place = places[step] = packing.place<kTokens>(p, channel, index);
    windows[step].load(p, channel, place);
    if constexpr (kFusion != Fusion::kNone) {
      const T* side = token_address<T>(side_input<kFusion>(p), channel, place);
      sides[step] = sides[step].fetch(place.token < p.seqlen, side);
    }
  }
  const Filter<kTaps, 1> filter(p, channel);

#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const auto z =
        Window::convolve(filter, p.width, windows[step].widen(places[step].token, p.seqlen));
    store_in_row<T>(p.y, channel, places[step], p.seqlen,
                    finish<kFusion>(p.activation, z, sides[step]));
  }
}

}  // namespace

bool channel_first_serves(const Conv1dParams& p, const Conv1dGrads& g) {
  const bool may_dilate = p.width <= 4 && !p.gated() && !g.dy;
  if (!has_short_filter(p) || p.dilation > (may_dilate ? kMaxDilation : 1) || p.lead() != 0 ||
      p.out_len != p.seqlen || needs_tap_masks(p)) {
    return false;
  }
  const int tokens = p.x.dtype == DType::kFloat && p.width <= 4 ? 4 : 8;
  for (const View* view : {&p.x, &p.in_gate, &p.out_gate, &p.residual, &p.y, &g.dy, &g.dx,
                           &g.din_gate, &g.dout_gate}) {
    if (!*view) continue;
    // Packs must fall on the same tokens in every tensor, and the last must end where that does.
    const int64_t span =
        (p.batch - 1) * view->batch_stride + (p.dim - 1) * view->channel_stride + p.seqlen;
    if (view->time_stride != 1 || !is_aligned(view->data, 16) || span % tokens != 0 ||
        (view->batch_stride - p.x.batch_stride) % tokens != 0 ||
        (view->channel_stride - p.x.channel_stride) % tokens != 0) {
      return false;
    }
  }
  const int64_t packs = int64_t{p.batch} * RowPacking::count_packs(p, tokens);
  return round_up(packs, 64 * kWarp) <= kMaxGridThreads &&
         ceil_div(packs, kSteps * kWarp) * kWarp <= kMaxGridThreads / p.dim;
}

void channel_first_forward(const Conv1dParams& p, Context& context) {
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    dispatch_taps(p.width, [&](auto taps) {
      dispatch_fusion(p, [&](auto fusion) {
        const RowPacking packing(p, kPackTokens<T, taps.value>, kSteps);
        const auto run = [&](auto dilation) {
          launch(context, "channel_first_forward",
                 forward_kernel<T, taps.value, fusion.value, dilation.value>,
                 packing.grid(kThreads), p, packing);
        };
        if constexpr (taps.value == 4 && fusion.value != Fusion::kGate) {
          dispatch_value<1, 2, 3, kMaxDilation>(p.dilation, run);
        } else {
          dispatch_value<1>(p.dilation, run);
        }
      });
    });
  });
}

}  // namespace causal_conv::gpu
