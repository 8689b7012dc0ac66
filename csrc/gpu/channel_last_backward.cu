#include "gpu/channel_last.cuh"
#include "gpu/conv1d_kernels.cuh"

namespace causal_conv::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;

// As many as leave room in the registers for the rows in flight.
template <class T, int kTaps, bool kGated>
constexpr int kMostChannels = lesser<int>((kGated ? 4 : 8) / sizeof(T), 16 / kTaps);

// The walk is over the newest input of each window, and must pass every input and every output.
CC_INLINE int walk_begin(const Conv1dParams& p) { return lesser(p.lead(), 0); }
CC_INLINE int walk_length(const Conv1dParams& p) {
  return greater(p.seqlen, p.out_len + p.lead()) - walk_begin(p);
}

// One thread's walk along its tile, `kTaps` steps at a time so that the window turns in place.
// Each step recomputes one pre-activation, and scatters its gradient to the taps and to the
// inputs of the window. The oldest of those inputs is then complete.
template <class T, int kTaps, int kChannels, bool kGated>
class Walker {
 public:
  using Values = Floats<kChannels>;
  using Row = Pack<T, kChannels>;
  static constexpr int kHalo = kTaps - 1;

  CC_DEVICE Walker(const Conv1dParams& p, const Conv1dGrads& g, const TapMasks& masks,
                   StrandTiling::Tile tile, int tile_steps, int channel)
      : p_(p), g_(g), masks_(masks), tile_(tile), channel_(channel) {
    const int steps_left = ceil_div(walk_length(p) - tile.first_token, p.dilation);
    steps_ = lesser(tile_steps, round_up(steps_left, kTaps));
  }

  // Calls `keep(lag, sums)` with the tile's share of each tap, and of the bias as lag `kTaps`.
  template <class Keep>
  CC_DEVICE void run(Keep keep) {
#pragma unroll
    for (int lag = 1; lag < kTaps; ++lag) raw_[kTaps - lag] = load_input(-lag, lag < p_.width);
    Group next = load_group(0);
    const Filter<kTaps, kChannels> filter(p_, channel_);
#pragma unroll
    for (int i = 1; i < kTaps; ++i) u_[i] = raw_[i].widen();

    for (int first = 0; first <= steps_; first += kTaps) {
      const Group group = next;
      next = load_group(first + kTaps);
      // The last group lies in the next tile, and is walked only to finish our last inputs.
      if (first == steps_) {
#pragma unroll
        for (int lag = 0; lag <= kTaps; ++lag) keep(lag, dfilter_[lag]);
      }
#pragma unroll
      for (int i = 0; i < kTaps; ++i) advance(filter, group, first, i);
    }
  }

 private:
  struct Group {
    Input<T, kChannels, kGated> inputs[kTaps];
    Row dy[kTaps], out_gates[kTaps];
    Pack<uint8_t, kTaps> masks;
  };

  CC_DEVICE Strand<T, kChannels> inputs(const View& view) const {
    return {view, tile_.row, channel_, tile_.first_token + walk_begin(p_), p_.seqlen, p_.dilation};
  }

  CC_DEVICE Strand<T, kChannels> outputs(const View& view) const {
    const int token = tile_.first_token + walk_begin(p_) - p_.lead();
    return {view, tile_.row, channel_, token, p_.out_len, p_.dilation};
  }

  CC_DEVICE Input<T, kChannels, kGated> load_input(int step, bool wanted) const {
    return {inputs(p_.x).load(step, wanted), inputs(p_.in_gate).load(step, kGated && wanted)};
  }

  CC_DEVICE Group load_group(int first) const {
    Group group;
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      const bool wanted = first <= steps_ - (i == kHalo);
      group.inputs[i] = load_input(first + i, wanted);
      group.dy[i] = outputs(g_.dy).load(first + i, wanted);
      group.out_gates[i] = outputs(p_.out_gate).load(first + i, kGated && wanted);
    }
    group.masks = load_masks<kTaps>(masks_, tile_.strand, tile_.first_step + first, p_.width);
    return group;
  }

  CC_DEVICE void advance(const Filter<kTaps, kChannels>& filter, const Group& group, int first,
                         int i) {
    const int step = first + i;
    const auto slot = [i](int lag) { return (i + kTaps - lag) % kTaps; };
    const uint32_t mask =
        is_live(group.masks[i]) && outputs(g_.dy).holds(step) ? group.masks[i] : 0;
    u_[i] = group.inputs[i].widen();
    // A padding token's gradients are 0 times these, and it may hold NaN.
    if constexpr (kGated) raw_[i] = is_live(mask) ? group.inputs[i] : Input<T, kChannels, kGated>{};

    Values dz = group.dy[i].widen();
    if (kGated || p_.activation != Activation::kNone) {
      Values z = multiply_add(filter.taps[0], u_[i], filter.bias);
#pragma unroll
      for (int lag = 1; lag < kTaps; ++lag) {
        if (counts(mask, lag)) z = multiply_add(filter.taps[lag], u_[slot(lag)], z);
      }
      if constexpr (kGated) {
        outputs(g_.dout_gate)
            .store(step, Row::narrow(keep_if(is_live(mask), dz * z)), first < steps_);
        dz = dz * group.out_gates[i].widen();
      } else {
        dz = activation_gradients(p_.activation, z, dz);
      }
    }

    du_[i] = {};
    if (is_live(mask)) dfilter_[kTaps] = dfilter_[kTaps] + dz;
#pragma unroll
    for (int lag = 0; lag < kTaps; ++lag) {
      if (!counts(mask, lag)) continue;
      dfilter_[lag] = multiply_add(dz, u_[slot(lag)], dfilter_[lag]);
      du_[slot(lag)] = multiply_add(dz, filter.taps[lag], du_[slot(lag)]);
    }

    const int oldest = slot(kHalo);
    const bool ours = i == kHalo ? first < steps_ : first > 0;
    if constexpr (kGated) {
      inputs(g_.dx).store(step - kHalo, Row::narrow(du_[oldest] * raw_[oldest].gate.widen()), ours);
      inputs(g_.din_gate)
          .store(step - kHalo, Row::narrow(du_[oldest] * raw_[oldest].x.widen()), ours);
    } else {
      inputs(g_.dx).store(step - kHalo, Row::narrow(du_[oldest]), ours);
    }
  }

  const Conv1dParams& p_;
  const Conv1dGrads& g_;
  const TapMasks& masks_;
  StrandTiling::Tile tile_;
  int channel_, steps_;
  Input<T, kChannels, kGated> raw_[kTaps]{};  // the window, by step modulo kTaps
  Values u_[kTaps]{}, du_[kTaps]{};
  Values dfilter_[kTaps + 1]{};
};

