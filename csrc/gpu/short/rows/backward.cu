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
// Memory:  a ring of asynchronous copies for each warp (ring.cuh).
// Why:     x and dy are read once and dx is written once, for all three gradients.
#include "gpu/short/rows/ring.cuh"

namespace causal_conv::gpu::short_filter {
namespace {

// ---- Tuning ----

constexpr int kThreads = 128;

// As many blocks as fit a multiprocessor before registers spill.
template <class T, int kTaps, bool kMasked>
constexpr int resident_blocks() {
  if (kTaps == 8) return sizeof(T) == 4 ? 3 : 6;
  return kMasked ? 6 : 8;
}

// Long segments spend least on their sums, which counts where instructions bound the kernel. Short
// ones suit DRAM better, and fill the GPU on a small input.
int choose_warp_packs(const DepthwiseParams& p, const DepthwiseGrads& g) {
  constexpr int64_t kWarpsWanted = 1 << 13;
  constexpr int kFewestSteps = 4, kMostStepsWhole = 8, kMostStepsRagged = 16, kMostStepsMasked = 32;
  const int row_packs = PackGrid::count_packs(p, g);
  const bool whole_steps = row_packs % kWarp == 0;
  const int most_steps = needs_tap_masks(p, g) ? kMostStepsMasked
                         : whole_steps         ? kMostStepsWhole
                                               : kMostStepsRagged;
  const int64_t steps = int64_t{p.batch} * p.dim * row_packs / kWarp / kWarpsWanted;
  const int packs = static_cast<int>(clamp<int64_t>(steps, kFewestSteps, most_steps)) * kWarp;
  // Leaving a sector's lanes for the pack after the segment saves a step, but misaligns accesses.
  return whole_steps ? packs : packs - 2;
}

// ---- The kernel ----

// One lane's pack in one step.
template <class T, int kTaps, bool kMasked>
struct PackGradients {
  using Ring = PackRing<T, kTaps>;
  using Window = typename Ring::Window;
  static constexpr int kTokens = Ring::kTokens, kHalo = kTaps - 1;
  using Values = Floats<kTokens>;

  const DepthwiseParams& p;
  const DepthwiseGrads& g;
  const Filter<kTaps, 1>& filter;
  int channel;
  const typename Ring::Loaded& loaded;
  Pack<uint8_t, kTokens + kHalo> masks;
  typename Window::Values u = loaded.window.widen(loaded.position.token, p.seqlen);

  // The gradient before the activation.
  CC_DEVICE Values compute_dz() const {
    Values dz = loaded.dy.widen();
    if (p.activation != Activation::kNone) {
      const Values z = kMasked ? Window::convolve(filter, masks, u)
                               : Window::template convolve<false>(filter, p.width, u);
      dz = activation_gradient<Math>(p.activation, z, dz);
    }
    if constexpr (kMasked) return keep_live(dz);
    const int token = loaded.position.token;
    return token < 0 || token + kTokens > p.seqlen ? clip_to_row(dz, token, p.seqlen) : dz;
  }

  // Stores the gradients of the inputs, and adds to the filter's. `after` is the next pack's dz.
  CC_DEVICE void finish(const Values& dz, const Floats<kHalo>& after,
                        Floats<kTaps + 1>& dfilter) const {
    Values du{};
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
    store_in_row(ChannelRows<T>(g.dx, channel).at(loaded.position), loaded.position, p.seqlen, du);
  }

  CC_DEVICE bool counted(int i, int lag) const {
    return kMasked ? counts(masks, i, lag) : has_tap<kTaps>(p.width, lag);
  }

