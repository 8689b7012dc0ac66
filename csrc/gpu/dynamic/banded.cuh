// Dynamic convolution on tensor cores. The channels of a head share one banded matrix, so
//
//   y = band @ x,    dx = band^T @ dy,    dweight = the band of dy @ x^T
//
// Grid:    a block for each 64 tokens of a few heads. It takes their sequences one after another,
//          and within each the heads, which share all that it has found out about the sequence.
// Block:   stages the *window* of tokens that 32 taps reach, 64 channels at a time.
// Warp:    has 16 tokens, whose band is 16 x 48.
// Why:     without tensor cores, 31 taps take three times as long as the memory does.
#pragma once

#include "gpu/dynamic/correlation.cuh"
#include "gpu/dynamic/products.cuh"

namespace causal_conv::gpu::dynamic {

// Blocks that share a multiprocessor, which caps the registers. With more, or with the larger band
// of fp32 taps, their shared memory would leave L1 too small for the loads in flight.
template <class W>
inline constexpr int kForwardBlocks = sizeof(W) == 2 ? 5 : 4;
inline constexpr int kBackwardBlocks = 4;

// The tokens that the final state keeps get its gradient too. If the run has any, this fills the
// own tile with that gradient, and with zeros for the other tokens.
template <class T>
CC_DEVICE bool load_final_gradient(const Run<T>& run, int c) {
  const Sequence& s = run.shared.s;
  const int columns = run.p.states.final_len;
  if (!run.plan.dfinal.view.data || s.kind != Sequence::kLive) return false;
  const int column_0 = s.end - columns - run.shared.origin;  // as a row
  if (column_0 >= kTokens) return false;
  run.shared.own.overlay(run.state(run.plan.dfinal, s.index, c, column_0, {0, columns}));
  await_tiles();
  run.shared.own.clear_rows(
      [&](int r) { return !run.holds(r) || kept_column(run.p, s, run.shared.origin + r) < 0; });
  return true;
}

// Rounds the results into the block's own tile.
template <class Product, class T>
CC_DEVICE void put(const Run<T>& run, const Product& product, int first_channel) {
  auto& own = run.shared.own;
  if (run.transposed ? load_final_gradient(run, first_channel) : bool(run.p.bias)) {
    product.for_each([&]<int N>(const Floats<N>& sums, int r, int c) {
      const Floats<N> addend = run.transposed ? Pack<T, N>::load(own.at(r, c)).widen()
                                              : Pack<float, N>::load(run.shared.bias + c).widen();
      Pack<T, N>::narrow(sums + addend).store(own.at(r, c));
    });
  } else {
    product.for_each([&]<int N>(const Floats<N>& sums, int r, int c) {
      Pack<T, N>::narrow(sums).store(own.at(r, c));
    });
  }
  if (!run.is_plain()) own.clear_rows([&](int r) { return !run.is_live(r); });
}

// Returns whether a NaN or an Inf may have spread beyond its windows, by the zeros around the band.
template <class Product, class T>
CC_DEVICE bool multiply_into_tile(const Run<T>& run, int c, bool screens) {
  Window<T>& window = run.shared.window;
  Product product;
#pragma unroll 1
  for (int tap = 0; tap < Product::kWidest; tap += kTaps) {
    window.template load<Product::kWindow>(run.part(kIn, tap, c));
    product.load_taps(run, tap);
    if (tap == 0) run.prefetch(c);
    // These three wait for their loads, so they come once all others are on their way.
    product.keep_taps();
    if (run.is_masked) run.load_ids(kIn, tap);
    if (!run.transposed && run.p.bias) run.load_bias(c);
    await_tiles();
    if (!run.transposed) run.prepend_state(window, kIn, tap, c);
    if (screens) {
      window.screen(run.shift(kIn) + Product::kWindow);
      __syncthreads();
    }
    if (run.has_warp()) product.multiply(run, run.shift(kIn), run.taps_from(tap));
    if (tap + kTaps >= run.p.width) break;
    __syncthreads();
  }
  put(run, product, c);
  return __syncthreads_or(product.may_have_spread(run));
}

// Gives what was screened back to the results that do read it. No other result changes a bit.
template <class T>
CC_DEVICE void restore_screened(const Run<T>& run, const DynamicGrads& g, int first) {
#pragma unroll 1
  for (int i = Thread{}.index; i < kTokens * kChannels; i += kThreads) {
    const int r = i / kChannels, c = i % kChannels;
    if (!run.holds(r) || !run.is_live(r) || c >= run.channels_from(first)) continue;
    const DynamicFormula<Math, float> formula{run.p};
    const int channel = run.channel(first + c), t = run.shared.origin + r;
    const float exact = run.transposed ? formula.input_gradient(g, run.shared.s, channel, t)
                                       : formula.output(run.shared.s, channel, t);
    if (!is_finite(exact)) *run.shared.own.at(r, c) = Math::narrow<T>(exact);
  }
  __syncthreads();
}

// Stores 64 channels of the band's product. Returns whether it had to screen the window.
template <class Product, class T>
CC_DEVICE bool apply_band(const Run<T>& run, const DynamicGrads& g, int c) {
  bool screens = false;
#pragma unroll 1
  while (multiply_into_tile<Product>(run, c, screens) && !screens) screens = true;
  if (screens) restore_screened(run, g, c);
  run.shared.own.store(run.part(kOut, 0, c));
  return screens;
}

template <class T, class W, bool kIsShort>
__global__ void CC_BOUNDS(kThreads, kForwardBlocks<W>)
    forward_kernel(CC_PARAM DynamicParams p, CC_PARAM Plan plan) {
  if constexpr (CC_MMA) {
    using Product =
        std::conditional_t<kIsShort, ShortProduct<T, W>, TensorProduct<T, W, StagedTaps<W>>>;
    if constexpr (!kIsShort) StagedTaps<W>::prepare(*shared_memory<Shared<T>>());
    for_each_run<T>(p, plan, false, [&](const Run<T>& run) CC_INLINE_LAMBDA {
#pragma unroll 1
      for (int c = 0; c < p.channels_per_head; c += kChannels) apply_band<Product>(run, {}, c);
    });
  }
}

// Adds 64 channels to the gradients of the taps from `tap` on. With the first taps it stores dx.
template <class W, class T>
CC_DEVICE void differentiate(const Run<T>& run, const DynamicGrads& g, const Totals& totals,
                             Correlation<T>& correlation, int tap, int c) {
  __syncthreads();
  if (!run.plan.is_past) run.shared.inputs.template load<kWindowRows>(run.part(kX, tap, c));

  // The window of dx has the block's own tokens of dy, unless it was screened or has moved on.
  int own = run.own_row(kIn);
  const bool is_screened = tap == 0 && apply_band<TensorProduct<T, W, GatheredTaps<W>>>(run, g, c);
  if (run.plan.is_past) return;
  if (is_screened || run.p.width > kTaps) {
    run.shared.window.template load<kTokens>(run.part(kIn, own, c));
    await_tiles();
    own = 0;
  }
  run.prepend_state(run.shared.inputs, kX, tap, c);
  if (run.has_warp()) correlation.add(run, own, run.taps_from(tap));
  if (g.dbias && tap == 0) add_bias_gradient(run, totals, own, c);
}

template <class T, class W>
__global__ void CC_BOUNDS(kThreads, kBackwardBlocks)
    backward_kernel(CC_PARAM DynamicParams p, CC_PARAM DynamicGrads g, CC_PARAM Plan plan,
                    CC_PARAM Totals totals) {
  if constexpr (CC_MMA) {
    for_each_run<T>(p, plan, true, [&](const Run<T>& run) CC_INLINE_LAMBDA {
#pragma unroll 1
      for (int tap = 0; tap < p.width; tap += kTaps) {
        Correlation<T> correlation;
#pragma unroll 1
        for (int c = 0; c < p.channels_per_head; c += kChannels)
          differentiate<W>(run, g, totals, correlation, tap, c);
        if (plan.is_past) return;
        correlation.template finish<W>(run, totals, tap);
      }
    });
  }
}

}  // namespace causal_conv::gpu::dynamic
