#include "gpu/async_copy.cuh"
#include "gpu/channel_first.cuh"
#include "gpu/conv1d_kernels.cuh"

namespace causal_conv::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kStages = 3;

// As many blocks as fit a multiprocessor before registers spill.
template <class T, int kTaps, bool kGated>
constexpr int resident_blocks() {
  if (kTaps == 4) return kGated ? 4 : 8;
  return kGated || sizeof(T) == 4 ? 3 : 6;
}

// A warp's packs in flight, in shared memory rather than in registers. A stage has, for each
// tensor, the pack before the warp's first and then the 32 of its lanes; then their places.
template <class T, int kTaps, bool kGated>
class PackRing {
 public:
  using Window = PackWindow<T, kTaps, kGated>;
  static constexpr int kTokens = Window::kTokens;
  static constexpr int kRunTokens = (kWarp + 1) * kTokens, kTensors = kGated ? 4 : 2;
  static constexpr int kStageTokens = (kTensors + 1) * kRunTokens;
  static constexpr int kBlockBytes = kThreads / kWarp * kStages * kStageTokens * sizeof(T);
  using Tokens = Pack<T, kTokens>;
  enum Tensor { kX, kDy, kInGate, kOutGate };

  CC_DEVICE void request(const Conv1dParams& p, const Conv1dGrads& g, int channel,
                         const RowPacking::Place& place) {
    const bool inside = place.token < p.seqlen;
    const auto copy = [&](Tensor tensor, const View& view, int offset, bool wanted) {
#pragma unroll
      for (int i = offset; i < offset + kTokens; i += 16 / sizeof(T)) {
        copy_async(slot(filling_, tensor) + i, token_address<T>(view, channel, place) + i, wanted);
      }
    };
    copy(kX, p.x, 0, inside);
    copy(kDy, g.dy, 0, inside);
    if constexpr (kGated)
      copy(kInGate, p.in_gate, 0, inside), copy(kOutGate, p.out_gate, 0, inside);
    if (threadIdx.x % kWarp == 0) {
      copy(kX, p.x, -kTokens, inside && place.token > 0);
      if constexpr (kGated) copy(kInGate, p.in_gate, -kTokens, inside && place.token > 0);
    }
    commit_copies();
    store_vector(slot(filling_, kTensors), bit_cast<uint2>(place));
    filling_ = filling_ + 1 == kStages ? 0 : filling_ + 1;
  }

  // The oldest stage, which the next request will fill again.
  CC_DEVICE RowPacking::Place take(Window& window, Tokens& dy, Tokens& out_gate) const {
    const auto place = bit_cast<RowPacking::Place>(load_vector<uint2>(slot(filling_, kTensors)));
    await_copies<kStages - 1>();
    sync_warp();
    const auto own = [&](Tensor tensor) { return Tokens::load(slot(filling_, tensor)); };
    const auto before = [&](Tensor tensor) {
      return Pack<T, kTaps>::load_if(place.token > 0, slot(filling_, tensor) - kTaps);
    };
    window.own.x = own(kX), window.before[0].x = before(kX), dy = own(kDy);
    if constexpr (kGated) {
      window.own.gate = own(kInGate), window.before[0].gate = before(kInGate),
      out_gate = own(kOutGate);
    }
    sync_warp();
    return place;
  }

 private:
  CC_DEVICE T* slot(int stage, int tensor) const {
    return ours_ + stage * kStageTokens + tensor * kRunTokens;
  }

  T* ours_ = shared_memory<T>() + threadIdx.x / kWarp * kStages * kStageTokens +
             (threadIdx.x % kWarp + 1) * kTokens;
  int filling_ = 0;
};

