#include "gpu/channel_last.cuh"
#include "gpu/conv1d_kernels.cuh"

namespace causal_conv::gpu {
namespace {

// Rows wait in a ring in shared memory, not in registers: two groups are in flight behind the one
// in use.
constexpr int kStages = 3;
constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;

// 8 bytes, or fewer where the window would outgrow the registers, or the ring 64 KB.
template <class T, int kTaps, bool kGated>
constexpr int kMostChannels = lesser<int>((kGated ? 32 / kTaps : 8) / sizeof(T), 16 / kTaps);

// The walk is over the newest input of each window, and must pass every input and every output.
CC_INLINE int walk_begin(const Conv1dParams& p) { return lesser(p.lead(), 0); }
CC_INLINE int walk_length(const Conv1dParams& p) {
  return greater(p.seqlen, p.out_len + p.lead()) - walk_begin(p);
}

// One thread's walk along its tile. Each step recomputes one pre-activation, and scatters its
// gradient to the taps and to the inputs of the window. That completes the window's oldest input.
template <class T, int kTaps, int kChannels, bool kGated>
class Walk {
 public:
  using Values = Floats<kChannels>;

  enum Tensor { kX, kDy, kInGate, kOutGate };
  static constexpr int kTensors = kGated ? 4 : 2;
  static constexpr int kStageElements = kTaps * kTensors * kThreads * kChannels;
  static constexpr int kRingBytes = kStages * kStageElements * sizeof(T);

  Values dfilter[kTaps + 1]{};  // by lag, then the bias

  CC_DEVICE Walk(const Conv1dParams& p, const Conv1dGrads& g, const StrandTiling::Tile& tile,
                 int steps, int channel)
      : p_(p),
        x_(p.x, tile.row, channel, input(p, tile), p.dilation),
        in_gate_(p.in_gate, tile.row, channel, input(p, tile), p.dilation),
        dx_(g.dx, tile.row, channel, input(p, tile), p.dilation),
        din_gate_(g.din_gate, tile.row, channel, input(p, tile), p.dilation),
        dy_(g.dy, tile.row, channel, output(p, tile), p.dilation),
        out_gate_(p.out_gate, tile.row, channel, output(p, tile), p.dilation),
        dout_gate_(g.dout_gate, tile.row, channel, output(p, tile), p.dilation),
        inputs_(input(p, tile), p.seqlen, p.dilation, 1 - p.width, steps + p.width - 1),
        outputs_(output(p, tile), p.out_len, p.dilation, 0, steps + p.width - 1),
        rows_(output(p, tile), p.out_len, p.dilation, 0, steps + kTaps),
        owned_(input(p, tile), p.seqlen, p.dilation, 0, steps) {
#pragma unroll
    for (int lag = 0; lag < kHalo; ++lag) raw_[lag] = load_input(-1 - lag, inputs_.holds(-1 - lag));
  }

  // Apart from the constructor, so that its loads are in flight with the filter's.
  CC_DEVICE void unpack_halo() {
#pragma unroll
    for (int lag = 0; lag < kHalo; ++lag) u_[lag] = raw_[lag].widen();
  }

  // Starts to copy the group of `kTaps` steps that lies `groups` ahead into its stage.
  CC_DEVICE void request(int groups) const {
    T* stage = stage_of(groups);
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      const int step = groups * kTaps + i;
      x_.copy_to(slot(stage, i, kX), step, inputs_.holds(step));
      dy_.copy_to(slot(stage, i, kDy), step, outputs_.holds(step));
      if constexpr (kGated) {
        in_gate_.copy_to(slot(stage, i, kInGate), step, inputs_.holds(step));
        out_gate_.copy_to(slot(stage, i, kOutGate), step, outputs_.holds(step));
      }
    }
    commit_copies();
  }

  // `kTaps` steps, after which the window is back in the registers where it began.
  CC_DEVICE void advance(const Filter<kTaps, kChannels>& filter, Pack<uint8_t, kTaps> masks) {
    request(kStages - 1);
    await_copies<kStages - 1>();
    T* stage = stage_of(0);
    stage_ = stage_ + 1 == kStages ? 0 : stage_ + 1;
    if (all_regular(masks, p_.width) && rows_.holds(0) && rows_.holds(kHalo)) {
      with_activation(kGated ? Activation::kNone : p_.activation, [&](auto activation) CC_INLINED {
#pragma unroll
        for (int i = 0; i < kTaps; ++i)
          step<true>(filter, activation.value, load_token(stage, i), 0, i);
      });
      return move(kTaps);
    }
    uint64_t rest = masks.words[0] | uint64_t{masks.words[kTaps / 8]} << 32;
#pragma unroll 1
    for (int i = 0; i < kTaps; ++i, rest >>= 8) {
      const uint32_t mask =
          outputs_.holds(0) && is_live(static_cast<uint32_t>(rest)) ? rest & 0xff : 0;
      step<false>(filter, p_.activation, load_token(stage, i), mask, 0);
      move(1);
    }
  }

