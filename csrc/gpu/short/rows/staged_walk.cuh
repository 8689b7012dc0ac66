// One channel's stretch of a sequence, forward and backward, from shared memory and without
// dilation. backward_tile.cuh has the gradients' formulas. Lanes lie along the channels, so a warp
// agrees on every boundary, and reads and writes the states side by side.
//
// A walk takes `kTaps` tokens at a time. Backward starts at the end. It recomputes the tokens' dz
// and scatters it to the older inputs, which completes the tokens' own gradients. What is left over
// at the start of a sequence is the gradient of its initial state.
#pragma once

#include "gpu/device/async_copy.cuh"
#include "gpu/short/filter.cuh"

namespace causal_conv::gpu::short_filter {

// A walk reads, and ignores, up to this many bytes beyond its tokens.
inline constexpr int kWalkOverreadBytes = 32;

// The states as a walk takes them: of x's dtype, and with exactly a history of columns.
struct WalkStates {
  ByteView initial, dinitial, dfinal;

  static Refusal refuse(const DepthwiseParams& p, const DepthwiseGrads& g) {
    const auto fits = [&](const View& view, int columns) {
      return !view || (view.dtype == p.x.dtype && columns == p.history() && ByteView::fits(view));
    };
    const int initial_len = p.states.initial_len;
    return fits(p.states.initial, initial_len) && fits(g.dinitial, initial_len) &&
                   fits(g.dfinal, p.states.final_len)
               ? nullptr
               : "states of another dtype, or with spare columns";
  }

  WalkStates(const DepthwiseParams& p, const DepthwiseGrads& g)
      : initial(p.states.initial), dinitial(g.dinitial), dfinal(g.dfinal) {}
};

template <class T, int kTaps>
class StagedWalk {
 public:
  // Tokens count from the stretch's first. Its sequence has those in [begin, end).
  struct Stretch {
    int sequence, begin, end;
    int tokens;
  };

  Floats<kTaps + 1> dfilter{};  // by lag, then the bias

  // A lane beyond the last channel runs along, and stores no state.
  CC_DEVICE StagedWalk(const DepthwiseParams& p, const WalkStates& states, int channel)
      : p_(p),
        states_(states),
        channel_(lesser(channel, p.dim - 1)),
        active_(channel < p.dim),
        filter_(p, channel_) {}

  CC_DEVICE void prefetch_state(int sequence) const {
    if (states_.initial.data)
      prefetch_if(sequence < p_.sequences, states_.initial.at(sequence, channel_));
  }

  // The pointers are to the stretch's first token. x is staged with a history before it, as far as
  // the sequence goes.
  CC_DEVICE void forward(const Stretch& s, const T* x, T* y) const {
    const Floats<kHalo> past = load_past(s, x);
    Floats<kHalo + kTaps> u;
#pragma unroll
    for (int i = 0; i < kHalo; ++i) u[kTaps + i] = past[i];
#pragma unroll 1
    for (int first = 0; first < s.tokens; first += kTaps) {
#pragma unroll
      for (int i = 0; i < kHalo + kTaps; ++i)
        u[i] = i < kHalo ? u[kTaps + i] : load(x + first + i - kHalo);
      auto z = splat<kTaps>(filter_.bias[0]);
#pragma unroll
      for (int n = 0; n < kTaps * kTaps; ++n) {
        const int i = n / kTaps, lag = kHalo - n % kTaps;
        z[i] =
            fma_if(has_tap<kTaps>(p_.width, lag), filter_.taps[lag][0], u[kHalo + i - lag], z[i]);
      }
      z = activate<Math>(p_.activation, z);
#pragma unroll
      for (int i = 0; i < kTaps; ++i) {
        if (i < s.tokens - first) Pack<T, 1>::narrow({z[i]}).store(y + first + i);
      }
    }
  }