// A warp walks its stretch of a channel from the end, 32 packs a step, with the next steps' loads
// in flight. An input's gradient needs dz of the tokens after it: those come from the next lane,
// and for the last lane from the step before. Each warp leaves one part of the sums.
template <class T, int kTaps, bool kGated>
__global__ void CC_BOUNDS(kThreads, (resident_blocks<T, kTaps, kGated>()))
    backward_kernel(CC_PARAM Conv1dParams p, CC_PARAM Conv1dGrads g, CC_PARAM RowPacking packing,
                    CC_PARAM PartialSums<float> sums) {
  using Ring = PackRing<T, kTaps, kGated>;
  using Window = typename Ring::Window;
  constexpr int kTokens = Ring::kTokens, kHalo = kTaps - 1;
  const int lane = threadIdx.x % kWarp;
  const auto [channel, stretch, exists] =
      packing.job((blockIdx.x * kThreads + threadIdx.x) / kWarp);
  if (!exists) return;
  const int begin = stretch * packing.packs_per_warp;
  const int end = lesser(begin + packing.packs_per_warp, packing.packs_per_channel);
  // Where the stretch ends inside a row, one more step computes dz of the pack that follows it.
  const bool cuts_row = packing.packs_per_row.divide(end).remainder != 0;
  int first = cuts_row ? end : (end - 1) / kWarp * kWarp;
  const auto request = [&, c = channel](Ring& ring, int run) {
    const bool needed = run >= begin && run + lane <= end;
    ring.request(p, g, c,
                 packing.place<kTokens>(p, c, needed ? run + lane : packing.packs_per_channel));
  };

  await_prior_kernels();
  admit_next_kernel();
  Ring ring;
#pragma unroll
  for (int ahead = 0; ahead < kStages - 1; ++ahead) request(ring, first - ahead * kWarp);
  const Filter<kTaps, 1> filter(p, channel);
  Floats<kHalo> carried{};
  Floats<kTaps + 1> dfilter{};

  for (; first >= begin; first -= kWarp) {
    request(ring, first - (kStages - 1) * kWarp);
    Window window{};
    typename Ring::Tokens dy, out_gate{};
    const RowPacking::Place place = ring.take(window, dy, out_gate);
    const bool ours = first < end;
    const auto store = [&, c = channel](const View& view, const Floats<kTokens>& values) {
      store_in_row<T>(view, c, place, p.seqlen, values);
    };

    const auto u = window.widen(place.token, p.seqlen);
    Floats<kTokens> dz = dy.widen();
    if constexpr (kGated) {
      if (ours) store(g.dout_gate, dz * Window::convolve(filter, p.width, u));
      dz = dz * out_gate.widen();
    } else if (p.activation != Activation::kNone) {
      dz = activation_gradients(p.activation, Window::convolve(filter, p.width, u), dz);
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
    after = keep_if(place.token + kTokens < p.seqlen, after);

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
    store(g.dx, kGated ? du * window.own.gate.widen() : du);
    if constexpr (kGated) store(g.din_gate, du * window.own.x.widen());
  }
  await_copies();  // none may land after the block has given up its memory

#pragma unroll
  for (int lag = 0; lag <= kTaps; ++lag) {
    const float sum = warp_sum(dfilter[lag]);
    if (lane == 0) sums.store_by_lag(stretch, lag, kTaps, channel, sum);
  }
}

// Long stretches spend least on their sums; short ones fill the GPU on a small input.
int choose_warp_steps(const Conv1dParams& p, int pack_tokens) {
  constexpr int64_t kWarpsWanted = 1 << 13;
  const int64_t steps = int64_t{p.batch} * p.dim * RowPacking::count_packs(p, pack_tokens) / kWarp;
  return static_cast<int>(clamp<int64_t>(steps / kWarpsWanted, 4, 8));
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
        sums = PartialSums<float>::allocate(p, packing.warps_per_channel + spare_parts, context);
        launch(context, "channel_first_backward", backward_kernel<T, taps.value, gated.value>,
               packing.grid(kThreads, PackRing<T, taps.value, gated.value>::kBlockBytes), p, g,
               packing, sums);
      });
    });
  });
  return sums;
}

}  // namespace causal_conv::gpu
