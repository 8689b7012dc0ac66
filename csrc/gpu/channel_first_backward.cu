#include "gpu/channel_first_ring.cuh"
#include "gpu/conv1d_kernels.cuh"

namespace causal_conv::gpu {
namespace {

constexpr int kThreads = 128;

// As many blocks as fit a multiprocessor before registers spill.
template <class T, int kTaps, RingInputs kInputs>
constexpr int resident_blocks() {
  if (kInputs == RingInputs::kGated) return kTaps == 4 ? 4 : 3;
  if (kTaps == 8 && sizeof(T) == 4) return 3;
  return (kTaps == 4 ? 8 : 6) - (kInputs == RingInputs::kSkewed);
}

// A warp walks its stretch of a channel from the end, 32 packs a step, with the next steps' loads
// in flight. An input's gradient needs dz of the tokens after it: those come from the next lane,
// and for the last lane from the step before. Each warp leaves one part of the sums.
template <class T, int kTaps, RingInputs kInputs>
__global__ void CC_BOUNDS(kThreads, (resident_blocks<T, kTaps, kInputs>()))
    backward_kernel(CC_PARAM Conv1dParams p, CC_PARAM Conv1dGrads g, CC_PARAM RowPacking packing,
                    CC_PARAM PartialSums<float> sums) {
  using Ring = PackRing<T, kTaps, kInputs>;
  constexpr bool kGated = kInputs == RingInputs::kGated, kSkewed = kInputs == RingInputs::kSkewed;
  constexpr int kTokens = Ring::kTokens, kHalo = kTaps - 1;
  const int lane = lane_index();
  const auto [channel, stretch, exists] =
      packing.job((blockIdx.x * kThreads + threadIdx.x) / kWarp);
  if (!exists) return;
  const int begin = stretch * packing.packs_per_warp;
  const int end = lesser(begin + packing.packs_per_warp, packing.packs_per_channel);
  // Where the stretch ends inside a row, one more step computes dz of the pack that follows it.
  const bool cuts_row = packing.packs_per_row.divide(end).remainder != 0;
  int first = cuts_row ? end : (end - 1) / kWarp * kWarp;
  Ring ring(p, g, packing, channel);
  const auto request = [&, c = channel](int run) {
    const bool needed = run >= begin && run + lane <= end + kSkewed;
    ring.request(packing.place<kTokens>(c, needed ? run + lane : packing.packs_per_channel));
  };

  await_prior_kernels();
  admit_next_kernel();
#pragma unroll
  for (int ahead = 0; ahead < Ring::kStages - 1; ++ahead) request(first - ahead * kWarp);
  const Filter<kTaps, 1> filter(p, channel);
  Floats<kHalo> carried{};
  Floats<kTaps + 1> dfilter{};

  for (; first >= begin; first -= kWarp) {
    request(first - (Ring::kStages - 1) * kWarp);
    typename Ring::Window window{};
    typename Ring::Tokens dy, out_gate{};
    const RowPacking::Place place = ring.take(window, dy, out_gate);
    const bool ours = first < end;
    const auto store = [&, c = channel](const View& view, const Floats<kTokens>& values) {
      store_in_row<T>(view, c, place, p.seqlen, values);
    };

    const auto u = window.widen(place.token, p.seqlen);
    Floats<kTokens> dz = dy.widen();
    if constexpr (kGated) {
      if (ours) store(g.dout_gate, dz * Ring::Aligned::convolve(filter, p.width, u));
      dz = dz * out_gate.widen();
    } else if (p.activation != Activation::kNone) {
      dz = activation_gradients(p.activation, Ring::Aligned::convolve(filter, p.width, u), dz);
    }
    const int output = place.token - (kSkewed ? p.lead() : 0);
    if (output < 0 || output + kTokens > p.out_len) dz = clip_to_row(dz, output, p.out_len);

    Floats<kHalo> after;
#pragma unroll
    for (int i = 0; i < kHalo; ++i) {
      after[i] = shuffle(lane == 0 ? carried[i] : dz[i], (lane + 1) % kWarp);
      carried[i] = dz[i];
    }
    if (!ours) continue;
    after = keep_if(place.token + kTokens < packing.length, after);

    Floats<kTokens> du{};
#pragma unroll
    for (int lag = 0; lag < kTaps; ++lag) {
#pragma unroll
      for (int i = 0; i < kTokens; ++i) {
        const float later = i + lag < kTokens ? dz[i + lag] : after[i + lag - kTokens];
        du[i] = fma_if(has_tap<kTaps>(p.width, lag), filter.taps[lag][0], later, du[i]);
        dfilter[lag] = Math::fma(dz[i], u[kTaps + i - lag], dfilter[lag]);
        if (lag == 0) dfilter[kTaps] += dz[i];
      }
    }
    if constexpr (kGated) {
      store(g.dx, du * window.own.gate.widen());
      store(g.din_gate, du * window.own.x.widen());
    } else {
      store(g.dx, du);
    }
  }
  await_copies();  // none may land after the block has given up its memory

#pragma unroll
  for (int lag = 0; lag <= kTaps; ++lag) {
    const float sum = warp_sum(dfilter[lag]);
    if (lane == 0) sums.store_by_lag(stretch, lag, kTaps, channel, sum);
  }
}

// Long stretches spend least on their sums; short ones fill the GPU on a small input.
int choose_warp_steps(const Conv1dParams& p, const Conv1dGrads& g) {
  constexpr int64_t kWarpsWanted = 1 << 13;
  const int64_t steps = int64_t{p.batch} * p.dim * RowPacking::count_packs(p, g) / kWarp;
  return static_cast<int>(clamp<int64_t>(steps / kWarpsWanted, 4, 8));
}

}  // namespace

PartialSums<float> channel_first_backward(const Conv1dParams& p, const Conv1dGrads& g,
                                          int spare_parts, Context& context) {
  const RowPacking packing(p, g, choose_warp_steps(p, g));
  const auto sums = PartialSums<float>::allocate(packing.warps_per_channel + spare_parts, p.width,
                                                 p.dim, context);
  using enum RingInputs;
  const RingInputs chosen = p.gated() ? kGated : is_skewed(p, g) ? kSkewed : kPlain;
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    dispatch_taps(p.width, [&](auto taps) {
      dispatch_value<kPlain, kGated, kSkewed>(chosen, [&](auto inputs) {
        launch(context, chosen == kSkewed ? "skewed_backward" : "channel_first_backward",
               backward_kernel<T, taps.value, inputs.value>,
               packing.grid(kThreads,
                            kThreads / kWarp * PackRing<T, taps.value, inputs.value>::kWarpBytes),
               p, g, packing, sums);
      });
    });
  });
  return sums;
}

}  // namespace causal_conv::gpu
