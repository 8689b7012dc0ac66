// Moves a tile of the timeline between a tensor of any layout and shared memory, where each channel
// has a *buffer* that runs along time. Channel-last tiles are transposed in registers on the way.
// The prologue is applied on the way in and the epilogue on the way out, so the cores know neither.
#pragma once

#include "gpu/wide/plan.cuh"

namespace causal_conv::gpu::wide {

// In each *round* a thread moves one *item*: 8 positions of one channel, or 2 positions of 8
// channels. Items that are aligned packs, or lie wholly in a gap, take a short unrolled path. A
// mask notes the rounds of the other, *ragged* items, and a loop that can do anything takes those.
template <class Config>
struct Tile {
  const DepthwiseParams& p;
  const Timeline& timeline;
  int first_channel, pitch;

  using E = typename Config::E;
  static constexpr bool kAlongTime = Config::kAlongTime;
  static constexpr int kPacks = kAlongTime ? 1 : 2;
  static constexpr int kItemPositions = kAlongTime ? kOctet : 2;
  static constexpr int kChannelPacks = ceil_div(Config::kChannels, 8);
  static constexpr int kRound = Config::kThreads / kChannelPacks * kItemPositions;  // positions

  using Item = Pack<E, 8>[kPacks];

  // The first `kPositions` of a tile, on their way from memory and still in its dtype.
  template <int kPositions>
  struct Prefetch {
    static constexpr int kRounds = ceil_div(kPositions, kRound);
    Item items[kRounds];
    uint32_t left;  // the rounds that `stage_rest` must load
  };

  // `offset` bytes into the buffer of the block's channel `c`.
  template <class T>
  CC_DEVICE T* buffer(int c, int offset) const {
    return reinterpret_cast<T*>(shared_memory<char>() + Config::buffer_offset(c, pitch) + offset);
  }

  // Starts to load `count` positions from `first` on.
  template <int kPositions>
  CC_DEVICE void prefetch(Prefetch<kPositions>& ahead, const Operand& source, int first,
                          int count) const {
    ahead.left = ~0u;
    if (!source.packed || source.side) return;
    constexpr int kRounds = Prefetch<kPositions>::kRounds;
    const Packs<kRounds> packs = find_packs<kRounds>(source, first, count);
    ahead.left = ~0u << kRounds | packs.ragged;
#pragma unroll
    for (int i = 0; i < kRounds * kPacks; ++i)
      ahead.items[i / kPacks][i % kPacks] =
          fetch_raw<E>(packs.whole[i], packs.address[i], source.dtype);
  }

  // Puts the prefetched items in the buffers at `offset`, and returns the rounds that are left.
  template <int kPositions>
  CC_DEVICE uint32_t stage(const Prefetch<kPositions>& ahead, const Operand& source, int count,
                           int offset) const {
    constexpr int kRounds = Prefetch<kPositions>::kRounds;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      Item item;
#pragma unroll
      for (int i = 0; i < kPacks; ++i) item[i] = from_raw(ahead.items[round][i], source.dtype);
      if (is_within(round, count)) put(item, own_position(), offset + round_bytes<E>(round));
    }
    return kRounds * kRound < count ? ahead.left : ahead.left % (1u << kRounds);
  }

  // Loads and stages the `rounds` that were not prefetched, from any strides and with any gate.
  CC_DEVICE void stage_rest(uint32_t rounds, const Operand& source, int first, int count,
                            int offset) const {
#pragma unroll 1
    for (int at = own_position(); rounds && at < count; at += kRound, rounds >>= 1) {
      if (!(rounds & 1)) continue;
      const Octet octet = timeline.octet(first + at, first_channel, source.length);
      Item item{};
#pragma unroll 1
      for (int gate = 0; gate < (source.side ? 2 : 1); ++gate) {
        const View& view = gate ? source.side : source;
#pragma unroll
        for (int i = 0; i < kPacks; ++i) {
          const auto pack = pack_at(octet, octet.live, at + i).template load<E>(view);
          item[i] = gate ? gated(source, item[i].widen(), pack.widen()) : pack;
        }
      }
      put(item, at, offset);
    }
  }

  // Fills the gaps among staged inputs with initial states.
  CC_RARE void stage_states(Tile tile, int first, int count, int offset) {
    const States& states = tile.p.states;
    Config::sync();
    tile.for_each_near_state(first, count, [&](const Sequence& s, int c, int at, int t) {
      if (t >= s.begin || t < s.begin - tile.p.history()) return;
      const int column = past_column(states, s, s.begin - t);
      if (column < 0) return;
      tile.template buffer<E>(c, offset)[padded<Config, E>(at)] = Math::narrow<E>(
          load_any<Math, float>(states.initial, s.read_slot, tile.first_channel + c, column));
    });
  }

