// Convolution of channel-first input, backward, for widths up to 8 without dilation. With dz the
// gradient before the epilogue, which needs the forward sum again:
//
//   du[c, t] = sum_lag tap[c, lag] * dz[c, t + lag]
//   dtap[c, lag] = sum_t dz[c, t] * u[c, t - lag]
//
// Grid:    a warp for each segment of one channel's packs. It leaves one part of the partial sums.
// Warp:    walks its segment from the end, 32 packs a step. An input's gradient needs dz of the
//          tokens after it: those come from the next lane, and for the last lane from the step
//          before.
// Memory:  a ring of asynchronous copies for each warp (channel_first_ring.cuh).
// Why:     x and dy are read once and dx is written once, for all three gradients.
#include "gpu/short/rows/ring.cuh"

namespace causal_conv::gpu::short_filter {
namespace {

constexpr int kThreads = 128;

// As many blocks as fit a multiprocessor before registers spill.
template <class T, int kTaps, bool kGated, RowAccess kRows>
constexpr int resident_blocks() {
  if (kGated) return kTaps == 4 ? 4 : 3;
  if (kTaps == 8 && sizeof(T) == 4) return 3;
  return (kTaps == 4 ? 8 : 6) - (kRows == RowAccess::kMasked ? 2 : kRows == RowAccess::kSkewed);
}

template <class T, int kTaps, bool kGated, RowAccess kRows>
__global__ void CC_BOUNDS(kThreads, (resident_blocks<T, kTaps, kGated, kRows>()))
    channel_first_backward_kernel(CC_PARAM DepthwiseParams p, CC_PARAM DepthwiseGrads g,
                                  CC_PARAM PackGrid packs, CC_PARAM TapMasks masks,
                                  CC_PARAM PartialSums<float> sums) {
  constexpr bool kMasked = kRows == RowAccess::kMasked, kSkewed = kRows == RowAccess::kSkewed;
  using Ring = PackRing<T, kTaps, kGated, kSkewed>;
  constexpr int kTokens = Ring::kTokens, kHalo = kTaps - 1;
  const int lane = lane_index();
  // The shuffle shows the compiler that the warp agrees on its job.
  const int warp = shuffle<int>((blockIdx.x * kThreads + threadIdx.x) / kWarp, 0);
  const auto [channel, segment, exists] = packs.job(warp);
  if (!exists) return;
  const int begin = segment * packs.packs_per_warp;
  const int end = lesser(begin + packs.packs_per_warp, packs.packs_per_channel);
  // Where the segment ends inside a row, one more lane computes dz of the pack that follows it. In
  // a skewed call, the lane after that one copies the rest of that pack.
  const bool cuts_row = packs.packs_per_row.divide(end).remainder != 0;
  const int last = cuts_row ? end : end - 1;
  int first = begin + (last - begin) / kWarp * kWarp;  // of the step that holds the last pack
  Ring ring(p, g, packs, channel);
  const auto request = [&, c = channel](int run) {
    const bool needed = run >= begin && run + lane <= end + kSkewed;
    ring.request(packs.position<kTokens>(c, needed ? run + lane : packs.packs_per_channel));
  };

  await_prior_kernels();
  admit_next_kernel();
#pragma unroll
  for (int ahead = 0; ahead < Ring::kStages - 1; ++ahead) request(first - ahead * kWarp);
  const Filter<kTaps, 1> filter(p, channel);
  [[maybe_unused]] PackMasks<kTokens + kHalo> next_masks;
  const auto request_masks = [&, c = channel](int run) {
    const int index = run >= begin ? run + lane : packs.packs_per_channel;
    const PackGrid::Position position = packs.position<kTokens>(c, index);
    if constexpr (kMasked) next_masks.load(masks, position, p.seqlen);
  };
  request_masks(first);
  Floats<kHalo> carried{};
  Floats<kTaps + 1> dfilter{};

  for (; first >= begin; first -= kWarp) {
    request(first - (Ring::kStages - 1) * kWarp);
    typename Ring::Window window{};
    typename Ring::Tokens dy, out_gate{};
    const PackGrid::Position position = ring.take(window, dy, out_gate);
    const bool ours = first + lane < end;
    const auto store = [&, c = channel](const View& view, const Floats<kTokens>& values) {
      store_in_row(ChannelRows<T>(view, c).at(position), position, p.seqlen, values);
    };

    Pack<uint8_t, kTokens + kHalo> step_masks{};
    if constexpr (kMasked) step_masks = only_live(next_masks.get(position));
    request_masks(first - kWarp);
    const auto counted = [&](int i, int lag) {
      return kMasked ? counts(step_masks, i, lag) : has_tap<kTaps>(p.width, lag);
    };
    const auto keep_live = [&](Floats<kTokens> values) {  // padding may hold NaN
#pragma unroll
      for (int i = 0; i < kTokens; ++i) values[i] = counted(i, 0) ? values[i] : 0;
      return values;
    };

    const auto u = window.widen(position.token, p.seqlen);
    const auto convolve = [&] {
      if constexpr (kMasked) {
        return Ring::Aligned::convolve(filter, step_masks, u);
      } else {
        return Ring::Aligned::template convolve<false>(filter, p.width, u);
      }
    };
    // ---- The gradient before the epilogue ----
    Floats<kTokens> dz = dy.widen();
    if (kGated || p.activation != Activation::kNone) {
      const auto z = convolve();
      if (kGated && ours) store(g.dout_gate, keep_live(out_gate_gradient(z, dz)));
      dz = epilogue_gradient<Math>(kBackwardFusion<kGated>, p.activation, z, out_gate.widen(), dz);
    }
    const int output = position.token - (kSkewed ? p.lead() : 0);
    if constexpr (kMasked) {
      dz = keep_live(dz);
    } else if (output < 0 || output + kTokens > p.out_len) {
      dz = clip_to_row(dz, output, p.out_len);
    }

    // ---- The next pack's dz, from the next lane ----
    Floats<kHalo> after;
#pragma unroll
    for (int i = 0; i < kHalo; ++i) {
      after[i] = shuffle(lane == 0 ? carried[i] : dz[i], (lane + 1) % kWarp);
      carried[i] = dz[i];
    }
    if (!ours) continue;
    after = keep_if(position.token + kTokens < packs.length, after);

    // ---- The gradients of the inputs and of the taps ----
    Floats<kTokens> du{};
#pragma unroll
    for (int lag = 0; lag < kTaps; ++lag) {
#pragma unroll
      for (int i = 0; i < kTokens; ++i) {
        const float later = i + lag < kTokens ? dz[i + lag] : after[i + lag - kTokens];
        du[i] = fma_if(counted(i + lag, lag), filter.taps[lag][0], later, du[i]);
        // The sums of taps that the filter lacks are never stored, so they need no mask.
        dfilter[lag] = fma_if(!kMasked || counted(i, lag), dz[i], u[kTaps + i - lag], dfilter[lag]);
        if (lag == 0) dfilter[kTaps] += dz[i];
      }
    }
    if constexpr (kGated) {
      store(g.dx, keep_live(prologue_gradient(du, window.own.gate.widen())));
      store(g.din_gate, keep_live(prologue_gradient(du, window.own.x.widen())));
    } else {
      store(g.dx, du);
    }
  }
  await_copies();  // none may land after the block has given up its memory

  sums.store_warp_sums(segment, channel, dfilter);
}

// Long segments spend least on their sums, which counts where instructions bound the kernel. Short
// ones suit DRAM better, and fill the GPU on a small input.
int choose_warp_packs(const DepthwiseParams& p, const DepthwiseGrads& g) {
  constexpr int64_t kWarpsWanted = 1 << 13;
  constexpr int kFewestSteps = 4, kMostStepsWhole = 8, kMostStepsRagged = 16;
  constexpr int kMostStepsMaskedOrSkewed = 32;
  const int row_packs = PackGrid::count_packs(p, g);
  const bool whole_steps = row_packs % kWarp == 0;
  const int most_steps = access_of(p, g) != RowAccess::kAligned ? kMostStepsMaskedOrSkewed
                         : whole_steps                          ? kMostStepsWhole
                                                                : kMostStepsRagged;
  const int64_t steps = int64_t{p.batch} * p.dim * row_packs / kWarp / kWarpsWanted;
  const int packs = static_cast<int>(clamp<int64_t>(steps, kFewestSteps, most_steps)) * kWarp;
  // Leaving two lanes for the packs after the segment saves it a step, but misaligns its accesses.
  return whole_steps ? packs : packs - 2;
}

}  // namespace

PartialSums<float> ChannelFirst::backward(const DepthwiseParams& p, const DepthwiseGrads& g,
                                          int spare_parts, Context& context) {
  const PackGrid packs(p, g, choose_warp_packs(p, g));
  const auto sums =
      PartialSums<float>::allocate(packs.warps_per_channel + spare_parts, p.width, p.dim, context);
  const TapMasks masks = build_tap_masks(p, g, 1, context);
  using enum RowAccess;
  const RowAccess chosen = access_of(p, g);
  const char* name = chosen == kMasked   ? "channel_first_backward[masked]"
                     : chosen == kSkewed ? "channel_first_backward[skewed]"
                                         : "channel_first_backward";
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    dispatch_taps(p.width, [&](auto taps) {
      dispatch_value<kAligned, kMasked, kSkewed>(chosen, [&](auto rows) {
        dispatch_value<false, rows.value != kSkewed>(p.gated(), [&](auto gated) {
          using Ring = PackRing<T, taps.value, gated.value, rows.value == kSkewed>;
          launch(
              context, name, channel_first_backward_kernel<T, taps.value, gated.value, rows.value>,
              packs.grid(kThreads, kThreads / kWarp * Ring::kWarpBytes), p, g, packs, masks, sums);
        });
      });
    });
  });
  return sums;
}

}  // namespace causal_conv::gpu::short_filter
