// One thread's share of a short filter's backward, along a phase. With dz the gradient before the
// epilogue, which needs the forward sum again:
//
//   du[t, c] = sum_lag tap[c, lag] * dz[t + lag * dilation, c]
//   dtap[c, lag] = sum_t dz[t, c] * u[t - lag * dilation, c]
#pragma once

#include "gpu/short/channels/walk.cuh"

namespace causal_conv::gpu::short_filter {

// Tokens wait in a ring in shared memory, not in registers: two groups are in flight behind the one
// in use. One more stage holds the *tail*: the first steps of the next tile, which are walked only
// to finish our last inputs.
inline constexpr int kTileStages = 3;
inline constexpr int kTileThreads = 128, kTilePackBytes = 8;

// A thread takes 8 bytes of channels, or fewer where the ring would outgrow 64 KB.
template <class T, int kTaps, bool kGated>
inline constexpr int kMostChannels = (kGated ? 32 / kTaps : kTilePackBytes) / sizeof(T);

// As many blocks as fit a multiprocessor before registers spill.
template <int kTaps, int kChannels, bool kGated>
inline constexpr int kResidentTileBlocks = kTaps * kChannels > 16 ? 2
                                           : kGated               ? 3
                                                                  : 4;

// The walk is over the newest input of each window, and must pass every input and every output.
CC_INLINE int walk_begin(const DepthwiseParams& p) { return lesser(p.lead(), 0); }
CC_INLINE int walk_length(const DepthwiseParams& p) {
  return greater(p.seqlen, p.out_len + p.lead()) - walk_begin(p);
}

// One thread's walk along its tile. Each step recomputes one pre-activation, and scatters its
// gradient to the taps and to the inputs of the window. That completes the window's oldest input.
// With `kAlongTime`, its "channels" are neighbouring phases of one channel.
template <class T, int kTaps, int kChannels, bool kGated, bool kAlongTime = false>
class BackwardTile {
 public:
  using Values = Floats<kChannels>;

  enum Tensor { kX, kDy, kInGate, kOutGate };
  static constexpr int kTensors = kGated ? 4 : 2;
  static constexpr int kStageElements = kTaps * kTensors * kTileThreads * kChannels;
  static constexpr int kRingBytes = (kTileStages + 1) * kStageElements * sizeof(T);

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
    for (int ahead = 0; ahead < kTileStages - 1; ++ahead) request<kTaps>(ahead, stage_of(ahead));
  }

  // Walks a group of `kTaps` steps, after which the window is back in the registers where it began.
  CC_DEVICE void advance(const Filter<kTaps, kChannels>& filter, Pack<uint8_t, kTaps> masks,
                         int groups_left) {
    const bool has_more = groups_left >= kTileStages;
    if constexpr (kThroughRegisters) {
      Token tokens[kTaps];
      fetch(tokens, kTileStages - 1, has_more);
      prefetch(kPrefetchedGroup);
      run<kTaps>(filter, masks, stage_of(0));
      deposit(tokens, stage_of(kTileStages - 1));
    } else {
      has_more ? request<kTaps>(kTileStages - 1, stage_of(kTileStages - 1)) : commit_copies();
      await_copies<kTileStages - 1>();
      run<kTaps>(filter, masks, stage_of(0));
    }
    stage_ = stage_ + 1 == kTileStages ? 0 : stage_ + 1;
  }

  // Walks the tail, which spoils `dfilter`.
  CC_DEVICE void finish(const Filter<kTaps, kChannels>& filter, Pack<uint8_t, kTaps> masks) {
    await_copies();
    run<kHalo>(filter, masks, tail());
  }

