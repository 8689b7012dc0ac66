// Moves a tile of the timeline between a tensor of any layout and shared memory, where each channel
// is a row along time. All that a call adds to the bare convolution happens on this way in or out.
#pragma once

#include "gpu/wide/runs.cuh"
#include "gpu/wide/timeline.cuh"

namespace causal_conv::gpu::wide {

// The shape of a block. Channel-first it is one warp with one channel. Channel-last it has enough
// channels to read whole sectors, which it transposes in registers.
template <class Element, int kTeamChannels, int kTeamWarps, int kResidentBlocks>
struct Team {
  using E = Element;  // of the inputs in shared memory; results are float
  static constexpr int kChannels = kTeamChannels, kWarps = kTeamWarps, kBlocks = kResidentBlocks;
  static constexpr bool kAlongTime = kChannels == 1;
  static constexpr int kTokens = kAlongTime ? 512 : 256;
  static constexpr int kThreads = kWarps * kWarp, kWarpChannels = kChannels / kWarps;

  // Where a row keeps `position`. Every stretch is followed by 16 spare bytes, which spread the
  // lanes of each access pattern over all banks.
  template <class T>
  static CC_INLINE constexpr int slot(int position) {
    constexpr unsigned kStretch = sizeof(T) == 4 ? 32 : kTokens / 8;
    return position + static_cast<int>(position / kStretch * (16 / sizeof(T)));
  }

  // Where the block's `index`-th row starts. Each pack of 8 channels gets banks of its own.
  static CC_INLINE constexpr int row_offset(int index, int pitch) {
    return index * pitch + (kChannels > 8 ? (index >> 3) * (1024 / kChannels) : 0);
  }

  static CC_DEVICE void sync() { kAlongTime ? sync_warp() : __syncthreads(); }
};

// A tensor, and whether its whole runs are known to be aligned packs.
struct TiledView : View {
  int length = 0;  // of a row
  bool packed = false;
  int row_bytes = 0, token_bytes = 0;

  // Fills in those, once the timeline is known.
  void fit(int row_length, const DepthwiseParams& p, const Timeline& timeline, bool along_time) {
    length = row_length;
    if (!data) return;
    const int size = size_of(dtype);
    if (greater(batch_stride, time_stride * p.dilation) * size > INT32_MAX) return;
    row_bytes = static_cast<int>(batch_stride * size),
    token_bytes = static_cast<int>(time_stride * size);
    const bool skewed_alike = reinterpret_cast<uintptr_t>(data) / size % 8 == timeline.skew &&
                              batch_stride % 8 == timeline.period.value() % 8 &&
                              channel_stride % 8 == timeline.channel_skew;
    packed = along_time ? time_stride == 1 && p.dilation == 1 && skewed_alike
                        : p.dim % 8 == 0 && packs_channels(*this, 8);
  }
};

// What a tile is loaded from: `values`, or their product with `factor` rounded to `product_dtype`.
struct Source {
  TiledView values;
  View factor;
  DType product_dtype;
};

// What becomes of results `z`.
struct Sink {
  enum Finish : uint8_t {
    kActivate,  // activation(z), plus `side` if there is one
    kMultiply,  // z * side
    kSlope,     // the gradient at z, given the gradient `side` after the activation
  };
  TiledView out;
  View side;
  Finish finish;
  Activation activation;
};

// A thread moves one *item* a round: 8 positions of one channel, or 2 positions of 8 channels.
// Items that are aligned packs, or wholly in a gap, take a short unrolled path. The rest are noted
// in a bit a round, and left to a loop that can do anything.
template <class Team>
class Tile {
  using E = typename Team::E;
  static constexpr int kRuns = Team::kAlongTime ? 1 : 2;
  static constexpr int kPacks = ceil_div(Team::kChannels, 8);
  static constexpr int kRound = Team::kThreads / kPacks * (Team::kAlongTime ? 8 : 2);

  struct Item {
    Pack<E, 8> runs[kRuns];
  };