  // Calls `body(sequence, block's channel, position - first, token)` in the octets next to a state.
  template <class F>
  CC_DEVICE void for_each_near_state(int first, int count, F body) const {
    const int c = threadIdx.x % Config::kChannels;
    if (first_channel + c >= p.dim) return;
#pragma unroll 1
    for (int at = threadIdx.x / Config::kChannels * 8; at < count;
         at += Config::kThreads / Config::kChannels * 8) {
      const Octet octet = timeline.look_up(first + at);
      if (!(octet.flags & Octet::kTouchesState)) continue;
      const Sequence s = timeline.sequences[octet.sequence];
#pragma unroll 1
      for (int i = 0; i < kOctet; ++i) body(s, c, at + i, octet.token + i * p.dilation);
    }
  }

  // Finishes and writes the results of the tile at `first`, which lie at the start of the buffers.
  template <Direction kDirection>
  CC_DEVICE void store(const Operand& sink, int first) const {
    const auto activation = kDirection == Direction::kForward ? p.activation : Activation::kNone;
    constexpr int kRounds = ceil_div(Config::kTokens, kRound);
    if (kRound > Config::kTokens && own_position() >= Config::kTokens) return;
    uint32_t left = (1u << kRounds) - 1;
    if (sink.packed && !sink.side) {
      const Packs<kRounds> packs = find_packs<kRounds>(sink, first, Config::kTokens);
      left = packs.ragged;
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        Floats<8> z[kPacks];
        take(z, own_position(), round_bytes<float>(round));
#pragma unroll
        for (int i = 0; i < kPacks; ++i) {
          put_rounded<E>(packs.whole[round * kPacks + i], packs.address[round * kPacks + i],
                         sink.dtype, epilogue<Math>(Fusion::kNone, activation, z[i], {}));
        }
      }
    }
#pragma unroll 1
    for (int at = own_position(); left; at += kRound, left >>= 1) {
      if (left & 1) store_ragged<kDirection>(sink, first, at);
    }
  }

 private:
  // Where this thread's packs of several rounds lie, and which of them can move in one access.
  template <int kRounds>
  struct Packs {
    char* address[kRounds * kPacks];
    uint32_t whole[kRounds * kPacks];  // not bool, which nvcc would pack into bytes
    uint32_t ragged = 0;               // the rounds with tokens that are in no whole pack
  };

  static CC_DEVICE int own_position() { return threadIdx.x / kChannelPacks * kItemPositions; }
  static CC_DEVICE int own_channel() { return threadIdx.x % kChannelPacks * 8; }

  // Whether this thread's item is among `count` positions, which are never fewer than a tile's.
  static CC_DEVICE bool is_within(int round, int count) {
    return (round + 1) * kRound <= Config::kTokens || round * kRound + own_position() < count;
  }

  template <class T>
  static CC_DEVICE constexpr int round_bytes(int round) {
    return padded<Config, T>(round * kRound) * static_cast<int>(sizeof(T));
  }

  // `view` must be packed.
  template <int kRounds>
  CC_DEVICE Packs<kRounds> find_packs(const Operand& view, int first, int count) const {
    const int channel = first_channel + own_channel();
    const int64_t channel_offset = kAlongTime ? channel * view.channel_stride : channel;
    const char* origin =
        static_cast<char*>(view.data) + channel_offset * (sizeof(E) == 2 ? 2 : size_of(view.dtype));
    Packs<kRounds> packs;
    const auto aim = [&](int round, int row, int token) CC_INLINE_LAMBDA {
      char** address = packs.address + round * kPacks;
      address[0] = offset_by(offset_by(origin, row, view.row_bytes), token, view.token_bytes);
      if constexpr (kPacks > 1) address[1] = offset_by(address[0], p.dilation, view.token_bytes);
    };
    const auto is_wanted = [&](int round, int position) CC_INLINE_LAMBDA {
      return is_within(round, count) && timeline.holds(position) && (kAlongTime || channel < p.dim);
    };

    first += own_position();
    // ---- With a table, an octet says which of its positions are live ----
    if (timeline.octets) {
      const int index = kAlongTime ? 0 : own_position() % 8;
#pragma unroll
      for (int round = 0; round < kRounds; ++round, first += kRound) {
        const Octet octet = timeline.look_up(is_wanted(round, first) ? first : -1);
        aim(round, octet.row, octet.token + index * p.dilation);
#pragma unroll
        for (int i = 0; i < kPacks; ++i)
          packs.whole[round * kPacks + i] =
              kAlongTime ? octet.live == Octet::kAll : octet.live >> (index + i) & 1;
        if (kAlongTime ? octet.tokens && octet.live != Octet::kAll : octet.tokens != octet.live)
          packs.ragged |= 1u << round;
      }
      return packs;
    }

    // ---- Without one, a pack is whole if its first token is one of `starts` ----
    if (kAlongTime) first -= timeline.shift(channel);
    const uint32_t starts = kAlongTime ? greater(view.length - 7, 0) : view.length;
#pragma unroll
    for (int round = 0; round < kRounds; ++round, first += kRound) {
      const auto [row, token] = timeline.row_and_token(first & INT32_MAX);
      const bool wanted = is_wanted(round, first);
      aim(round, row, token);
#pragma unroll
      for (int i = 0; i < kPacks; ++i)
        packs.whole[round * kPacks + i] = wanted && static_cast<uint32_t>(token + i) < starts;
      // The octet overlaps the row if its first token is between -7 and the last.
      const bool touches =
          static_cast<uint32_t>(token + 7) < static_cast<uint32_t>(view.length + 7);
      if (kAlongTime && wanted && touches && !packs.whole[round]) packs.ragged |= 1u << round;
    }
    return packs;
  }

  // This thread's pack at `position`, which lies in `octet`. `bits` are the positions wanted.
  CC_DEVICE StridedPack pack_at(const Octet& octet, uint32_t bits, int position) const {
    if (kAlongTime) return {octet.row, first_channel, octet.token, true, p.dilation, bits};
    const int channel = first_channel + own_channel(), index = position & 7;
    const int token = octet.token + index * p.dilation;
    const uint32_t channels = (1u << clamp(p.dim - channel, 0, 8)) - 1;
    return {octet.row, channel, token, false, 1, bits >> index & 1 ? channels : 0};
  }

  // Writes an item into the buffers, transposing two packs of channels into 8 pairs of positions.
  CC_DEVICE void put(const Item& item, int at, int offset) const {
    E* start = buffer<E>(own_channel(), offset) + padded<Config, E>(at);
    if constexpr (kAlongTime) {
      item[0].store(start);
    } else {
#pragma unroll
      for (int c = 0; c < 8; ++c) {
        const auto pair = Pack<E, 2>::gather([&](int i) { return item[i][c]; });
        pair.store(start + c * (pitch / static_cast<int>(sizeof(E))));
      }
    }
  }

  // The reverse of `put`, for results.
  CC_DEVICE void take(Floats<8> (&results)[kPacks], int at, int offset = 0) const {
    const float* start = buffer<float>(own_channel(), offset) + padded<Config, float>(at);
    if constexpr (kAlongTime) {
      results[0] = Pack<float, 8>::load(start).widen();
    } else {
#pragma unroll
      for (int c = 0; c < 8; ++c) {
        const auto pair = Pack<float, 2>::load(start + c * (pitch / 4));
        results[0][c] = pair[0], results[1][c] = pair[1];
      }
    }
  }

  // Multiplies x by the input gate, or dy by the output gate. Only the first product is rounded.
  static CC_DEVICE Pack<E, 8> gated(const Operand& source, Floats<8> value, Floats<8> gate) {
    const bool is_x = source.role == Operand::kInput;
    value = is_x ? prologue(value, gate, [](const Floats<8>& exact) { return exact; })
                 : epilogue_gradient<Math>(Fusion::kGate, Activation::kNone, {}, gate, value);
    return round_to<E>(is_x ? source.dtype : DType::kFloat, value);
  }

  template <Direction kDirection>
  CC_DEVICE void store_ragged(const Operand& sink, int first, int at) const {
    const Octet octet = timeline.octet(first + at, first_channel, sink.length);
    Floats<8> results[kPacks];
    take(results, at);
#pragma unroll 1
    for (int i = 0; i < kPacks; ++i, results[0] = results[kPacks - 1]) {
      const StridedPack pack = pack_at(octet, octet.tokens, at + i);
      Floats<8> z = results[0], side{};
      if (sink.side) side = pack.load<E>(sink.side).widen();
      if constexpr (kDirection == Direction::kBackward) {
        if (sink.side) z = prologue_gradient(z, side);
      } else if (sink.role == Operand::kPreactivationGradient) {
        z = epilogue_gradient<Math>(Fusion::kNone, p.activation, z, z, side);
      } else {
        z = sink.role == Operand::kOutput ? epilogue<Math>(fusion_of(p), p.activation, z, side)
                                          : out_gate_gradient(z, side);
      }
      if (octet.live != octet.tokens) {
        const uint32_t live = pack_at(octet, octet.live, at + i).wanted;
        const float filler = octet.flags & Octet::kInvalid ? __builtin_nanf("") : 0.0f;
#pragma unroll
        for (int j = 0; j < 8; ++j) z[j] = live >> j & 1 ? z[j] : filler;
      }
      pack.store<E>(sink, z);
    }
  }
};

}  // namespace causal_conv::gpu::wide