  // Padding may hold NaN.
  CC_DEVICE Values keep_live(Values values) const {
#pragma unroll
    for (int i = 0; i < kTokens; ++i) values[i] = counted(i, 0) ? values[i] : 0;
    return values;
  }
};

// The start of the next lane's dz. The last lane gets the first lane's of the step before, which
// `carried` keeps.
template <int kCount, int kTokens>
CC_DEVICE Floats<kCount> from_next_lane(const Floats<kTokens>& dz, Floats<kCount>& carried) {
  Floats<kCount> after;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    after[i] = shuffle(lane_index() == 0 ? carried[i] : dz[i], (lane_index() + 1) % kWarp);
    carried[i] = dz[i];
  }
  return after;
}

template <class T, int kTaps, bool kMasked>
__global__ void CC_BOUNDS(kThreads, (resident_blocks<T, kTaps, kMasked>()))
    channel_first_backward_kernel(CC_PARAM DepthwiseParams p, CC_PARAM DepthwiseGrads g,
                                  CC_PARAM PackGrid packs, CC_PARAM TapMasks masks,
                                  CC_PARAM PartialSums<float> sums) {
  using Ring = PackRing<T, kTaps>;
  constexpr int kTokens = Ring::kTokens, kHalo = kTaps - 1;
  const int lane = lane_index();
  // The shuffle shows the compiler that the warp agrees on its job.
  const PackGrid::Job job =
      packs.job(shuffle<int>((blockIdx.x * kThreads + threadIdx.x) / kWarp, 0));
  if (!job.exists) return;
  const int begin = job.segment * packs.packs_per_warp;
  const int end = lesser(begin + packs.packs_per_warp, packs.packs_per_channel);
  // Where the segment ends inside a row, one more lane computes dz of the pack that follows it.
  const bool cuts_row = packs.packs_per_row.divide(end).remainder != 0;
  const int last = cuts_row ? end : end - 1;
  int first = begin + (last - begin) / kWarp * kWarp;  // of the step that holds the last pack

  const auto position_if = [&](bool needed, int step_first) {
    return packs.position<kTokens>(job.channel,
                                   needed ? step_first + lane : packs.packs_per_channel);
  };
  Ring ring(p, g, job.channel);
  const auto request = [&](int step_first) {
    ring.request(position_if(step_first >= begin && step_first + lane <= end, step_first));
  };
  [[maybe_unused]] PackMasks<kTokens + kHalo> next_masks;
  const auto request_masks = [&](int step_first) {
    if constexpr (kMasked)
      next_masks.load(masks, position_if(step_first >= begin, step_first), p.seqlen);
  };

  await_prior_kernels();
  admit_next_kernel();
#pragma unroll
  for (int ahead = 0; ahead < Ring::kStages - 1; ++ahead) request(first - ahead * kWarp);
  const Filter<kTaps, 1> filter(p, job.channel);
  request_masks(first);
  Floats<kHalo> carried{};
  Floats<kTaps + 1> dfilter{};

  for (; first >= begin; first -= kWarp) {
    request(first - (Ring::kStages - 1) * kWarp);
    const auto loaded = ring.take();
    Pack<uint8_t, kTokens + kHalo> step_masks{};
    if constexpr (kMasked) step_masks = only_live(next_masks.get(loaded.position));
    request_masks(first - kWarp);

    const PackGradients<T, kTaps, kMasked> pack{p, g, filter, job.channel, loaded, step_masks};
    const auto dz = pack.compute_dz();
    const auto after = from_next_lane(dz, carried);
    if (first + lane < end)
      pack.finish(dz, keep_if(loaded.position.token + kTokens < p.seqlen, after), dfilter);
  }
  await_copies();  // None may land after the block has given up its memory.

  sums.store_warp_sums(job.segment, job.channel, dfilter);
}

}  // namespace

PartialSums<float> ChannelFirst::backward(const DepthwiseParams& p, const DepthwiseGrads& g,
                                          int spare_parts, Context& context) {
  const PackGrid packs(p, g, choose_warp_packs(p, g));
  const auto sums =
      PartialSums<float>::allocate(packs.warps_per_channel + spare_parts, p.width, p.dim, context);
  const TapMasks masks = build_tap_masks(p, g, 1, context);
  const char* name = masks.data ? "channel_first_backward[masked]" : "channel_first_backward";
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    dispatch_taps(p.width, [&](auto taps) {
      dispatch_value<false, taps.value == 4>(masks.data != nullptr, [&](auto masked) {
        const int bytes = kThreads / kWarp * PackRing<T, taps.value>::kWarpBytes;
        launch(context, name, channel_first_backward_kernel<T, taps.value, masked.value>,
               packs.grid(kThreads, bytes), p, g, packs, masks, sums);
      });
    });
  });
  return sums;
}

}  // namespace causal_conv::gpu::short_filter
