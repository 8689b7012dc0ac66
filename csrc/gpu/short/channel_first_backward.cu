#include "gpu/short/channel_first_ring.cuh"

namespace causal_conv::gpu::short_filter {
namespace {

constexpr int kThreads = 128;

// As many blocks as fit a multiprocessor before registers spill.
template <class T, int kTaps, bool kGated, Rows kRows>
constexpr int resident_blocks() {
  if (kGated) return kTaps == 4 ? 4 : 3;
  if (kTaps == 8 && sizeof(T) == 4) return 3;
  return (kTaps == 4 ? 8 : 6) - (kRows == Rows::kMasked ? 2 : kRows == Rows::kSkewed);
}

// A warp walks its stretch of a channel from the end, 32 packs a step, with the next loads in
// flight. An input's gradient needs dz of the tokens after it: those come from the next lane,
// and for the last lane from the step before. Each warp leaves one part of the sums.
template <class T, int kTaps, bool kGated, Rows kRows>
__global__ void CC_BOUNDS(kThreads, (resident_blocks<T, kTaps, kGated, kRows>()))
    backward_kernel(CC_PARAM DepthwiseParams p, CC_PARAM DepthwiseGrads g,
                    CC_PARAM RowPacking packing, CC_PARAM TapMasks masks,
                    CC_PARAM PartialSums<float> sums) {
  constexpr bool kMasked = kRows == Rows::kMasked, kSkewed = kRows == Rows::kSkewed;
  using Ring = PackRing<T, kTaps, kGated, kSkewed>;
  constexpr int kTokens = Ring::kTokens, kHalo = kTaps - 1;
  const int lane = lane_index();
  // The shuffle shows the compiler that the warp agrees on its job.
  const int warp = shuffle<int>((blockIdx.x * kThreads + threadIdx.x) / kWarp, 0);
  const auto [channel, stretch, exists] = packing.job(warp);
  if (!exists) return;
  const int begin = stretch * packing.packs_per_warp;
  const int end = lesser(begin + packing.packs_per_warp, packing.packs_per_channel);
  // Where the stretch ends inside a row, one more lane computes dz of the pack that follows it. In
  // a skewed call, the lane after that one copies the rest of that pack.
  const bool cuts_row = packing.packs_per_row.divide(end).remainder != 0;
  int first = begin + (end - begin - !cuts_row) / kWarp * kWarp;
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
  [[maybe_unused]] PackMasks<kTokens + kHalo> next_masks;
  const auto request_masks = [&, c = channel](int run) {
    const int index = run >= begin ? run + lane : packing.packs_per_channel;
    const RowPacking::Place place = packing.place<kTokens>(c, index);
    if constexpr (kMasked) next_masks.load(masks, place, p.seqlen);
  };
  request_masks(first);
  Floats<kHalo> carried{};
  Floats<kTaps + 1> dfilter{};

  for (; first >= begin; first -= kWarp) {
    request(first - (Ring::kStages - 1) * kWarp);
    typename Ring::Window window{};
    typename Ring::Tokens dy, out_gate{};
    const RowPacking::Place place = ring.take(window, dy, out_gate);
    const bool ours = first + lane < end;
    const auto store = [&, c = channel](const View& view, const Floats<kTokens>& values) {
      store_in_row<T>(view, c, place, p.seqlen, values);
    };

    Pack<uint8_t, kTokens + kHalo> step_masks{};
    if constexpr (kMasked) step_masks = only_live(next_masks.get(place));
    request_masks(first - kWarp);
    const auto counted = [&](int i, int lag) {
      return kMasked ? counts(step_masks, i, lag) : has_tap<kTaps>(p.width, lag);
    };
    const auto keep_live = [&](Floats<kTokens> values) {  // padding may hold NaN
#pragma unroll
      for (int i = 0; i < kTokens; ++i) values[i] = counted(i, 0) ? values[i] : 0;
      return values;
    };

    const auto u = window.widen(place.token, p.seqlen);
    const auto convolve = [&] {
      if constexpr (kMasked) {
        return Ring::Aligned::convolve(filter, step_masks, u);
      } else {
        return Ring::Aligned::convolve(filter, p.width, u);
      }
    };
    Floats<kTokens> dz = dy.widen();
    if (kGated || p.activation != Activation::kNone) {
      const auto z = convolve();
      if (kGated && ours) store(g.dout_gate, keep_live(out_gate_gradient(z, dz)));
      dz = epilogue_gradient<Math>(kBackwardFusion<kGated>, p.activation, z, out_gate.widen(), dz);
    }
    const int output = place.token - (kSkewed ? p.lead() : 0);
    if constexpr (kMasked) {
      dz = keep_live(dz);
    } else if (output < 0 || output + kTokens > p.out_len) {
      dz = clip_to_row(dz, output, p.out_len);
    }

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

  sums.store_warp_sums(stretch, channel, dfilter);
}

// Long stretches spend least on their sums, which counts where instructions bound the kernel. Short
// ones suit DRAM better, and fill the GPU on a small input.
int choose_warp_packs(const DepthwiseParams& p, const DepthwiseGrads& g) {
  constexpr int64_t kWarpsWanted = 1 << 13;
  const int row_packs = RowPacking::count_packs(p, g);
  const bool plain = rows_of(p, g) == Rows::kPlain, whole_runs = row_packs % kWarp == 0;
  const int most_steps = !plain ? 32 : p.width > 4 || p.gated() ? 8 : whole_runs ? 4 : 6;
  const int64_t steps = int64_t{p.batch} * p.dim * row_packs / kWarp / kWarpsWanted;
  const int packs = static_cast<int>(clamp<int64_t>(steps, 4, most_steps)) * kWarp;
  // Two lanes left for the packs after the stretch save it a step, but misalign its runs.
  return plain || whole_runs ? packs : packs - 2;
}

}  // namespace

PartialSums<float> ChannelFirst::backward(const DepthwiseParams& p, const DepthwiseGrads& g,
                                          int spare_parts, Context& context) {
  const RowPacking packing(p, g, choose_warp_packs(p, g));
  const auto sums = PartialSums<float>::allocate(packing.warps_per_channel + spare_parts, p.width,
                                                 p.dim, context);
  const TapMasks masks = build_tap_masks(p, g, 1, context);
  using enum Rows;
  const Rows chosen = rows_of(p, g);
  const char* name = chosen == kMasked   ? "masked_backward"
                     : chosen == kSkewed ? "skewed_backward"
                                         : "channel_first_backward";
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    dispatch_taps(p.width, [&](auto taps) {
      dispatch_value<kPlain, kMasked, kSkewed>(chosen, [&](auto rows) {
        dispatch_value<false, rows.value != kSkewed>(p.gated(), [&](auto gated) {
          using Ring = PackRing<T, taps.value, gated.value, rows.value == kSkewed>;
          launch(context, name, backward_kernel<T, taps.value, gated.value, rows.value>,
                 packing.grid(kThreads, kThreads / kWarp * Ring::kWarpBytes), p, g, packing, masks,
                 sums);
        });
      });
    });
  });
  return sums;
}

}  // namespace causal_conv::gpu::short_filter
