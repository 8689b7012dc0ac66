// Convolution of channel-last input, backward, for widths up to 8. With dz the gradient before the
// epilogue, which needs the forward sum again:
//
//   du[t, c] = sum_lag tap[c, lag] * dz[t + lag * dilation, c]
//   dtap[c, lag] = sum_t dz[t, c] * u[t - lag * dilation, c]
//
// Grid:    a block for up to 32 packs of channels on each of a few tiles of 16 to 128 tokens.
// Thread:  walks its tile once, with the window, its du and the taps' sums in registers.
// Memory:  a ring of asynchronous copies. At the end the block adds its threads' sums there, and
//          stores them as one part of the partial sums.
// Why:     x and dy are read once and dx is written once, for all three gradients.
#include "gpu/short/channel_last.cuh"

namespace causal_conv::gpu::short_filter {
namespace {

// Tokens wait in a ring in shared memory, not in registers: two groups are in flight behind the one
// in use. One more stage holds the *tail*: the first steps of the next tile, which are walked only
// to finish our last inputs.
constexpr int kStages = 3;
constexpr int kThreads = 128;

// A thread takes 8 bytes of channels, or fewer where the ring would outgrow 64 KB.
template <class T, int kTaps, bool kGated>
constexpr int kMostChannels = (kGated ? 32 / kTaps : 8) / sizeof(T);

// As many blocks as fit a multiprocessor before registers spill.
template <int kTaps, int kChannels, bool kGated>
constexpr int kResidentBlocks = kTaps * kChannels > 16 ? 2
                                : kGated               ? 3
                                                       : 4;

// The walk is over the newest input of each window, and must pass every input and every output.
CC_INLINE int walk_begin(const DepthwiseParams& p) { return lesser(p.lead(), 0); }
CC_INLINE int walk_length(const DepthwiseParams& p) {
  return greater(p.seqlen, p.out_len + p.lead()) - walk_begin(p);
}

// One thread's walk along its tile. Each step recomputes one pre-activation, and scatters its
// gradient to the taps and to the inputs of the window. That completes the window's oldest input.
template <class T, int kTaps, int kChannels, bool kGated>
class BackwardTile {
 public:
  using Values = Floats<kChannels>;

  enum Tensor { kX, kDy, kInGate, kOutGate };
  static constexpr int kTensors = kGated ? 4 : 2;
  static constexpr int kStageElements = kTaps * kTensors * kThreads * kChannels;
  static constexpr int kRingBytes = (kStages + 1) * kStageElements * sizeof(T);

  Values dfilter[kTaps + 1]{};  // by lag, then the bias

  CC_DEVICE BackwardTile(const DepthwiseParams& p, const DepthwiseGrads& g,
                         const PhaseTiling::Tile& tile, int steps, int channel)
      : p_(p),
        x_(p.x, tile.row, channel, input(p, tile), p.dilation),
        in_gate_(p.in_gate, tile.row, channel, input(p, tile), p.dilation),
        dx_(g.dx, tile.row, channel, input(p, tile), p.dilation),
        din_gate_(g.din_gate, tile.row, channel, input(p, tile), p.dilation),
        dy_(g.dy, tile.row, channel, output(p, tile), p.dilation),
        out_gate_(p.out_gate, tile.row, channel, output(p, tile), p.dilation),
        dout_gate_(g.dout_gate, tile.row, channel, output(p, tile), p.dilation),
        inputs_(input(p, tile), p.seqlen, p.dilation, 1 - p.width, steps + p.width - 1),
        outputs_(output(p, tile), p.out_len, p.dilation, 0, steps + kHalo),
        owned_(input(p, tile), p.seqlen, p.dilation, 0, steps) {
#pragma unroll
    for (int lag = 0; lag < kHalo; ++lag) raw_[lag] = load_input(-1 - lag, inputs_.holds(-1 - lag));
  }

  // This is not part of the constructor, so that the halo's loads are in flight with the filter's.
  CC_DEVICE void unpack_halo() {
#pragma unroll
    for (int lag = 0; lag < kHalo; ++lag) u_[lag] = raw_[lag].widen();
  }

