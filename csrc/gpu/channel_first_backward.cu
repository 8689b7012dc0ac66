#include "gpu/channel_first.cuh"
#include "gpu/conv1d_kernels.cuh"

namespace causal_conv::gpu {
namespace {

constexpr int kThreads = 128;

// As many as fit a multiprocessor before registers spill: the loads in flight grow with them.
template <class T, int kTaps, bool kGated>
constexpr int kBlocks = kTaps == 4                 ? (kGated ? 4 : 8)
                        : kGated || sizeof(T) == 4 ? 3
                                                   : 5;

template <class T, int kTaps, bool kGated>
struct LoadedPack {
  using Window = PackWindow<T, kTaps, kGated>;
  using Tokens = Pack<T, Window::kTokens>;

  RowPacking::Place place;
  Window window;
  Tokens dy, out_gate{};

  CC_DEVICE LoadedPack(const Conv1dParams& p, const Conv1dGrads& g, const RowPacking& packing,
                       int channel, int index)
      : place(packing.place<Window::kTokens>(p, channel, index)) {
    const bool inside = place.token < p.seqlen;
    window.load(p, channel, place);
    dy = Tokens::fetch(inside, token_address<T>(g.dy, channel, place));
    if constexpr (kGated)
      out_gate = Tokens::fetch(inside, token_address<T>(p.out_gate, channel, place));
  }
};

// A warp walks its stretch of a channel from the end, 32 packs a step, with the next step's loads
// in flight. An input's gradient needs dz of the tokens after it: those come from the next lane,
// and for the last lane from the step before. Each warp leaves one part of the sums.
template <class T, int kTaps, bool kGated>
__global__ void CC_BOUNDS(kThreads, (kBlocks<T, kTaps, kGated>))
    backward_kernel(CC_PARAM Conv1dParams p, CC_PARAM Conv1dGrads g, CC_PARAM RowPacking packing,
                    CC_PARAM PartialSums<float> sums) {
  using Loaded = LoadedPack<T, kTaps, kGated>;
  constexpr int kTokens = Loaded::Window::kTokens, kHalo = kTaps - 1;
  const int lane = threadIdx.x % kWarp;
  const auto [channel, stretch] =
      packing.warps_per_channel.divide((blockIdx.x * kThreads + threadIdx.x) / kWarp);
  if (channel >= p.dim) return;
  const int begin = stretch * packing.packs_per_warp;
  const int end = lesser(begin + packing.packs_per_warp, packing.packs_per_channel);
  // Where the stretch ends inside a row, one more step computes dz of the pack that follows it.
  const bool cuts_row = packing.packs_per_row.divide(end).remainder != 0;
  int first = cuts_row ? end : (end - 1) / kWarp * kWarp;
  const int nowhere = packing.packs_per_channel;

  await_prior_kernels();
  Loaded next(p, g, packing, channel, cuts_row && lane > 0 ? nowhere : first + lane);
  const Filter<kTaps, 1> filter(p, channel);
  Floats<kHalo> carried{};
  Floats<kTaps + 1> dfilter{};

  for (; first >= begin; first -= kWarp) {
    const Loaded loaded = next;
    next = Loaded(p, g, packing, channel, first > begin ? first - kWarp + lane : nowhere);
    const RowPacking::Place& place = loaded.place;
    const bool ours = first < end;
    const auto store = [&, c = channel](const View& view, const Floats<kTokens>& values) {
      store_in_row<T>(view, c, place, p.seqlen, values);
    };

    const auto u = loaded.window.widen(place.token, p.seqlen);
    Floats<kTokens> dz = loaded.dy.widen();
    if constexpr (kGated) {
      if (ours) store(g.dout_gate, dz * Loaded::Window::convolve(filter, p.width, u));
      dz = dz * loaded.out_gate.widen();
    } else if (p.activation != Activation::kNone) {
      dz = activation_gradients(p.activation, Loaded::Window::convolve(filter, p.width, u), dz);
    }
    if (place.token < 0 || place.token + kTokens > p.seqlen)
      dz = clip_to_row(dz, place.token, p.seqlen);

    Floats<kHalo> after;
#pragma unroll
    for (int i = 0; i < kHalo; ++i) {
      after[i] = shuffle(lane == 0 ? carried[i] : dz[i], (lane + 1) % kWarp);
      carried[i] = dz[i];
    }
    if (!ours) continue;
    after = keep_if(!place.ends_row, after);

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
    store(g.dx, kGated ? du * loaded.window.own.gate.widen() : du);
    if constexpr (kGated) store(g.din_gate, du * loaded.window.own.x.widen());
  }

#pragma unroll
  for (int lag = 0; lag <= kTaps; ++lag) {
    const float sum = warp_sum(dfilter[lag]);
    if (lane == 0) sums.store_by_lag(stretch, lag, kTaps, channel, sum);
  }
}

// Long stretches spend least on their sums; short ones fill the GPU on a small input.
int choose_warp_steps(const Conv1dParams& p, int pack_tokens) {
  constexpr int64_t kWarpsWanted = 1 << 14;
  const int64_t steps = int64_t{p.batch} * p.dim * RowPacking::count_packs(p, pack_tokens) / kWarp;
  return static_cast<int>(clamp<int64_t>(steps / kWarpsWanted, 4, 16));
}

}  // namespace

PartialSums<float> channel_first_backward(const Conv1dParams& p, const Conv1dGrads& g,
                                          int spare_parts, Context& context) {
  PartialSums<float> sums{};
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    dispatch_taps(p.width, [&](auto taps) {
      dispatch_value<false, true>(p.gated(), [&](auto gated) {
        constexpr int kTokens = kPackTokens<T, taps.value>;
        const RowPacking packing(p, kTokens, choose_warp_steps(p, kTokens));
        sums = PartialSums<float>::allocate(p, packing.warps_per_channel.value() + spare_parts,
                                            context);
        launch(context, "channel_first_backward", backward_kernel<T, taps.value, gated.value>,
               packing.grid(p, kThreads), p, g, packing, sums);
      });
    });
  });
  return sums;
}

}  // namespace causal_conv::gpu