 private:
  static constexpr int kHalo = kTaps - 1;
  using Row = Pack<T, kChannels>;
  using Raw = Input<T, kChannels, kGated>;
  struct Token {
    Raw input;
    Row dy, out_gate;
  };

  static CC_DEVICE int input(const Conv1dParams& p, const StrandTiling::Tile& tile) {
    return tile.first_token + walk_begin(p);
  }
  static CC_DEVICE int output(const Conv1dParams& p, const StrandTiling::Tile& tile) {
    return input(p, tile) - p.lead();
  }

  CC_DEVICE Raw load_input(int i, bool wanted) const {
    return {x_.load(i, wanted), kGated ? in_gate_.load(i, wanted) : Row{}};
  }

  CC_DEVICE T* stage_of(int groups) const {
    const int stage = stage_ + groups;
    return ring_ + (stage < kStages ? stage : stage - kStages) * kStageElements;
  }

  static CC_DEVICE T* slot(T* stage, int i, int tensor) {
    return stage + (i * kTensors + tensor) * kThreads * kChannels;
  }

  static CC_DEVICE Token load_token(T* stage, int i) {
    const auto load = [&](int tensor) {
      return tensor < kTensors ? Row::load(slot(stage, i, tensor)) : Row{};
    };
    return {{load(kX), load(kInGate)}, load(kDy), load(kOutGate)};
  }

  CC_DEVICE void move(int steps) {
    x_.move(steps), in_gate_.move(steps), dx_.move(steps), din_gate_.move(steps);
    dy_.move(steps), out_gate_.move(steps), dout_gate_.move(steps);
    inputs_.move(steps), outputs_.move(steps), rows_.move(steps), owned_.move(steps);
  }

  // With `kRegular` every tap counts, and `mask` is not read.
  template <bool kRegular>
  CC_DEVICE void step(const Filter<kTaps, kChannels>& filter, Activation activation,
                      const Token& token, uint32_t mask, int i) {
    const bool live = kRegular || is_live(mask);
    const auto counted = [&](int lag) {
      return kRegular ? has_tap<kTaps>(p_.width, lag) : counts(mask, lag);
    };
#pragma unroll
    for (int lag = kHalo; lag > 0; --lag)
      raw_[lag] = raw_[lag - 1], u_[lag] = u_[lag - 1], du_[lag] = du_[lag - 1];
    raw_[0] = live ? token.input : Raw{};  // padding may hold NaN, which its du of 0 would not hide
    u_[0] = token.input.widen();
    du_[0] = {};

    Values dz = token.dy.widen();
    if (kGated || activation != Activation::kNone) {
      Values z = filter.bias;
#pragma unroll
      for (int lag = 0; lag < kTaps; ++lag)
        z = multiply_add_if(counted(lag), filter.taps[lag], u_[lag], z);
      if constexpr (kGated)
        dout_gate_.store(i, owned_.holds(i), Row::narrow(keep_if(live, dz * z)));
      dz = kGated ? dz * token.out_gate.widen() : activation_gradients(activation, z, dz);
    }

    dfilter[kTaps] = dfilter[kTaps] + keep_if(live, dz);
#pragma unroll
    for (int lag = 0; lag < kTaps; ++lag) {
      // The sums of taps that the filter lacks are never stored, so they need no mask.
      dfilter[lag] = multiply_add_if(kRegular || counted(lag), dz, u_[lag], dfilter[lag]);
      du_[lag] = multiply_add_if(counted(lag), dz, filter.taps[lag], du_[lag]);
    }

    const bool owned = owned_.holds(i - kHalo);
    dx_.store(i - kHalo, owned,
              Row::narrow(kGated ? du_[kHalo] * raw_[kHalo].gate.widen() : du_[kHalo]));
    if constexpr (kGated)
      din_gate_.store(i - kHalo, owned, Row::narrow(du_[kHalo] * raw_[kHalo].x.widen()));
  }