  // Here x and dy are also staged with a history after the stretch.
  CC_DEVICE void backward(const Stretch& s, const T* x, const T* dy, T* dx) {
    const Floats<kHalo> past = load_past(s, x);
    // The outputs after the stretch are needed to finish its last inputs.
    const int steps = lesser(s.tokens + p_.width - 1, s.end);
    Floats<kHalo> carried{};
#pragma unroll 1
    for (int first = (steps - 1) & -kTaps; first >= 0; first -= kTaps) {
      // ---- Load. Inputs count from the oldest of the first window ----
      Floats<kHalo + kTaps> u, du{};
      Floats<kTaps> dz;
#pragma unroll
      for (int i = 0; i < kTaps; ++i)
        u[kHalo + i] = load(x + first + i), dz[i] = load(dy + first + i);
#pragma unroll
      for (int i = 0; i < kHalo; ++i) {
        u[i] = first > 0 ? load(x + first + i - kHalo) : past[i];
        du[kTaps + i] = carried[i];
      }

      // ---- The gradient before the activation ----
      if (p_.activation != Activation::kNone) {
        auto z = splat<kTaps>(filter_.bias[0]);
#pragma unroll
        for (int n = 0; n < kTaps * kTaps; ++n) {
          const int i = n / kTaps, lag = n % kTaps;
          z[i] =
              fma_if(has_tap<kTaps>(p_.width, lag), filter_.taps[lag][0], u[kHalo + i - lag], z[i]);
        }
        dz = activation_gradient<Math>(p_.activation, z, dz);
      }

      // ---- Scatter it to the inputs and the taps ----
#pragma unroll
      for (int i = 0; i < kTaps; ++i) {
        const bool ours = i < s.tokens - first;
        if (i > 0 && i >= steps - first) dz[i] = 0;
        if (ours) dfilter[kTaps] += dz[i];
#pragma unroll
        for (int lag = 0; lag < kTaps; ++lag) {
          float& older = du[kHalo + i - lag];
          older = fma_if(has_tap<kTaps>(p_.width, lag), dz[i], filter_.taps[lag][0], older);
          // The sums of taps that the filter lacks are never stored, so they need no mask.
          dfilter[lag] = fma_if(ours, dz[i], u[kHalo + i - lag], dfilter[lag]);
        }
      }
      if (states_.dfinal.data && first + kTaps + p_.width - 1 > s.end)
        add_final<kTaps>(s, first, &du[kHalo]);
#pragma unroll
      for (int i = 0; i < kTaps; ++i) {
        if (i < s.tokens - first) Pack<T, 1>::narrow({du[kHalo + i]}).store(dx + first + i);
      }
#pragma unroll
      for (int i = 0; i < kHalo; ++i) carried[i] = du[i];
    }
    if (s.begin == 0) store_initial(s, carried);
  }

  // For a stretch at its sequence's start. `du` is of the inputs before it, oldest first.
  CC_DEVICE void store_initial(const Stretch& s, Floats<kTaps - 1> du) const {
    if (!states_.initial.data) return;
    if (states_.dfinal.data && p_.width - 1 > s.end) add_final<kHalo>(s, -kHalo, &du[0]);
    const ByteView& view = states_.dinitial;
    const char* columns = view.at(s.sequence, channel_);
#pragma unroll
    for (int i = 0; i < kHalo; ++i) {
      const int column = i - kHalo + p_.width - 1;
      Pack<T, 1>::narrow({du[i]}).store_if(active_ && column >= 0,
                                           offset_by(columns, column, view.column_bytes));
    }
  }

 private:
  static constexpr int kHalo = kTaps - 1;

  static CC_DEVICE float load(const T* address) { return Pack<T, 1>::load(address).widen()[0]; }

  // The inputs before the stretch, oldest first.
  CC_DEVICE Floats<kHalo> load_past(const Stretch& s, const T* x) const {
    Pack<T, 1> raw[kHalo];
    const int oldest = 1 - p_.width;
#pragma unroll
    for (int t = -kHalo; t < 0; ++t)
      raw[kHalo + t] = Pack<T, 1>::load_branching(t >= greater(oldest, s.begin), x + t);
    if (states_.initial.data && oldest < s.begin) {
      const ByteView& view = states_.initial;
      const char* columns = view.at(s.sequence, channel_);
#pragma unroll
      for (int t = -kHalo; t < 0; ++t) {
        load_global_if<sizeof(T)>((t >= oldest) & (t < s.begin),
                                  offset_by(columns, t - s.begin - oldest, view.column_bytes),
                                  raw[kHalo + t].words);
      }
    }
    Floats<kHalo> past;
#pragma unroll
    for (int i = 0; i < kHalo; ++i) past[i] = raw[i].widen()[0];
    return past;
  }

  // Adds the final state's gradient to those of the `N` inputs from token `first` on.
  template <int N>
  CC_DEVICE void add_final(const Stretch& s, int first, float* du) const {
    const ByteView& view = states_.dfinal;
    const char* columns = view.at(s.sequence, channel_);
    Pack<T, 1> raw[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int column = first + i - s.end + p_.width - 1;
      raw[i] = raw[i].load_if(static_cast<unsigned>(column) < static_cast<unsigned>(p_.width - 1),
                              offset_by(columns, column, view.column_bytes));
    }
#pragma unroll
    for (int i = 0; i < N; ++i) du[i] += raw[i].widen()[0];
  }

  const DepthwiseParams& p_;
  const WalkStates& states_;
  int channel_;
  bool active_;
  Filter<kTaps, 1> filter_;
};

// Adds the sums of a block's warps, which are on the same channels, and stores them as one part.
// It takes over the start of shared memory.
template <int kWarps, int N>
CC_DEVICE void store_block_sums(const PartialSums<float>& sums, int part, int channel,
                                const Floats<N>& shares) {
  float* all = shared_memory<float>();
  __syncthreads();
#pragma unroll
  for (int lag = 0; lag < N; ++lag) all[lag * kWarps * kWarp + threadIdx.x] = shares[lag];
  __syncthreads();
#pragma unroll 1
  for (int lag = threadIdx.x / kWarp; lag < N && channel < sums.dim; lag += kWarps) {
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp)
      sum += all[(lag * kWarps + warp) * kWarp + lane_index()];
    sums.store_by_lag(part, lag, N - 1, channel, sum);
  }
}

template <int kWarps>
inline constexpr int kBlockSumsBytes = (kMaxShortWidth + 1) * kWarps * kWarp * 4;

}  // namespace causal_conv::gpu::short_filter