 public:
  // The first `kPositions` of a tile, on their way from memory and still in its dtype.
  template <int kPositions>
  struct Prefetch {
    static constexpr int kRounds = ceil_div(kPositions, kRound);
    Item items[kRounds];
    uint32_t left;  // the rounds that `stage` must load
  };

  CC_DEVICE Tile(const DepthwiseParams& p, const Timeline& timeline, int first_channel, int pitch)
      : p_(p), timeline_(timeline), first_channel_(first_channel), pitch_(pitch) {}

  // `offset` bytes into the row of the team's channel `c`.
  template <class T>
  CC_DEVICE T* row(int c, int offset) const {
    return reinterpret_cast<T*>(shared_memory<char>() + Team::row_offset(c, pitch_) + offset);
  }

  // Starts to load `count` positions from `first` on.
  template <int kPositions>
  CC_DEVICE void prefetch(Prefetch<kPositions>& ahead, const Source& source, int first,
                          int count) const {
    const TiledView& view = source.values;
    ahead.left = ~0u;
    if (!view.packed || source.factor) return;
    constexpr int kRounds = Prefetch<kPositions>::kRounds;
    const Packs<kRounds> packs = find_packs<kRounds>(view, first, count);
    ahead.left = ~0u << kRounds | packs.ragged;
#pragma unroll
    for (int i = 0; i < kRounds * kRuns; ++i)
      ahead.items[i / kRuns].runs[i % kRuns] =
          fetch_raw<E>(packs.whole[i], packs.address[i], view.dtype);
  }

  // Puts the prefetched items in the rows at `offset`, and returns the rounds that are left.
  template <int kPositions>
  CC_DEVICE uint32_t stage(const Prefetch<kPositions>& ahead, const Source& source, int count,
                           int offset) const {
    constexpr int kRounds = Prefetch<kPositions>::kRounds;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      Item item;
#pragma unroll
      for (int i = 0; i < kRuns; ++i)
        item.runs[i] = from_raw(ahead.items[round].runs[i], source.values.dtype);
      if (is_within(round, count)) put(item, own_position(), offset + round_bytes<E>(round));
    }
    return kRounds * kRound < count ? ahead.left : ahead.left % (1u << kRounds);
  }

  CC_DEVICE void stage_rest(uint32_t rounds, const Source& source, int first, int count,
                            int offset) const {
#pragma unroll 1
    for (int at = own_position(); rounds && at < count; at += kRound, rounds >>= 1) {
      if (!(rounds & 1)) continue;
      const Span span = timeline_.span(first + at, first_channel_, source.values.length);
      Item item{};
#pragma unroll 1
      for (int operand = 0; operand < (source.factor ? 2 : 1); ++operand) {
        const View& view = operand ? source.factor : source.values;
#pragma unroll
        for (int i = 0; i < kRuns; ++i) {
          const auto run = run_at(span, span.live, at + i).template load<E>(view);
          item.runs[i] = operand ? product(item.runs[i], run, source.product_dtype) : run;
        }
      }
      put(item, at, offset);
    }
  }

  // Fills the gaps among staged inputs with initial states.
  CC_RARE void stage_states(Tile tile, int first, int count, int offset) {
    const States& states = tile.p_.states;
    Team::sync();
    tile.for_each_near_state(first, count, [&](const Sequence& s, int c, int at, int t) {
      if (t >= s.begin || t < s.begin - tile.p_.history()) return;
      const int column = past_column(states, s, s.begin - t);
      if (column < 0) return;
      tile.template row<E>(c, offset)[Team::template slot<E>(at)] =
          load_as<E>(states.initial, s.read_slot, tile.first_channel_ + c, column);
    });
  }

  // Calls `body(sequence, team's channel, position - first, token)` in the spans next to a state.
  template <class F>
  CC_DEVICE void for_each_near_state(int first, int count, F body) const {
    const int c = threadIdx.x % Team::kChannels;
    if (first_channel_ + c >= p_.dim) return;
#pragma unroll 1
    for (int at = threadIdx.x / Team::kChannels * 8; at < count;
         at += Team::kThreads / Team::kChannels * 8) {
      const Span span = timeline_.look_up(first + at);
      if (!(span.flags & Span::kTouchesState)) continue;
      const Sequence s = timeline_.sequences[span.sequence];
#pragma unroll 1
      for (int i = 0; i < Span::kLength; ++i) body(s, c, at + i, span.token + i * p_.dilation);
    }
  }