  // The tail is copied first, while the next tile's thread reads the same rows: by the end of the
  // walk they would have left L2.
  CC_DEVICE void start(int groups) const {
    request<kHalo>(groups, tail());
#pragma unroll
    for (int ahead = 0; ahead < kStages - 1; ++ahead) request<kTaps>(ahead, stage_of(ahead));
  }

  // Walks a group of `kTaps` steps, after which the window is back in the registers where it began.
  CC_DEVICE void advance(const Filter<kTaps, kChannels>& filter, Pack<uint8_t, kTaps> masks,
                         int groups_left) {
    groups_left >= kStages ? request<kTaps>(kStages - 1, stage_of(kStages - 1)) : commit_copies();
    await_copies<kStages - 1>();
    run<kTaps>(filter, masks, stage_of(0));
    stage_ = stage_ + 1 == kStages ? 0 : stage_ + 1;
  }

  // Walks the tail, which spoils `dfilter`.
  CC_DEVICE void finish(const Filter<kTaps, kChannels>& filter, Pack<uint8_t, kTaps> masks) {
    await_copies();
    run<kHalo>(filter, masks, tail());
  }

 private:
  static constexpr int kHalo = kTaps - 1;
  using Channels = Pack<T, kChannels>;
  using Raw = Input<T, kChannels, kGated>;
  struct Token {
    Raw input;
    Channels dy, out_gate;
  };

  static CC_DEVICE int input(const DepthwiseParams& p, const PhaseTiling::Tile& tile) {
    return tile.first_token + walk_begin(p);
  }
  static CC_DEVICE int output(const DepthwiseParams& p, const PhaseTiling::Tile& tile) {
    return input(p, tile) - p.lead();
  }

  CC_DEVICE Raw load_input(int i, bool wanted) const {
    return {x_.load(i, wanted), kGated ? in_gate_.load(i, wanted) : Channels{}};
  }

  CC_DEVICE T* stage_of(int groups) const {
    const int stage = stage_ + groups;
    return ring_ + (stage < kStages ? stage : stage - kStages) * kStageElements;
  }

  CC_DEVICE T* tail() const { return ring_ + kStages * kStageElements; }

  static CC_DEVICE T* slot(T* stage, int i, int tensor) {
    return stage + (i * kTensors + tensor) * kThreads * kChannels;
  }

  static CC_DEVICE Token load_token(T* stage, int i) {
    const auto load = [&](int tensor) {
      return tensor < kTensors ? Channels::load(slot(stage, i, tensor)) : Channels{};
    };
    return {{load(kX), load(kInGate)}, load(kDy), load(kOutGate)};
  }

  // Starts to copy the first `kCount` steps of the group that lies `groups` ahead.
  template <int kCount>
  CC_DEVICE void request(int groups, T* stage) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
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

  template <int kCount>
  CC_DEVICE void run(const Filter<kTaps, kChannels>& filter, Pack<uint8_t, kTaps> masks, T* stage) {
    if (all_regular(masks, p_.width) && outputs_.holds(0) && outputs_.holds(kCount - 1)) {
      with_activation(kGated ? Activation::kNone : p_.activation,
                      [&](auto activation) CC_INLINE_LAMBDA {
#pragma unroll
                        for (int i = 0; i < kCount; ++i)
                          step<true>(filter, activation.value, load_token(stage, i), 0, i);
                      });
      return move(kCount);
    }
    uint64_t rest = masks.words[0] | uint64_t{masks.words[kTaps / 8]} << 32;
#pragma unroll 1
    for (int i = 0; i < kCount; ++i, rest >>= 8) {
      const uint32_t mask =
          outputs_.holds(0) && is_live(static_cast<uint32_t>(rest)) ? rest & 0xff : 0;
      step<false>(filter, p_.activation, load_token(stage, i), mask, 0);
      move(1);
    }
  }