 private:
  static constexpr int kHalo = kTaps - 1;
  using Channels = Pack<T, kChannels>;
  // No asynchronous copy is this small. A group is then loaded before one is walked, and put in the
  // ring after it.
  static constexpr bool kThroughRegisters = Channels::kBytes < 4;
  // Those loads keep too few bytes in flight, so a later group is prefetched meanwhile.
  static constexpr int kPrefetchedGroup = kTileStages + 1;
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
    return ring_ + (stage < kTileStages ? stage : stage - kTileStages) * kStageElements;
  }

  CC_DEVICE T* tail() const { return ring_ + kTileStages * kStageElements; }

  static CC_DEVICE T* slot(T* stage, int i, int tensor) {
    return stage + (i * kTensors + tensor) * kTileThreads * kChannels;
  }

  static CC_DEVICE Token load_token(T* stage, int i) {
    const auto load = [&](int tensor) {
      return tensor < kTensors ? Channels::load(slot(stage, i, tensor)) : Channels{};
    };
    return {{load(kX), load(kInGate)}, load(kDy), load(kOutGate)};
  }

  template <int kCount>
  CC_DEVICE void fetch(Token (&tokens)[kCount], int groups, bool wanted) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int step = groups * kTaps + i;
      const bool is_output = wanted && outputs_.holds(step);
      tokens[i] = {load_input(step, wanted && inputs_.holds(step)), dy_.load(step, is_output),
                   kGated ? out_gate_.load(step, is_output) : Channels{}};
    }
  }

  // Neighbouring lanes share a sector, so each of them takes another step.
  CC_DEVICE void prefetch(int groups) const {
    const int step = groups * kTaps + lane_index() % kTaps;
    x_.prefetch_if(inputs_.holds(step), step), dy_.prefetch_if(outputs_.holds(step), step);
  }

  template <int kCount>
  static CC_DEVICE void deposit(const Token (&tokens)[kCount], T* stage) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      tokens[i].input.x.store(slot(stage, i, kX)), tokens[i].dy.store(slot(stage, i, kDy));
      if constexpr (kGated) {
        tokens[i].input.gate.store(slot(stage, i, kInGate));
        tokens[i].out_gate.store(slot(stage, i, kOutGate));
      }
    }
  }

  // Starts to copy the first `kCount` steps of the group that lies `groups` ahead.
  template <int kCount>
  CC_DEVICE void request(int groups, T* stage) const {
    if constexpr (kThroughRegisters) {
      Token tokens[kCount];
      fetch(tokens, groups, true);
      deposit(tokens, stage);
    } else {
      copy<kCount>(groups, stage);
    }
  }

  template <int kCount>
  CC_DEVICE void copy(int groups, T* stage) const {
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
  PhaseView<T, kChannels, kAlongTime> x_, in_gate_, dx_, din_gate_, dy_, out_gate_, dout_gate_;
  StepRange inputs_, outputs_, owned_;  // the first two are read, the last is written
  T* ring_ = shared_memory<T>() + threadIdx.x * kChannels;
  int stage_ = 0;
  Raw raw_[kTaps]{};  // the window, by lag
  Values u_[kTaps]{}, du_[kTaps]{};
};

// Writes the tile's input gradients, and leaves its share of the filter's in `dfilter`.
template <class T, int kTaps, int kChannels, bool kGated, bool kAlongTime>
CC_DEVICE void walk_tile(const DepthwiseParams& p, const DepthwiseGrads& g,
                         const PhaseTiling& tiling, const PhaseTiling::Tile& tile,
                         const TapMasks& masks, int channel,
                         Floats<kChannels> (&dfilter)[kTaps + 1]) {
  const int steps_left = ceil_div(walk_length(p) - tile.first_token, p.dilation);
  const int groups = ceil_div(lesser(tiling.tile_steps, steps_left), kTaps);
  const auto masks_at = [&](int group) {
    return load_masks<kTaps>(masks, tile.row_phase, tile.first_step + group * kTaps, p.width);
  };
  BackwardTile<T, kTaps, kChannels, kGated, kAlongTime> walk(p, g, tile, groups * kTaps, channel);
  walk.start(groups);
  auto next_masks = masks_at(0);
  const Filter<kTaps, kChannels> filter{Filter<kTaps, (kAlongTime ? 1 : kChannels)>(p, channel)};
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

// Long tiles spend least on their halo and their sums; short ones fill the GPU on a small input.
inline PhaseTiling backward_tiling(const DepthwiseParams& p, int taps, int channels) {
  const int64_t steps = int64_t{p.batch} * walk_length(p) * p.dim / channels;
  constexpr int64_t kLargeSteps = 1 << 23, kMediumSteps = 1 << 20;
  const int groups = steps >= kLargeSteps ? 16 : steps >= kMediumSteps ? 8 : 4;
  return {p, walk_length(p), groups * taps};
}

}  // namespace causal_conv::gpu::short_filter