  // Finishes and writes the results, which start their rows, of the tile at `first`.
  template <bool kActivates>
  CC_DEVICE void store(const Sink& sink, int first) const {
    const Activation activation = kActivates ? sink.activation : Activation::kNone;
    constexpr int kRounds = ceil_div(Team::kTokens, kRound);
    if (kRound > Team::kTokens && own_position() >= Team::kTokens) return;
    uint32_t left = (1u << kRounds) - 1;
    if (sink.out.packed && !sink.side) {
      const Packs<kRounds> packs = find_packs<kRounds>(sink.out, first, Team::kTokens);
      left = packs.ragged;
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        Floats<8> z[kRuns];
        take(z, own_position(), round_bytes<float>(round));
#pragma unroll
        for (int i = 0; i < kRuns; ++i) {
          put_rounded<E>(packs.whole[round * kRuns + i], packs.address[round * kRuns + i],
                         sink.out.dtype, activate<Math>(activation, z[i]));
        }
      }
    }
#pragma unroll 1
    for (int at = own_position(); left; at += kRound, left >>= 1) {
      if (left & 1) store_any_item(sink, activation, first, at);
    }
  }

 private:
  // This thread's runs of several rounds.
  template <int kRounds>
  struct Packs {
    char* address[kRounds * kRuns];
    uint32_t whole[kRounds * kRuns];  // not bool, which nvcc would pack into bytes
    uint32_t ragged = 0;              // the rounds with tokens that are in no whole pack
  };

  static CC_DEVICE int own_position() { return threadIdx.x / kPacks * (Team::kAlongTime ? 8 : 2); }
  static CC_DEVICE int own_channel() { return threadIdx.x % kPacks * 8; }

  // `count` is never less than a tile.
  static CC_DEVICE bool is_within(int round, int count) {
    return (round + 1) * kRound <= Team::kTokens || round * kRound + own_position() < count;
  }

  template <class T>
  static CC_DEVICE constexpr int round_bytes(int round) {
    return Team::template slot<T>(round * kRound) * static_cast<int>(sizeof(T));
  }

  template <int kRounds>
  CC_DEVICE Packs<kRounds> find_packs(const TiledView& view, int first, int count) const {
    const int channel = first_channel_ + own_channel();
    const int64_t channel_offset = Team::kAlongTime ? channel * view.channel_stride : channel;
    const char* origin =
        static_cast<char*>(view.data) + channel_offset * (sizeof(E) == 2 ? 2 : size_of(view.dtype));
    Packs<kRounds> packs;
    const auto aim = [&](int round, int row, int token) CC_INLINE_LAMBDA {
      char** address = packs.address + round * kRuns;
      address[0] = offset_by(offset_by(origin, row, view.row_bytes), token, view.token_bytes);
      if constexpr (kRuns > 1) address[1] = offset_by(address[0], p_.dilation, view.token_bytes);
    };
    const auto is_wanted = [&](int round, int position) CC_INLINE_LAMBDA {
      return is_within(round, count) && timeline_.holds(position) &&
             (Team::kAlongTime || channel < p_.dim);
    };

    first += own_position();
    if (timeline_.spans) {
      const int index = Team::kAlongTime ? 0 : own_position() % 8;
#pragma unroll
      for (int round = 0; round < kRounds; ++round, first += kRound) {
        const Span span = timeline_.look_up(is_wanted(round, first) ? first : -1);
        aim(round, span.row, span.token + index * p_.dilation);
#pragma unroll
        for (int i = 0; i < kRuns; ++i)
          packs.whole[round * kRuns + i] =
              Team::kAlongTime ? span.live == Span::kAll : span.live >> (index + i) & 1;
        if (Team::kAlongTime ? span.tokens && span.live != Span::kAll : span.tokens != span.live)
          packs.ragged |= 1u << round;
      }
      return packs;
    }
    if (Team::kAlongTime) first -= timeline_.shift(channel);
    const uint32_t starts = Team::kAlongTime ? greater(view.length - 7, 0) : view.length;
#pragma unroll
    for (int round = 0; round < kRounds; ++round, first += kRound) {
      const auto [row, token] = timeline_.place(first & INT32_MAX);
      const bool wanted = is_wanted(round, first);
      aim(round, row, token);
#pragma unroll
      for (int i = 0; i < kRuns; ++i)
        packs.whole[round * kRuns + i] = wanted && static_cast<uint32_t>(token + i) < starts;
      const bool touches =
          static_cast<uint32_t>(token + 7) < static_cast<uint32_t>(view.length + 7);
      if (Team::kAlongTime && wanted && touches && !packs.whole[round]) packs.ragged |= 1u << round;
    }
    return packs;
  }

  // This thread's run at `position`, which lies in `span`. `bits` are the positions wanted.
  CC_DEVICE Run run_at(const Span& span, uint32_t bits, int position) const {
    if (Team::kAlongTime) return {span.row, first_channel_, span.token, true, p_.dilation, bits};
    const int channel = first_channel_ + own_channel(), index = position & 7;
    const int token = span.token + index * p_.dilation;
    const uint32_t channels = (1u << clamp(p_.dim - channel, 0, 8)) - 1;
    return {span.row, channel, token, false, 1, bits >> index & 1 ? channels : 0};
  }

  CC_DEVICE void put(const Item& item, int at, int offset) const {
    E* slot = row<E>(own_channel(), offset) + Team::template slot<E>(at);
    if constexpr (Team::kAlongTime) {
      item.runs[0].store(slot);
    } else {
#pragma unroll
      for (int c = 0; c < 8; ++c) {
        Pack<E, 2> pair;
        if constexpr (sizeof(E) == 4) {
          pair = {item.runs[0].words[c], item.runs[1].words[c]};
        } else {
          const uint32_t a = item.runs[0].words[c / 2], b = item.runs[1].words[c / 2];
          pair = {c % 2 ? a >> 16 | (b & 0xffff0000u) : (a & 0xffffu) | b << 16};
        }
        pair.store(slot + c * (pitch_ / static_cast<int>(sizeof(E))));
      }
    }
  }

  CC_DEVICE void take(Floats<8> (&results)[kRuns], int at, int offset = 0) const {
    const float* slot = row<float>(own_channel(), offset) + Team::template slot<float>(at);
    if constexpr (Team::kAlongTime) {
      results[0] = Pack<float, 8>::load(slot).widen();
    } else {
#pragma unroll
      for (int c = 0; c < 8; ++c) {
        const auto pair = Pack<float, 2>::load(slot + c * (pitch_ / 4));
        results[0][c] = pair[0], results[1][c] = pair[1];
      }
    }
  }

  CC_DEVICE void store_any_item(const Sink& sink, Activation activation, int first, int at) const {
    const Span span = timeline_.span(first + at, first_channel_, sink.out.length);
    Floats<8> results[kRuns];
    take(results, at);
#pragma unroll 1
    for (int i = 0; i < kRuns; ++i, results[0] = results[kRuns - 1]) {
      const Run run = run_at(span, span.tokens, at + i);
      Floats<8> z = results[0], side{};
      if (sink.side) side = run.load<E>(sink.side).widen();
      if (sink.finish == Sink::kSlope) {
        z = activation_gradient<Math>(activation, z, side);
      } else {
        z = activate<Math>(activation, z);
        if (sink.side) z = sink.finish == Sink::kMultiply ? z * side : z + side;
      }
      if (span.live != span.tokens) {
        const uint32_t live = run_at(span, span.live, at + i).wanted;
        const float filler = span.flags & Span::kInvalid ? __builtin_nanf("") : 0.0f;
#pragma unroll
        for (int j = 0; j < 8; ++j) z[j] = live >> j & 1 ? z[j] : filler;
      }
      run.store<E>(sink.out, z);
    }
  }

  const DepthwiseParams& p_;
  const Timeline& timeline_;
  int first_channel_, pitch_;
};

}  // namespace causal_conv::gpu::wide