// A block takes 32 packs of channels through `kWarps` tiles, a warp each, and leaves one part.
template <class T, int kTaps, int kChannels, bool kGated>
__global__ void CC_BOUNDS(kThreads, 1)
    backward_kernel(CC_PARAM Conv1dParams p, CC_PARAM Conv1dGrads g, CC_PARAM StrandTiling tiling,
                    CC_PARAM Divisor columns, CC_PARAM TapMasks masks,
                    CC_PARAM PartialSums<float> sums) {
  constexpr int kBlockChannels = kWarp * kChannels, kSumsPerWarp = (kTaps + 1) * kBlockChannels;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const auto [part, column] = columns.divide(blockIdx.x);
  const int first_channel = column * kBlockChannels, channel = first_channel + lane * kChannels;
  const int tiles = static_cast<int>(lesser<int64_t>(kWarps, tiling.tiles - part * kWarps));
  float* warp_sums = shared_memory<float>();

  await_prior_kernels();
  if (warp < tiles && channel < p.dim) {
    const auto tile = tiling.tile(part * kWarps + warp, p.dilation);
    float* ours = warp_sums + warp * kSumsPerWarp + lane * kChannels;
    Walker<T, kTaps, kChannels, kGated>(p, g, masks, tile, tiling.tile_steps, channel)
        .run([&](int lag, const Floats<kChannels>& values) {
          Pack<float, kChannels>::narrow(values).store(ours + lag * kBlockChannels);
        });
  }
  __syncthreads();
  for (int i = threadIdx.x; i < kSumsPerWarp; i += kThreads) {
    const int target = first_channel + i % kBlockChannels;
    if (target >= p.dim) continue;
    float sum = 0;
    for (int other = 0; other < tiles; ++other) sum += warp_sums[other * kSumsPerWarp + i];
    sums.store_by_lag(part, i / kBlockChannels, kTaps, target, sum);
  }
}

// Long tiles spend least on their halo and their sums; short ones fill the GPU on a small input.
int choose_tile_steps(const Conv1dParams& p, int channels) {
  constexpr int64_t kThreadsWanted = 1 << 16;
  const int64_t steps = int64_t{p.batch} * walk_length(p) * (p.dim / channels);
  int tile_steps = 64;
  while (tile_steps > 16 && steps / tile_steps < kThreadsWanted) tile_steps /= 2;
  return tile_steps;
}

}  // namespace

PartialSums<float> channel_last_backward(const Conv1dParams& p, const Conv1dGrads& g,
                                         int spare_parts, Context& context) {
  PartialSums<float> sums{};
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    dispatch_taps(p.width, [&](auto taps) {
      dispatch_value<false, true>(p.gated(), [&](auto gated) {
        dispatch_channels<T, kMostChannels<T, taps.value, gated.value>>(p, g, [&](auto channels) {
          const StrandTiling tiling(p, walk_length(p), choose_tile_steps(p, channels.value));
          const TapMasks masks = build_tap_masks(p, tiling.phases.value(), context);
          const Divisor columns(ceil_div(p.dim, kWarp * channels.value));
          const int64_t parts = ceil_div(tiling.tiles, kWarps);
          sums = PartialSums<float>::allocate(p, parts + spare_parts, context);
          const int shared_bytes = kThreads * (taps.value + 1) * channels.value * sizeof(float);
          launch(context, "channel_last_backward",
                 backward_kernel<T, taps.value, channels.value, gated.value>,
                 {parts * columns.value(), kThreads, shared_bytes}, p, g, tiling, columns, masks,
                 sums);
        });
      });
    });
  });
  return sums;
}

}  // namespace causal_conv::gpu
