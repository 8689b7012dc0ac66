// The backward of channel_first_any_forward.cu. The formulas are those of
// channel_first_backward.cu, with the taps `dilation` apart.
//
// Grid:    a warp for every 4 tiles of 256 tokens of one channel. It leaves one part of the
//          partial sums.
// Warp:    stages a tile's inputs, computes its dz, and then its du. Lanes take every 32nd token,
//          so each access is coalesced.
// Memory:  the tile's u, dz and masks with their halos, where a tap can lie at any distance.
#include "gpu/short/tap_masks.cuh"

namespace causal_conv::gpu::short_filter {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kMaxHistory = 256;
constexpr int kBackwardSteps = 8;  // tokens a lane takes from a tile

// One row of one tensor. Beyond its ends it reads zeros.
template <class T>
struct TensorRow {
  T* data;
  int length;

  CC_DEVICE TensorRow(const View& view, int row, int channel, int length)
      : data(element<T>(view, row, channel)), length(length) {}

  CC_DEVICE bool holds(int t) const {
    return static_cast<unsigned>(t) < static_cast<unsigned>(length);
  }
  CC_DEVICE Pack<T, 1> load(int t, bool wanted = true) const {
    return Pack<T, 1>::load_if(wanted & holds(t), data + t);
  }
  CC_DEVICE void store(int t, const Pack<T, 1>& value) const { value.store_if(holds(t), data + t); }
};

// Puts u of tokens [first - before, first + kSteps * 32 + after) at tile[-before] onwards.
template <class T, bool kGated, int kSteps>
CC_DEVICE void stage_inputs(const DepthwiseParams& p, int row, int channel, int first, int before,
                            int after, float* tile) {
  const int lane = lane_index();
  const TensorRow<T> x(p.x, row, channel, p.seqlen), gate(p.in_gate, row, channel, p.seqlen);
  const auto load = [&](int i) {
    return Input<T, 1, kGated>{x.load(first + i), kGated ? gate.load(first + i) : Pack<T, 1>{}};
  };
  Input<T, 1, kGated> inputs[kSteps];
#pragma unroll
  for (int step = 0; step < kSteps; ++step) inputs[step] = load(step * kWarp + lane);
  for (int halo = lane; halo < before + after; halo += kWarp) {
    const int i = halo < before ? halo - before : halo - before + kSteps * kWarp;
    tile[i] = load(i).widen()[0];
  }
#pragma unroll
  for (int step = 0; step < kSteps; ++step) tile[step * kWarp + lane] = inputs[step].widen()[0];
  sync_warp();
}

// Input `lag` taps before `newest`, or +0 where it does not count.
CC_DEVICE float tap_input(const float* newest, int lag, int dilation, uint32_t mask) {
  return counts(mask, lag) ? newest[-lag * dilation] : 0.0f;
}

template <int kTaps>
CC_DEVICE Floats<1> convolve(const Filter<kTaps, 1>& filter, const float* newest, int dilation,
                             uint32_t mask) {
  Floats<1> z = filter.bias;
#pragma unroll
  for (int lag = kTaps - 1; lag >= 0; --lag) {
    z[0] = Math::fma(filter.taps[lag][0], tap_input(newest, lag, dilation, mask), z[0]);
  }
  return z;
}

// The mask of output `t`, with no stray bits unless the token is live.
CC_DEVICE uint32_t load_mask(const DepthwiseParams& p, const TapMasks& masks, int row, int t) {
  if (static_cast<unsigned>(t) >= static_cast<unsigned>(p.out_len)) return kPaddingToken;
  return masks.data ? masks.of(row)[t] : all_taps(p.width);
}

CC_DEVICE uint32_t live_taps(uint32_t mask) { return is_live(mask) ? mask : 0; }

// Tiles count by the newest input of each window, and must cover every input and every output.
struct BackwardTiling {
  static constexpr int kTile = kBackwardSteps * kWarp, kTilesPerWarp = 4;

  int begin;
  Divisor tiles_per_row, warps_per_channel;

  explicit BackwardTiling(const DepthwiseParams& p)
      : begin(lesser(p.lead(), 0)),
        tiles_per_row(ceil_div(greater(p.seqlen, p.out_len + p.lead()) - begin, kTile)),
        warps_per_channel(ceil_div(int64_t{p.batch} * tiles_per_row.value(), kTilesPerWarp)) {}

