// Short filters in registers, and the gate or residual fused around them.
#pragma once

#include "core/conv1d_params.h"
#include "gpu/pack.cuh"

namespace causal_conv::gpu {

// Tuned kernels are built for 4 and for 8 taps. A narrower filter leaves its oldest ones unused.
inline constexpr int kMaxShortWidth = 8;

template <class F>
void dispatch_taps(int width, F&& f) {
  dispatch_value<4, kMaxShortWidth>(width <= 4 ? 4 : kMaxShortWidth, f);
}

// The filters of `kChannels` neighbouring channels.
template <int kTaps, int kChannels>
struct Filter {
  // By lag: 0 is the newest tap. Unused ones are -0, which times a masked +0 changes no sum.
  Floats<kChannels> taps[kTaps];
  Floats<kChannels> bias;

  CC_DEVICE Filter(const Conv1dParams& p, int channel) {
    with_element_type(p.weight.dtype, [&](auto tag) { load_taps(tag, p, channel); });
    bias = {};
    if (!p.bias) return;
    with_element_type(p.bias.dtype, [&](auto tag) {
      const auto* first = p.bias.at<typename decltype(tag)::type>(0, channel, 0);
#pragma unroll
      for (int c = 0; c < kChannels; ++c) bias[c] = Math::widen(first[c * p.bias.channel_stride]);
    });
  }

 private:
  // One branch around all the loads, so that they are in flight together.
  template <class F>
  static CC_DEVICE void with_element_type(DType dtype, F f) {
    if (dtype == DType::kBFloat16) return f(Tag<BFloat16>{});
    if (dtype == DType::kFloat) return f(Tag<float>{});
    if (dtype == DType::kHalf) return f(Tag<Half>{});
    f(Tag<double>{});
  }

  template <class W>
  CC_DEVICE void load_taps(Tag<W>, const Conv1dParams& p, int channel) {
    const View& weight = p.weight;
    const bool shared = p.channels_per_filter != 1;  // then by all of these channels
    const W* first = weight.at<W>(0, shared ? channel / p.channels_per_filter : channel, 0);
    if constexpr (sizeof(W) <= 4) {
      if (!shared && p.width == kTaps && weight.time_stride == 1 &&
          weight.channel_stride == kTaps && reinterpret_cast<uintptr_t>(weight.data) % 16 == 0) {
        const auto dense = Pack<W, kTaps * kChannels>::load(first).widen();
#pragma unroll
        for (int i = 0; i < kTaps * kChannels; ++i)
          taps[kTaps - 1 - i % kTaps][i / kTaps] = dense[i];
        return;
      }
    }
    const int64_t channel_stride = shared ? 0 : weight.channel_stride;
#pragma unroll
    for (int lag = 0; lag < kTaps; ++lag) {
      const W* tap = first + greater(p.width - 1 - lag, 0) * weight.time_stride;
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        const float value = Math::widen(tap[c * channel_stride]);
        taps[lag][c] = lag < p.width ? value : -0.0f;
      }
    }
  }
};

enum class Fusion { kNone, kResidual, kGate };

template <class F>
void dispatch_fusion(const Conv1dParams& p, F&& f) {
  const Fusion fusion = p.gated() ? Fusion::kGate : p.residual ? Fusion::kResidual : Fusion::kNone;
  dispatch_value<Fusion::kNone, Fusion::kResidual, Fusion::kGate>(fusion, f);
}

// The tensor that meets the output: the gate or the residual.
template <Fusion kFusion>
CC_DEVICE const View& side_input(const Conv1dParams& p) {
  return kFusion == Fusion::kGate ? p.out_gate : p.residual;
}

template <Fusion kFusion, class T, int N>
CC_DEVICE Floats<N> finish(Activation activation, const Floats<N>& z, const Pack<T, N>& side) {
  if constexpr (kFusion == Fusion::kGate) return z * side.widen();
  const Floats<N> y = activate_all(activation, z);
  return kFusion == Fusion::kResidual ? y + side.widen() : y;
}

// What the filter reads, as it was loaded. Without `kGated` the gate costs nothing.
template <class T, int N, bool kGated>
struct Input {
  Pack<T, N> x, gate;

  CC_DEVICE Floats<N> widen() const {
    return kGated ? Pack<T, N>::narrow(x.widen() * gate.widen()).widen() : x.widen();
  }
};

}  // namespace causal_conv::gpu
