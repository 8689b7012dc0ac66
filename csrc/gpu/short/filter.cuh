// Short filters in registers, and the gate or residual fused around them.
#pragma once

#include "core/fusion.h"
#include "gpu/device/pack.cuh"
#include "gpu/short/family.cuh"

namespace causal_conv::gpu::short_filter {

// Tuned kernels are built for 4 and for 8 taps. A narrower filter leaves its oldest ones unused.
template <class F>
void dispatch_taps(int width, F&& f) {
  dispatch_value<4, kMaxShortWidth>(width <= 4 ? 4 : kMaxShortWidth, f);
}

// Whether a filter of `width` has a tap at `lag`. A kernel for 8 taps runs only widths over 4, and
// saying so here spares it the tests of its first five lags.
template <int kTaps>
CC_DEVICE bool has_tap(int width, int lag) {
  return lag <= (kTaps == 4 ? 0 : 4) || lag < width;
}

inline bool is_backward(const DepthwiseGrads& g) { return static_cast<bool>(g.dy); }

// Whether `holds` is true of every tensor of the call that has a value for each token.
template <class F>
bool all_token_views(const DepthwiseParams& p, const DepthwiseGrads& g, F holds) {
  for (const View* view : {&p.x, &p.in_gate, &p.out_gate, &p.residual, &p.y, &g.dy, &g.dx,
                           &g.din_gate, &g.dout_gate}) {
    if (*view && !holds(*view)) return false;
  }
  return true;
}

// The limits that all of this family's kernels share.
inline Refusal refuse_filter(const DepthwiseParams& p) {
  if (p.width > kMaxShortWidth) return "a width over 8";
  if (p.weight.dtype == DType::kDouble || p.bias.dtype == DType::kDouble) return "fp64";
  const int64_t stride =
      greater(greater(p.weight.channel_stride, p.weight.time_stride), p.bias.channel_stride);
  const bool fits = stride <= kMaxStride / (2 * kMaxShortWidth) &&
                    greater(p.seqlen, p.out_len) <= kMaxLength &&
                    greater(p.dilation, greater(p.history(), p.pad_left)) <= kMaxReach;
  return !p.x || p.out_len == 0 ? "an empty tensor" : fits ? nullptr : "a tensor this large";
}

// Whether the taps are one pack and the biases another. Strides fit an int: see refuse_filter.
CC_INLINE bool has_dense_filter(const DepthwiseParams& p, int taps) {
  const auto addresses =
      reinterpret_cast<uintptr_t>(p.weight.data) | reinterpret_cast<uintptr_t>(p.bias.data);
  const bool like_taps =
      (p.bias.dtype == p.weight.dtype) & (static_cast<int>(p.bias.channel_stride) == 1);
  return (p.width == taps) & (p.channels_per_filter == 1) &
         (static_cast<int>(p.weight.time_stride) == 1) &
         (static_cast<int>(p.weight.channel_stride) == taps) & (addresses % 16 == 0) &
         (like_taps | !p.bias);
}

// The filters of `kChannels` neighbouring channels, read through their run-time dtypes.
// The constructor waits for its loads, so a kernel issues its other loads before it makes one.
template <int kTaps, int kChannels>
struct Filter {
  // By lag: 0 is the newest tap. Unused ones are -0, which times a masked +0 changes no sum.
  Floats<kChannels> taps[kTaps];
  Floats<kChannels> bias;

  CC_DEVICE Filter(const DepthwiseParams& p, uint32_t channel)
      : Filter(p, channel, has_dense_filter(p, kTaps)) {}

  CC_DEVICE Filter(const DepthwiseParams& p, uint32_t channel, bool dense) {
    if (dense) {
      with_weight_type(p, [&]<class W>(Tag<W>) CC_INLINE_LAMBDA { load_dense<W>(p, channel); });
      return;
    }
    const bool wide = p.bias.dtype == DType::kFloat;
    const int stride = static_cast<int>(p.bias.channel_stride) * (wide ? 4 : 2);
    const char* first = offset_by(p.bias.data, channel, stride);
    uint32_t bits[kChannels]{};
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      const char* address = c ? offset_by(first, c, stride) : first;
      load_global_if<4>(p.bias && wide, address, bits + c);
      load_global_if<2>(p.bias && !wide, address, bits + c);
    }