  // A warp holds u with a history on both sides, and dz and the masks with a history after them.
  CC_INLINE static int floats_per_warp(int history) { return 3 * kTile + 4 * history; }
};

// As many blocks as fit a multiprocessor before registers spill.
template <int kTaps>
constexpr int kResidentBlocks = kTaps == 4 ? 8 : 5;

template <class T, int kTaps, bool kGated>
__global__ void CC_BOUNDS(kThreads, kResidentBlocks<kTaps>)
    channel_first_any_backward_kernel(CC_PARAM DepthwiseParams p, CC_PARAM DepthwiseGrads g,
                                      CC_PARAM BackwardTiling tiling, CC_PARAM TapMasks masks,
                                      CC_PARAM PartialSums<float> sums) {
  constexpr int kSteps = kBackwardSteps, kTile = BackwardTiling::kTile;
  const int lane = lane_index(), warp = threadIdx.x / kWarp, history = p.history();
  const auto split = tiling.warps_per_channel.divide(blockIdx.x * kWarps + warp);
  const int channel = split.quotient, part = split.remainder;
  if (channel >= p.dim) return;
  float* u = shared_memory<float>() + warp * BackwardTiling::floats_per_warp(history) + history;
  float* dz = u + kTile + history;
  auto* taps_counted = reinterpret_cast<uint32_t*>(dz + kTile + history);

  await_prior_kernels();
  admit_next_kernel();
  const Filter<kTaps, 1> filter(p, channel);
  Floats<kTaps + 1> dfilter{};
  for (int turn = 0; turn < BackwardTiling::kTilesPerWarp; ++turn) {
    const auto tile = tiling.tiles_per_row.divide(part * BackwardTiling::kTilesPerWarp + turn);
    const int row = tile.quotient, first = tiling.begin + tile.remainder * kTile;
    if (row >= p.batch) break;
    const auto inputs = [&](const View& view) {
      return TensorRow<T>(view, row, channel, p.seqlen);
    };
    const auto outputs = [&](const View& view) {
      return TensorRow<T>(view, row, channel, p.out_len);
    };

    struct Output {
      Pack<T, 1> dy, gate;
      uint32_t mask;
    };
    const auto load_output = [&](int i) {
      const int t = first + i - p.lead();
      return Output{outputs(g.dy).load(t), kGated ? outputs(p.out_gate).load(t) : Pack<T, 1>{},
                    load_mask(p, masks, row, t)};
    };
    // `ours` is false beyond the tile, where dz is needed only to finish our last inputs.
    const auto stage_dz = [&](int i, const Output& output, bool ours) {
      const uint32_t mask = live_taps(output.mask);
      Floats<1> value = output.dy.widen();
      if (kGated || p.activation != Activation::kNone) {
        const Floats<1> z = convolve(filter, u + i, p.dilation, mask);
        const auto dgate = Pack<T, 1>::narrow(keep_if(mask != 0, out_gate_gradient(z, value)));
        if (kGated && ours) outputs(g.dout_gate).store(first + i, dgate);
        value = epilogue_gradient<Math>(kBackwardFusion<kGated>, p.activation, z,
                                        output.gate.widen(), value);
      }
      value = keep_if(mask != 0, value);
      if (ours) {
        dfilter[kTaps] += value[0];
#pragma unroll
        for (int lag = 0; lag < kTaps; ++lag) {
          dfilter[lag] = Math::fma(value[0], tap_input(u + i, lag, p.dilation, mask), dfilter[lag]);
        }
      }
      dz[i] = value[0];
      if (masks.data) taps_counted[i] = mask;
    };

    Output loaded[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) loaded[step] = load_output(step * kWarp + lane);
    stage_inputs<T, kGated, kSteps>(p, row, channel, first, history, history, u);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) stage_dz(step * kWarp + lane, loaded[step], true);
    for (int i = kTile + lane; i < kTile + history; i += kWarp) stage_dz(i, load_output(i), false);
    sync_warp();

#pragma unroll 2
    for (int i = lane; i < kTile; i += kWarp) {
      Floats<1> du{};
#pragma unroll
      for (int lag = 0; lag < kTaps; ++lag) {
        const int reader = i + lag * p.dilation;
        if (lag < p.width && (!masks.data || counts(taps_counted[reader], lag))) {
          du[0] = Math::fma(filter.taps[lag][0], dz[reader], du[0]);
        }
      }
      const auto store = [&](const View& to, const View& factor) {
        const bool live = !masks.data || taps_counted[i] != 0;  // padding may hold NaN
        const auto value =
            kGated ? prologue_gradient(du, inputs(factor).load(first + i, live).widen()) : du;
        inputs(to).store(first + i, Pack<T, 1>::narrow(value));
      };
      store(g.dx, p.in_gate);
      if constexpr (kGated) store(g.din_gate, p.x);
    }
    sync_warp();
  }

  sums.store_warp_sums(part, channel, dfilter);
}

}  // namespace

Refusal ChannelFirstAny::refuse(const DepthwiseParams& p, const DepthwiseGrads& g) {
  if (const Refusal refusal = refuse_filter(p)) return refusal;
  if (!all_token_views(p, g, [](const View& view) { return view.time_stride == 1; }))
    return "this layout";
  if (is_backward(g) && p.history() > kMaxHistory) return "this dilation";
  const int64_t tiles = int64_t{p.batch} * BackwardTiling(p).tiles_per_row.value();
  return tiles <= kMaxGridThreads / kWarp / p.dim ? nullptr : "a tensor this large";
}

PartialSums<float> ChannelFirstAny::backward(const DepthwiseParams& p, const DepthwiseGrads& g,
                                             int spare_parts, Context& context) {
  const TapMasks masks = build_tap_masks(p, g, 1, context);
  const BackwardTiling tiling(p);
  const int64_t parts = tiling.warps_per_channel.value();
  const auto sums = PartialSums<float>::allocate(parts + spare_parts, p.width, p.dim, context);
  const Grid grid{ceil_div(parts * p.dim, kWarps), kThreads,
                  kWarps * BackwardTiling::floats_per_warp(p.history()) * int{sizeof(float)}};
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    dispatch_taps(p.width, [&](auto taps) {
      dispatch_value<false, true>(p.gated(), [&](auto gated) {
        launch(context, "channel_first_any_backward",
               channel_first_any_backward_kernel<T, taps.value, gated.value>, grid, p, g, tiling,
               masks, sums);
      });
    });
  });
  return sums;
}

}  // namespace causal_conv::gpu::short_filter