  const Conv1dParams& p_;
  Strand<T, kChannels> x_, in_gate_, dx_, din_gate_, dy_, out_gate_, dout_gate_;
  // What is read; the outputs that exist, the unread one after the halo too; what is written.
  StepRange inputs_, outputs_, rows_, owned_;
  T* ring_ = shared_memory<T>() + threadIdx.x * kChannels;
  int stage_ = 0;
  Raw raw_[kTaps]{};  // the window, by lag
  Values u_[kTaps]{}, du_[kTaps]{};
};

// A block takes 32 packs of channels through `kWarps` tiles, a warp each, and leaves one part.
template <class T, int kTaps, int kChannels, bool kGated>
__global__ void CC_BOUNDS(kThreads, kGated ? 3 : 4)
    backward_kernel(CC_PARAM Conv1dParams p, CC_PARAM Conv1dGrads g, CC_PARAM StrandTiling tiling,
                    CC_PARAM Divisor columns, CC_PARAM TapMasks masks,
                    CC_PARAM PartialSums<float> sums) {
  constexpr int kBlockChannels = kWarp * kChannels, kSumsPerWarp = (kTaps + 1) * kBlockChannels;
  const int lane = lane_index(), warp = threadIdx.x / kWarp;
  const auto [part, column] = columns.divide(blockIdx.x);
  const int first_channel = column * kBlockChannels, channel = first_channel + lane * kChannels;
  const int tiles = static_cast<int>(lesser<int64_t>(kWarps, tiling.tiles - part * kWarps));
  float* warp_sums =
      shared_memory<float>() + Walk<T, kTaps, kChannels, kGated>::kRingBytes / sizeof(float);

  await_prior_kernels();
  admit_next_kernel();
  if (warp < tiles && channel < p.dim) {
    const auto tile = tiling.tile(part * kWarps + warp, p.dilation);
    const int steps_left = ceil_div(walk_length(p) - tile.first_token, p.dilation);
    const int steps = lesser(tiling.tile_steps, round_up(steps_left, kTaps));
    const auto masks_at = [&](int step) {
      return load_masks<kTaps>(masks, tile.strand, tile.first_step + step, p.width);
    };
    Walk<T, kTaps, kChannels, kGated> walk(p, g, tile, steps, channel);
#pragma unroll
    for (int groups = 0; groups < kStages - 1; ++groups) walk.request(groups);
    auto next_masks = masks_at(0);
    const Filter<kTaps, kChannels> filter(p, channel);
    walk.unpack_halo();

#pragma unroll 1
    for (int step = 0; step <= steps; step += kTaps) {
      // The last steps lie in the next tile, and are walked only to finish our last inputs.
      if (step == steps) {
        float* ours = warp_sums + warp * kSumsPerWarp + lane * kChannels;
#pragma unroll
        for (int lag = 0; lag <= kTaps; ++lag) {
          Pack<float, kChannels>::narrow(walk.dfilter[lag]).store(ours + lag * kBlockChannels);
        }
      }
      const auto group_masks = next_masks;
      next_masks = masks_at(step + kTaps);
      walk.advance(filter, group_masks);
    }
    await_copies();  // none may land after the block has given up its memory
  }
  __syncthreads();
#pragma unroll 1
  for (unsigned i = threadIdx.x; i < kSumsPerWarp; i += kThreads) {
    const int target = first_channel + i % kBlockChannels;
    if (target >= p.dim) continue;
    float sum = 0;
#pragma unroll
    for (int other = 0; other < kWarps; ++other)
      if (other < tiles) sum += warp_sums[other * kSumsPerWarp + i];
    sums.store_by_lag(part, i / kBlockChannels, kTaps, target, sum);
  }
}

// Long tiles spend least on their halo and their sums; short ones fill the GPU on a small input.
int choose_tile_steps(const Conv1dParams& p, int taps, int channels) {
  const int64_t steps = int64_t{p.batch} * walk_length(p) * (p.dim / channels);
  return taps * (steps >= 1 << 23 ? 16 : steps >= 1 << 20 ? 8 : 4);
}

}  // namespace

PartialSums<float> channel_last_backward(const Conv1dParams& p, const Conv1dGrads& g,
                                         int spare_parts, Context& context) {
  PartialSums<float> sums{};
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    dispatch_taps(p.width, [&](auto taps) {
      dispatch_value<false, true>(p.gated(), [&](auto gated) {
        dispatch_channels<T, kMostChannels<T, taps.value, gated.value>>(p, g, [&](auto channels) {
          const StrandTiling tiling(p, walk_length(p),
                                    choose_tile_steps(p, taps.value, channels.value));
          const TapMasks masks = build_tap_masks(p, tiling.phases.value(), context);
          const Divisor columns(ceil_div(p.dim, kWarp * channels.value));
          const int64_t parts = ceil_div(tiling.tiles, kWarps);
          sums = PartialSums<float>::allocate(parts + spare_parts, p.width, p.dim, context);
          const int shared_bytes = Walk<T, taps.value, channels.value, gated.value>::kRingBytes +
                                   kThreads * (taps.value + 1) * channels.value * sizeof(float);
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