    with_weight_type(p, [&]<class W>(Tag<W>) CC_INLINE_LAMBDA { load_taps<W>(p, channel); });

#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      bias[c] = p.bias.dtype == DType::kHalf ? half_to_float(static_cast<uint16_t>(bits[c]))
                                             : bit_cast<float>(bits[c] << (wide ? 0 : 16));
    }
  }

  // One channel's filter in every place.
  template <int kOne>
  CC_DEVICE explicit Filter(const Filter<kTaps, kOne>& one) : bias(splat<kChannels>(one.bias[0])) {
    static_assert(kOne == 1);
#pragma unroll
    for (int lag = 0; lag < kTaps; ++lag) taps[lag] = splat<kChannels>(one.taps[lag][0]);
  }

 private:
  template <class F>
  static CC_DEVICE void with_weight_type(const DepthwiseParams& p, F f) {
    if (p.weight.dtype == DType::kBFloat16) return f(Tag<BFloat16>{});
    p.weight.dtype == DType::kFloat ? f(Tag<float>{}) : f(Tag<Half>{});
  }

  template <class W>
  CC_DEVICE void load_dense(const DepthwiseParams& p, uint32_t channel) {
    const auto biases = Pack<W, kChannels>::load_if(static_cast<bool>(p.bias),
                                                    static_cast<const W*>(p.bias.data) + channel);
    const W* first = static_cast<const W*>(p.weight.data) + size_t{channel} * kTaps;
    const auto all = Pack<W, kTaps * kChannels>::load(first).widen();
#pragma unroll
    for (int i = 0; i < kTaps * kChannels; ++i) taps[kTaps - 1 - i % kTaps][i / kTaps] = all[i];
    bias = biases.widen();
  }

  template <class W>
  CC_DEVICE void load_taps(const DepthwiseParams& p, uint32_t channel) {
    const View& weight = p.weight;
    const bool shared = p.channels_per_filter != 1;  // if so, these channels have one filter
    const int filter_stride = static_cast<int>(weight.channel_stride * sizeof(W));
    const int tap_stride = static_cast<int>(weight.time_stride * sizeof(W));
    if (shared) channel /= p.channels_per_filter;
    const char* newest =
        offset_by(weight.data, channel, filter_stride) + (p.width - 1) * tap_stride;
    const Pack<W, 1> unused{sizeof(W) == 4 ? 0x80000000u : 0x8000u};
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      const char* ours = c ? offset_by(newest, c, shared ? 0 : filter_stride) : newest;
#pragma unroll
      for (int lag = 0; lag < kTaps; ++lag) {
        Pack<W, 1> tap = unused;
        load_global_if<sizeof(W)>(lag < p.width, lag ? offset_by(ours, -lag, tap_stride) : ours,
                                  tap.words);
        taps[lag][c] = tap.widen()[0];
      }
    }
  }
};

template <class F>
void dispatch_fusion(const DepthwiseParams& p, F&& f) {
  dispatch_value<Fusion::kNone, Fusion::kResidual, Fusion::kGate>(fusion_of(p), f);
}

// A residual's gradient is dy itself, so backward kernels know only of the gate.
template <bool kGated>
inline constexpr Fusion kBackwardFusion = kGated ? Fusion::kGate : Fusion::kNone;

// The filter's input, still in its storage type: `widen` applies the prologue. Without `kGated`
// the gate takes no registers.
template <class T, int N, bool kGated>
struct Input {
  Pack<T, N> x, gate;

  static CC_DEVICE Input load_if(bool wanted, const T* x, const T* gate) {
    return {Pack<T, N>::load_if(wanted, x),
            kGated ? Pack<T, N>::load_if(wanted, gate) : Pack<T, N>{}};
  }

  CC_DEVICE Floats<N> widen() const {
    const auto round = [](const Floats<N>& u) { return Pack<T, N>::narrow(u).widen(); };
    return kGated ? prologue(x.widen(), gate.widen(), round) : x.widen();
  }
};

}  // namespace causal_conv::gpu::short_filter
