// One thread's share of a short filter's backward: the walk of backward_walk.cuh, along a tile of
// one phase.
#pragma once

#include "gpu/short/channels/backward_walk.cuh"
#include "gpu/short/channels/walk.cuh"

namespace causal_conv::gpu::short_filter {

// ---- Tuning ----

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

// Long tiles spend least on their halo and their sums; short ones fill the GPU on a small input.
inline int choose_tile_groups(int64_t all_steps) {
  constexpr int64_t kLargeSteps = 1 << 23, kMediumSteps = 1 << 20;
  return all_steps >= kLargeSteps ? 16 : all_steps >= kMediumSteps ? 8 : 4;
}

// ---- The walk ----

// The walk is over the newest input of each window, and must pass every input and every output.
CC_INLINE int walk_begin(const DepthwiseParams& p) { return lesser(p.lead(), 0); }
CC_INLINE int walk_length(const DepthwiseParams& p) {
  return greater(p.seqlen, p.out_len + p.lead()) - walk_begin(p);
}

inline PhaseTiling backward_tiling(const DepthwiseParams& p, int taps, int channels) {
  const int64_t all_steps = int64_t{p.batch} * walk_length(p) * p.dim / channels;
  return {p, walk_length(p), choose_tile_groups(all_steps) * taps};
}

// Feeds one thread's walk from its ring, and stores what the walk completes. With `kAlongTime`, its
// "channels" are neighbouring phases of one channel.
template <class T, int kTaps, int kChannels, bool kGated, bool kAlongTime = false>
class BackwardTile {
 public:
  using Values = Floats<kChannels>;

  enum Tensor { kX, kDy, kInGate, kOutGate };
  static constexpr int kTensors = kGated ? 4 : 2;
  static constexpr int kStageElements = kTaps * kTensors * kTileThreads * kChannels;
  static constexpr int kRingBytes = (kTileStages + 1) * kStageElements * sizeof(T);

  BackwardWalk<kTaps, kChannels, false> walk;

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
    for (int lag = kHalo - 1; lag >= 0; --lag) walk.push(raw_[lag].widen());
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

  // Walks the tail, which spoils `walk.dfilter`.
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
    x_.prefetch_if(inputs_.holds(step), step);
    dy_.prefetch_if(outputs_.holds(step), step);
  }

  template <int kCount>
  static CC_DEVICE void deposit(const Token (&tokens)[kCount], T* stage) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      tokens[i].input.x.store(slot(stage, i, kX));
      tokens[i].dy.store(slot(stage, i, kDy));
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

  // Walks `kCount` steps: unrolled if all their taps count, as they nearly always do.
  template <int kCount>
  CC_DEVICE void run(const Filter<kTaps, kChannels>& filter, Pack<uint8_t, kTaps> masks, T* stage) {
    if (all_regular(masks, p_.width) && outputs_.holds(0) && outputs_.holds(kCount - 1)) {
      // The sums of taps that the filter lacks are never stored, so they need no mask.
      const uint32_t taps = existing_taps<kTaps>(p_.width), summed_taps = all_taps(kTaps);
      const auto run_regular = [&](auto activation) CC_INLINE_LAMBDA {
#pragma unroll
        for (int i = 0; i < kCount; ++i)
          step(filter, activation.value, load_token(stage, i), taps, summed_taps, i);
      };
      with_activation(kGated ? Activation::kNone : p_.activation, run_regular);
      return move(kCount);
    }
    uint64_t rest = masks.words[0] | uint64_t{masks.words[kTaps / 8]} << 32;
#pragma unroll 1
    for (int i = 0; i < kCount; ++i, rest >>= 8) {
      const uint32_t mask =
          outputs_.holds(0) && is_live(static_cast<uint32_t>(rest)) ? rest & 0xff : 0;
      step(filter, p_.activation, load_token(stage, i), mask, mask, 0);
      move(1);
    }
  }

  CC_DEVICE void move(int steps) {
    const auto move_each = [&](auto&... cursors) CC_INLINE_LAMBDA { (cursors.move(steps), ...); };
    move_each(x_, in_gate_, dx_, din_gate_, dy_, out_gate_, dout_gate_, inputs_, outputs_, owned_);
  }