  CC_DEVICE void move(int steps) {
    x_.move(steps), in_gate_.move(steps), dx_.move(steps), din_gate_.move(steps);
    dy_.move(steps), out_gate_.move(steps), dout_gate_.move(steps);
    inputs_.move(steps), outputs_.move(steps), owned_.move(steps);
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
      for (int lag = 0; lag < kTaps; ++lag) z = fma_if(counted(lag), filter.taps[lag], u_[lag], z);
      if constexpr (kGated)
        dout_gate_.store(i, owned_.holds(i),
                         Channels::narrow(keep_if(live, out_gate_gradient(z, dz))));
      dz = epilogue_gradient<Math>(kBackwardFusion<kGated>, activation, z, token.out_gate.widen(),
                                   dz);
    }

    dfilter[kTaps] = dfilter[kTaps] + keep_if(live, dz);
#pragma unroll
    for (int lag = 0; lag < kTaps; ++lag) {
      // The sums of taps that the filter lacks are never stored, so they need no mask.
      dfilter[lag] = fma_if(kRegular || counted(lag), dz, u_[lag], dfilter[lag]);
      du_[lag] = fma_if(counted(lag), dz, filter.taps[lag], du_[lag]);
    }

    const bool owned = owned_.holds(i - kHalo);
    const auto through_gate = [&](const Channels& other) {
      return Channels::narrow(kGated ? prologue_gradient(du_[kHalo], other.widen()) : du_[kHalo]);
    };
    dx_.store(i - kHalo, owned, through_gate(raw_[kHalo].gate));
    if constexpr (kGated) din_gate_.store(i - kHalo, owned, through_gate(raw_[kHalo].x));
  }

  const DepthwiseParams& p_;
  PhaseView<T, kChannels> x_, in_gate_, dx_, din_gate_, dy_, out_gate_, dout_gate_;
  StepRange inputs_, outputs_, owned_;  // the first two are read, the last is written
  T* ring_ = shared_memory<T>() + threadIdx.x * kChannels;
  int stage_ = 0;
  Raw raw_[kTaps]{};  // the window, by lag
  Values u_[kTaps]{}, du_[kTaps]{};
};

// A block has `1 << lane_bits` packs of channels side by side, on each of several tiles, and leaves
// one part of the sums.
template <class T, int kTaps, int kChannels, bool kGated>
__global__ void CC_BOUNDS(kThreads, (kResidentBlocks<kTaps, kChannels, kGated>))
    channel_last_backward_kernel(CC_PARAM DepthwiseParams p, CC_PARAM DepthwiseGrads g,
                                 CC_PARAM PhaseTiling tiling, CC_PARAM Divisor columns,
                                 int lane_bits, CC_PARAM TapMasks masks,
                                 CC_PARAM PartialSums<float> sums) {
  const auto [part, column] = columns.divide(blockIdx.x);
  const int block_tiles = kThreads >> lane_bits, block_channels = kChannels << lane_bits;
  const int first_channel = column * block_channels;
  const int index = part * block_tiles + (threadIdx.x >> lane_bits);
  const int channel = first_channel + (threadIdx.x * kChannels & (block_channels - 1));

  // ---- Walk the tile ----
  await_prior_kernels();
  admit_next_kernel();
  Floats<kChannels> dfilter[kTaps + 1]{};
  if (index < tiling.tiles && channel < p.dim) {
    const auto tile = tiling.tile(index, p.dilation);
    const int steps_left = ceil_div(walk_length(p) - tile.first_token, p.dilation);
    const int groups = ceil_div(lesser(tiling.tile_steps, steps_left), kTaps);
    const auto masks_at = [&](int group) {
      return load_masks<kTaps>(masks, tile.row_phase, tile.first_step + group * kTaps, p.width);
    };
    BackwardTile<T, kTaps, kChannels, kGated> walk(p, g, tile, groups * kTaps, channel);
    walk.start(groups);
    auto next_masks = masks_at(0);
    const Filter<kTaps, kChannels> filter(p, channel);
    walk.unpack_halo();

#pragma unroll 1
    for (int group = 0; group < groups; ++group) {
      const auto group_masks = next_masks;
      next_masks = masks_at(group + 1);
      walk.advance(filter, group_masks, groups - group);
    }
#pragma unroll
    for (int lag = 0; lag <= kTaps; ++lag) dfilter[lag] = walk.dfilter[lag];
    walk.finish(filter, next_masks);
  }

  // ---- Add the sums of the block's tiles, where the ring was ----
  float* thread_sums = shared_memory<float>();
  __syncthreads();
#pragma unroll
  for (int lag = 0; lag <= kTaps; ++lag) {
    Pack<float, kChannels>::narrow(dfilter[lag])
        .store(thread_sums + (lag * kThreads + threadIdx.x) * kChannels);
  }
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x; i < (kTaps + 1) * block_channels; i += kThreads) {
    const int lag = i / kChannels >> lane_bits, offset = i & (block_channels - 1);
    if (first_channel + offset >= p.dim) continue;
    const float* first = thread_sums + lag * kThreads * kChannels + offset;
    float sum = 0;
#pragma unroll 4
    for (int tile = 0; tile < block_tiles; ++tile) sum += first[tile * block_channels];
    sums.store_by_lag(part, lag, kTaps, first_channel + offset, sum);
  }
}

