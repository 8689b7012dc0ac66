// The arithmetic of a short filter's backward, for a thread that walks along time with a few
// channels. With dz the gradient before the epilogue, which needs the forward sum z again:
//
//   du[t, c] = sum_lag tap[c, lag] * dz[t + lag * dilation, c]
//   dtap[c, lag] = sum_t dz[t, c] * u[t - lag * dilation, c]
//
// A step takes one input into the window, and scatters that token's dz to the taps and to the
// window's inputs. That completes the gradient of the oldest input, which then leaves.
#pragma once

#include "gpu/short/tap_masks.cuh"

namespace causal_conv::gpu::short_filter {

// The mask of a filter's taps, in a form that shows the compiler which of them always exist.
template <int kTaps>
CC_DEVICE uint32_t existing_taps(int width) {
  uint32_t mask = 0;
#pragma unroll
  for (int lag = 0; lag < kTaps; ++lag) mask |= uint32_t{has_tap<kTaps>(width, lag)} << lag;
  return mask;
}

// With `kOldestFirst`, z has the bits that it had forward. Otherwise it starts with the tap that
// always exists, which saves an instruction a token.
template <int kTaps, int kChannels, bool kOldestFirst = true>
class BackwardWalk {
 public:
  using Values = Floats<kChannels>;

  struct Step {
    Values u;
    uint32_t taps;         // the mask of those that count
    uint32_t summed_taps;  // of those, the ones that add to `dfilter`; bit 0 is the bias's too
    Values du = {};        // what the input's gradient starts from
  };

  Values dfilter[kTaps + 1]{};  // by lag, then the bias

  // Moves the window on without an output, as over the halo before a walk.
  CC_DEVICE void push(const Values& u, const Values& du = {}) {
#pragma unroll
    for (int lag = kTaps - 1; lag > 0; --lag) {
      u_[lag] = u_[lag - 1];
      du_[lag] = du_[lag - 1];
    }
    u_[0] = u;
    du_[0] = du;
  }

  // Takes `N` steps, with the caller's two policies. `to_dz(z)` replaces the steps' z by their dz,
  // all at once. `store(i, du)` gets the gradient that step `i` completes.
  template <int N, class ToDz, class Store>
  CC_DEVICE void take(const Filter<kTaps, kChannels>& filter, const Step (&steps)[N], ToDz to_dz,
                      Store store) {
    Values values[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      values[i] = filter.bias;
#pragma unroll
      for (int turn = 0; turn < kTaps; ++turn) {
        const int lag = kOldestFirst ? kTaps - 1 - turn : turn;
        const Values u = lag <= i ? steps[i - lag].u : u_[lag - i - 1];
        values[i] = fma_if(counts(steps[i].taps, lag), filter.taps[lag], u, values[i]);
      }
    }
    to_dz(values);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      push(steps[i].u, steps[i].du);
      scatter(filter, steps[i], values[i]);
      store(i, du_[kTaps - 1]);
    }
  }

 private:
  CC_DEVICE void scatter(const Filter<kTaps, kChannels>& filter, const Step& step,
                         const Values& dz) {
    if (is_live(step.summed_taps)) dfilter[kTaps] = dfilter[kTaps] + dz;
#pragma unroll
    for (int lag = 0; lag < kTaps; ++lag) {
      dfilter[lag] = fma_if(counts(step.summed_taps, lag), dz, u_[lag], dfilter[lag]);
      du_[lag] = fma_if(counts(step.taps, lag), dz, filter.taps[lag], du_[lag]);
    }
  }

  Values u_[kTaps]{}, du_[kTaps]{};  // the window, by lag
};

}  // namespace causal_conv::gpu::short_filter