  // Takes step `i` from where the cursors stand.
  CC_DEVICE void step(const Filter<kTaps, kChannels>& filter, Activation activation,
                      const Token& token, uint32_t taps, uint32_t summed_taps, int i) {
    const bool live = is_live(taps);
#pragma unroll
    for (int lag = kHalo; lag > 0; --lag) raw_[lag] = raw_[lag - 1];
    raw_[0] =
        live ? token.input : Raw{};  // Padding may hold NaN, which its du of 0 would not hide.

    const auto to_dz = [&](Values(&z)[1]) CC_INLINE_LAMBDA {
      const Values dy = token.dy.widen();
      if constexpr (kGated) {
        const Values gradient = keep_if(live, out_gate_gradient(z[0], dy));
        dout_gate_.store(i, owned_.holds(i), Channels::narrow(gradient));
      }
      z[0] = epilogue_gradient<Math>(kBackwardFusion<kGated>, activation, z[0],
                                     token.out_gate.widen(), dy);
    };
    const auto store = [&](int, const Values& du) CC_INLINE_LAMBDA {
      const bool owned = owned_.holds(i - kHalo);
      const auto through_gate = [&](const Channels& other) {
        return Channels::narrow(kGated ? prologue_gradient(du, other.widen()) : du);
      };
      dx_.store(i - kHalo, owned, through_gate(raw_[kHalo].gate));
      if constexpr (kGated) din_gate_.store(i - kHalo, owned, through_gate(raw_[kHalo].x));
    };
    walk.take(filter, {{token.input.widen(), taps, summed_taps}}, to_dz, store);
  }

  const DepthwiseParams& p_;
  PhaseView<T, kChannels, kAlongTime> x_, in_gate_, dx_, din_gate_, dy_, out_gate_, dout_gate_;
  StepRange inputs_, outputs_, owned_;  // the first two are read, the last is written
  T* ring_ = shared_memory<T>() + threadIdx.x * kChannels;
  int stage_ = 0;
  Raw raw_[kTaps]{};  // the window before the prologue, by lag
};

// Writes the tile's input gradients, and leaves its share of the filter's in `dfilter`.
template <class T, int kTaps, int kChannels, bool kGated, bool kAlongTime>
CC_DEVICE void walk_tile(const DepthwiseParams& p, const DepthwiseGrads& g,
                         const PhaseTiling& tiling, const PhaseTiling::Tile& tile,
                         const TapMasks& masks, int channel,
                         Floats<kChannels> (&dfilter)[kTaps + 1]) {
  const int steps_left = ceil_div(walk_length(p) - tile.first_token, p.dilation);
  const int groups = ceil_div(lesser(tiling.tile_steps, steps_left), kTaps);
  const uint8_t* unread_masks = masks.of(tile.row_phase) + tile.first_step;
  int masks_left = masks.pitch - tile.first_step;
  const auto read_masks = [&]() CC_INLINE_LAMBDA {
    const auto group = load_masks<kTaps>(masks_left > 0, unread_masks, p.width);
    unread_masks += kTaps;
    masks_left -= kTaps;
    return group;
  };
  BackwardTile<T, kTaps, kChannels, kGated, kAlongTime> ours(p, g, tile, groups * kTaps, channel);
  ours.start(groups);
  auto next_masks = read_masks();
  const Filter<kTaps, kChannels> filter{Filter<kTaps, (kAlongTime ? 1 : kChannels)>(p, channel)};
  ours.unpack_halo();

#pragma unroll 1
  for (int group = 0; group < groups; ++group) {
    const auto group_masks = next_masks;
    next_masks = read_masks();
    ours.advance(filter, group_masks, groups - group);
  }
#pragma unroll
  for (int lag = 0; lag <= kTaps; ++lag) dfilter[lag] = ours.walk.dfilter[lag];
  ours.finish(filter, next_masks);
}

}  // namespace causal_conv::gpu::short_filter