// Long tiles spend least on their halo and their sums; short ones fill the GPU on a small input.
int choose_tile_steps(const DepthwiseParams& p, int taps, int channels) {
  const int64_t steps = int64_t{p.batch} * walk_length(p) * (p.dim / channels);
  constexpr int64_t kLargeSteps = 1 << 23, kMediumSteps = 1 << 20;
  const int groups = steps >= kLargeSteps ? 16 : steps >= kMediumSteps ? 8 : 4;
  return groups * taps;
}

// A block that is alone on its multiprocessor can hide only asynchronous copies, which not every
// GPU has. So where two of the widest rings do not fit, a thread takes 4 bytes of channels.
template <class T, int kTaps, int kMost, bool kGated>
int channel_limit(const Context& context) {
  constexpr int kRingBytes = BackwardTile<T, kTaps, kMost, kGated>::kRingBytes;
  return 2 * kRingBytes <= shared_bytes_per_multiprocessor(context) ? kMost : 4 / sizeof(T);
}

// A tile takes a whole warp, or the smallest power of two of lanes that holds all its channels.
int choose_lane_bits(int packs) {
  int bits = 0;
  while (1 << bits < lesser(packs, kWarp)) ++bits;
  return bits;
}

}  // namespace

PartialSums<float> ChannelLast::backward(const DepthwiseParams& p, const DepthwiseGrads& g,
                                         int spare_parts, Context& context) {
  PartialSums<float> sums{};
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    dispatch_taps(p.width, [&](auto taps) {
      dispatch_value<false, true>(p.gated(), [&](auto gated) {
        constexpr int kMost = kMostChannels<T, taps.value, gated.value>;
        const int limit = channel_limit<T, taps.value, kMost, gated.value>(context);
        dispatch_channels<T, kMost>(p, g, limit, [&](auto channels) {
          const PhaseTiling tiling(p, walk_length(p),
                                   choose_tile_steps(p, taps.value, channels.value));
          const TapMasks masks = build_tap_masks(p, g, tiling.phases.value(), context);
          const int lane_bits = choose_lane_bits(p.dim / channels.value);
          const Divisor columns(ceil_div(p.dim, channels.value << lane_bits));
          const int64_t parts = ceil_div(tiling.tiles, kThreads >> lane_bits);
          sums = PartialSums<float>::allocate(parts + spare_parts, p.width, p.dim, context);
          const Grid grid{parts * columns.value(), kThreads,
                          BackwardTile<T, taps.value, channels.value, gated.value>::kRingBytes};
          launch(context, "channel_last_backward",
                 channel_last_backward_kernel<T, taps.value, channels.value, gated.value>, grid, p,
                 g, tiling, columns, lane_bits, masks, sums);
        });
      });
    });
  });
  return sums;
}

}  // namespace causal_conv::gpu::short_filter
