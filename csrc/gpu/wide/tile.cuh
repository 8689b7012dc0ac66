// Moves a tile of the timeline between a tensor of any layout and shared memory, where each channel
// has a *buffer* that runs along time. Channel-last tiles are transposed in registers on the way.
// The prologue is applied on the way in and the epilogue on the way out, so the cores know neither.
#pragma once

#include "gpu/wide/plan.cuh"

namespace causal_conv::gpu::wide {

// In each *round* a thread moves one *item*: 8 positions of one channel, or 2 positions of 8
// channels. Items that are aligned packs, or lie wholly in a gap, take a short unrolled path. A
// mask notes the rounds of the other, *ragged* items, and a loop that can do anything takes those
// an octet at a time.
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
    uint32_t left;   // the rounds that `stage_rest` must load
    uint32_t edges;  // as in `Packs`
  };

  // `offset` bytes into the buffer of the block's channel `c`.
  template <class T>
  CC_DEVICE T* buffer(int c, int offset) const {
    return reinterpret_cast<T*>(shared_memory<char>() + Config::buffer_offset(c, pitch) + offset);
  }

  // Across channels, a warp takes a ragged round together.
  static CC_DEVICE bool in_any_item(bool condition) {
    return kAlongTime ? condition : in_any_lane(condition);
  }

  // Starts to load `count` positions from `first` on.
  template <int kPositions>
  CC_DEVICE void prefetch(Prefetch<kPositions>& ahead, const Operand& source, int first,
                          int count) const {
    ahead.left = ~0u;
    if (!source.packed) return;
    constexpr int kRounds = Prefetch<kPositions>::kRounds;
    const Packs<kRounds> packs = find_packs<kRounds, kLoad>(source, first, count);
    ahead.left = ~0u << kRounds | packs.ragged, ahead.edges = packs.edges;
    fetch(ahead.items, packs, source);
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

  // Multiplies the staged items by their gate, or trims those at an edge.
  template <bool kMayGate, int kPositions>
  CC_DEVICE void amend(const Prefetch<kPositions>& ahead, const Operand& source, int first,
                       int count, int offset) const {
    constexpr int kRounds = Prefetch<kPositions>::kRounds;
    if (kMayGate && source.side && source.packed) {
      Item gates[kRounds];
      fetch(gates, find_packs<kRounds, kSide>(source, first, count), source.side);
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        Item item;
#pragma unroll
        for (int i = 0; i < kPacks; ++i) {
          item[i] = gated(source, from_raw(ahead.items[round][i], source.dtype).widen(),
                          from_raw(gates[round][i], source.side.dtype).widen());
        }
        if (is_within(round, count)) put(item, own_position(), offset + round_bytes<E>(round));
      }
    }
    E* start = buffer<E>(0, offset) + padded<Config, E>(own_position());
#pragma unroll 1
    for (uint32_t edges = kAlongTime ? ahead.edges : 0; edges; edges >>= 8) {
#pragma unroll
      for (int i = 0; i < kOctet; ++i) {
        if (edges & 0xff && !(edges >> i & 1)) start[i] = {};
      }
      start += padded<Config, E>(kRound);
    }
  }

  // Loads and stages the `rounds` that were not prefetched, from any strides and with any gate.
  template <bool kMayGate>
  CC_DEVICE void stage_rest(uint32_t rounds, const Operand& source, int first, int count,
                            int offset) const {
    enum Part { kTokens, kGate, kState, kWrappedState };
    const auto stage_octet = [&](int c, int at) CC_INLINE_LAMBDA {
      const Octet octet = timeline.octet(first + at, first_channel, source.length);
      const StateOctet state = source.past ? timeline.look_up_state(first + at) : StateOctet{};
      // Each part has a byte of the positions that it gives.
      const uint32_t wrapped = state.read & state.wrapped;
      uint32_t parts = octet.live | (kMayGate && source.side ? octet.live << 8 * kGate : 0) |
                       (state.read ^ wrapped) << 8 * kState | wrapped << 8 * kWrappedState;
      Pack<E, 8> pack{};
#pragma unroll 1
      while (parts) {
        const int part = parts & 0xffff ? (parts & 0xff ? kTokens : kGate)
                                        : (parts & 0xff0000 ? kState : kWrappedState);
        const uint32_t bits = parts >> 8 * part & 0xff;
        parts ^= bits << 8 * part;
        const View& view = part == kTokens ? source : part == kGate ? source.side : source.past;
        const int row = part < kState ? octet.row : state.slot;
        const int column = state.column + (part == kState ? 0 : p.states.initial_len);
        const auto loaded =
            pack_at(row, c, part < kState ? octet.token : column, bits).template load<E>(view);
        if (kMayGate && part == kGate) {
          pack = gated(source, pack.widen(), loaded.widen());
          continue;
        }
#pragma unroll
        for (int word = 0; word < pack.kWords; ++word) pack.words[word] |= loaded.words[word];
      }
      pack.store(buffer<E>(c, offset) + padded<Config, E>(at));
    };
    if (!kAlongTime) rounds = warp_or(rounds);
#pragma unroll 1
    for (int round = 0; rounds && round * kRound < count; ++round, rounds >>= 1) {
      if (rounds & 1) for_each_octet(round, count, stage_octet);
    }
  }

  // Finishes and writes the results of the tile at `first`, which lie at the start of the buffers.
  template <Direction kDirection, bool kMayFuse>
  CC_DEVICE void store(const Operand& sink, int first) const {
    constexpr bool kBackward = kDirection == Direction::kBackward;
    constexpr int kRounds = ceil_div(Config::kTokens, kRound);
    if (kRound > Config::kTokens && own_position() >= Config::kTokens) return;
    uint32_t left = (1u << kRounds) - 1;
    if (sink.plain) {
      const auto packs =
          find_packs<kRounds, kBackward ? kStoreWithStates : kStore>(sink, first, Config::kTokens);
      left = packs.ragged;
      Item items[kRounds];
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        Floats<8> z[kPacks];
        take(z, own_position(), round_bytes<float>(round));
#pragma unroll
        for (int i = 0; i < kPacks; ++i) {
          const auto activation = kBackward ? Activation::kNone : p.activation;
          items[round][i] =
              to_raw<E>(sink.dtype, epilogue<Math>(Fusion::kNone, activation, z[i], {}));
          put_raw<false>(items[round][i], packs.whole[round * kPacks + i], has_upper_half(),
                         packs.address[round * kPacks + i], sink.dtype);
        }
      }
      if (!in_any_item(left | packs.edges)) return;
#pragma unroll
      for (int round = 0; kAlongTime && round < kRounds; ++round) {
        if (const uint32_t tokens = packs.edges >> 8 * round & 0xff)
          put_some_raw(items[round][0], tokens, packs.address[round], sink.dtype);
      }
    }
    if (!kAlongTime) left = warp_or(left);
#pragma unroll 1
    for (int round = 0; left; ++round, left >>= 1) {
      if (!(left & 1)) continue;
      const bool has_packs = (kMayFuse || !kAlongTime) && sink.packed && !sink.plain;
      if (has_packs && store_packs<kDirection, kMayFuse>(sink, first, round)) continue;
      for_each_octet(round, Config::kTokens, [&](int c, int at) CC_INLINE_LAMBDA {
        store_octet<kDirection, kMayFuse>(sink, first, c, at);
      });
    }
  }

 private:
  // Where this thread's packs of several rounds lie, and which of them can move in one access.
  template <int kRounds>
  struct Packs {
    char* address[kRounds * kPacks];
    uint32_t whole[kRounds * kPacks];  // not bool, which nvcc would pack into bytes
    uint32_t ragged = 0;               // the rounds that need the general loop
    // Along time, a pack at the *edge* of a sequence has only some of its tokens. It is loaded
    // whole and trimmed in the buffer. This has a byte of those tokens for each round.
    uint32_t edges = 0;
  };

  // What packs are found for. A side has neither edges nor states.
  enum Use { kLoad, kSide, kStore, kStoreWithStates };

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

  // Whether the tensors have the last four channels of this thread's packs.
  CC_DEVICE bool has_upper_half() const {
    return kAlongTime || first_channel + own_channel() + 4 < p.dim;
  }

  // Branches once for all of `body`'s accesses, so that they are in flight together.
  template <class F>
  static CC_DEVICE void with_halves(const Access& view, F body) {
    if constexpr (!kAlongTime) {
      if (view.in_halves) return body(std::true_type{});
    }
    body(std::false_type{});
  }

  template <int kRounds>
  CC_DEVICE void fetch(Item (&items)[kRounds], const Packs<kRounds>& packs,
                       const Access& view) const {
#pragma unroll
    for (int i = 0; i < kRounds * kPacks; ++i) items[i / kPacks][i % kPacks] = {};
    with_halves(view, [&](auto in_halves) CC_INLINE_LAMBDA {
#pragma unroll
      for (int i = 0; i < kRounds * kPacks; ++i) {
        fetch_raw<in_halves>(items[i / kPacks][i % kPacks], packs.whole[i], has_upper_half(),
                             packs.address[i], view.dtype);
      }
    });
  }

  // This thread's channel, at the first token of the first row.
  CC_DEVICE const char* origin_of(const Access& view) const {
    const int channel = first_channel + own_channel();
    const int64_t offset = kAlongTime ? channel * view.channel_stride : channel;
    return static_cast<char*>(view.data) + offset * (sizeof(E) == 2 ? 2 : size_of(view.dtype));
  }

  CC_DEVICE bool is_wanted(int round, int position, int count) const {
    return is_within(round, count) && timeline.holds(position) &&
           (kAlongTime || first_channel + own_channel() < p.dim);
  }

  // `operand` must be packed.
  template <int kRounds, Use kUse>
  CC_DEVICE Packs<kRounds> find_packs(const Operand& operand, int first, int count) const {
    const Access& view = kUse == kSide ? operand.side : operand;
    const char* origin = origin_of(view);
    Packs<kRounds> packs;
    const auto aim = [&](int round, int row, int token) CC_INLINE_LAMBDA {
      char** address = packs.address + round * kPacks;
      address[0] = offset_by(offset_by(origin, row, view.row_bytes), token, view.token_bytes);
      if constexpr (kPacks > 1) address[1] = offset_by(address[0], p.dilation, view.token_bytes);
    };
    // Makes an edge of a ragged pack with these `tokens`, unless it juts out of the tensor.
    const auto try_edge = [&](int round, uint32_t tokens) CC_INLINE_LAMBDA {
      static_assert(!kAlongTime || kRounds <= 4);
      const auto bytes =
          static_cast<uint64_t>(packs.address[round] - static_cast<char*>(view.data));
      if (!(packs.ragged >> round & 1) || !tokens || bytes >= operand.edge_bytes) return;
      packs.edges |= tokens << 8 * round, packs.ragged ^= 1u << round;
      if (kUse == kLoad) packs.whole[round] = true;
    };
    constexpr bool kHasEdges = kAlongTime && kUse != kSide;

    // ---- With a table, an octet says which of its positions are live ----
    if (timeline.octets) {
      const int index = kAlongTime ? 0 : own_position() % 8;
      uint32_t tokens[kRounds];
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        const int position = first + own_position() + round * kRound;
        const Octet octet = timeline.look_up(is_wanted(round, position, count) ? position : -1);
        aim(round, octet.row, octet.token + index * p.dilation);
#pragma unroll
        for (int i = 0; i < kPacks; ++i)
          packs.whole[round * kPacks + i] =
              kAlongTime ? octet.live == Octet::kAll : octet.live >> (index + i) & 1;
        if (kAlongTime ? octet.tokens && octet.live != Octet::kAll : octet.tokens != octet.live)
          packs.ragged |= 1u << round;
        tokens[round] = octet.live == octet.tokens ? octet.live : 0;
      }
      if (kHasEdges && packs.ragged) {
#pragma unroll
        for (int round = 0; round < kRounds; ++round) try_edge(round, tokens[round]);
      }
      if (kUse == kLoad ? operand.past.data != nullptr
                        : kUse == kStoreWithStates && timeline.states)
        find_states<kUse != kLoad>(packs, operand, first, count);
      return packs;
    }

    // ---- Without one, a pack is whole if its first token is one of `starts` ----
    first += own_position() - (kAlongTime ? timeline.shift(first_channel) : 0);
    const int length = operand.length;
    const uint32_t starts = kAlongTime ? greater(length - 7, 0) : length;
    int tokens[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round, first += kRound) {
      const auto [row, token] = timeline.row_and_token(first & INT32_MAX);
      const bool wanted = is_wanted(round, first, count);
      aim(round, row, tokens[round] = token);
#pragma unroll
      for (int i = 0; i < kPacks; ++i)
        packs.whole[round * kPacks + i] = wanted && static_cast<uint32_t>(token + i) < starts;
      // The octet overlaps the row if its first token is between -7 and the last.
      const bool touches = static_cast<uint32_t>(token + 7) < static_cast<uint32_t>(length + 7);
      if (kAlongTime && wanted && touches && !packs.whole[round]) packs.ragged |= 1u << round;
    }
    if (kHasEdges && packs.ragged) {
#pragma unroll
      for (int round = 0; round < kRounds; ++round)
        try_edge(round, Octet::in_row(tokens[round], length));
    }
    return packs;
  }

  // Aims the packs that lie in a gap at the operand's past. Where that is not packed, or there is a
  // final state's gradient to add, it leaves their rounds to the general loop.
  template <bool kStores, int kRounds>
  CC_DEVICE void find_states(Packs<kRounds>& packs, const Operand& operand, int first,
                             int count) const {
    const Access& past = operand.past;
    const int index = kAlongTime ? 0 : own_position() % kOctet;
    first += own_position();
#pragma unroll
    for (int round = 0; round < kRounds; ++round, first += kRound) {
      const StateOctet state = timeline.look_up_state(is_wanted(round, first, count) ? first : -1);
      const uint32_t bits = (kStores ? state.initial : state.read) >> index;
      const bool aims = !kAlongTime && past.packed;
      const uint32_t ragged = (aims ? 0 : bits) | (kStores ? state.final >> index : 0);
      if (ragged % (1u << kItemPositions)) packs.ragged |= 1u << round;
      if (!aims) continue;
      const char* row = offset_by(origin_of(past), state.slot, past.row_bytes);
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
        int column = state.column + (index + i) * p.dilation;
        if (!kStores && column < 0) column += p.states.initial_len;
        char* address = offset_by(row, column, past.token_bytes);
        if (bits >> i & 1) packs.address[round * kPacks + i] = address;
        packs.whole[round * kPacks + i] |= bits >> i & 1;
      }
    }
  }

  // Calls `body(block's channel, position)` for the octets of this warp's items in a round. Lanes
  // lie along the channels, so that their single elements are adjacent.
  template <class F>
  static CC_DEVICE void for_each_octet(int round, int count, F body) {
    constexpr int kLaneOctets = kWarp / Config::kChannels;
    const int warp_first = round * kRound + threadIdx.x / kWarp * (kPacks * kLaneOctets * kOctet);
    if (!kAlongTime) sync_warp();
#pragma unroll 1
    for (int i = 0; i < kPacks; ++i) {
      const int at = warp_first + (i * kLaneOctets + lane_index() / Config::kChannels) * kOctet;
      if (at < count) body(lane_index() % Config::kChannels, at);
    }
  }

  // The positions `bits` of an octet that starts at `token`, in the block's channel `c`.
  CC_DEVICE StridedPack pack_at(int row, int c, int token, uint32_t bits) const {
    const bool exists = kAlongTime || first_channel + c < p.dim;
    return {row, first_channel + c, token, p.dilation, exists ? bits : 0};
  }

  // Writes an item into the buffers, transposing two packs of channels into 8 pairs of positions.
  CC_DEVICE void put(const Item& item, int at, int offset) const {
    if constexpr (kAlongTime) {
      // Unless nvcc sees that the offset is aligned, it stores the pack word by word.
      item[0].store(buffer<E>(0, offset & -16) + padded<Config, E>(at));
    } else {
      E* start = buffer<E>(own_channel(), offset) + padded<Config, E>(at);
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

  // What `sink` takes of a result, given its side.
  template <Direction kDirection>
  CC_DEVICE Floats<8> fused(const Operand& sink, const Floats<8>& z, const Floats<8>& side) const {
    if (kDirection == Direction::kBackward) return sink.side ? prologue_gradient(z, side) : z;
    if (sink.role == Operand::kPreactivationGradient)
      return epilogue_gradient<Math>(Fusion::kNone, p.activation, z, z, side);
    return sink.role == Operand::kOutput ? epilogue<Math>(fusion_of(p), p.activation, z, side)
                                         : out_gate_gradient(z, side);
  }

  // Stores a round's item with its side or in halves, and says whether it did. A ragged round is
  // left whole to the general loop, which reads the side again: that may be the sink's own memory.
  template <Direction kDirection, bool kMayFuse>
  CC_DEVICE bool store_packs(const Operand& sink, int first, int round) const {
    constexpr Use kUse = kDirection == Direction::kBackward ? kStoreWithStates : kStore;
    first += round * kRound;
    Item sides[1]{};
    if (kMayFuse && sink.side)
      fetch(sides, find_packs<1, kSide>(sink, first, Config::kTokens), sink.side);
    const Packs<1> packs = find_packs<1, kUse>(sink, first, Config::kTokens);
    if (in_any_item(packs.ragged)) return false;
    Floats<8> z[kPacks];
    take(z, own_position() + round * kRound);
    Item item;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (kMayFuse)
        z[i] = fused<kDirection>(sink, z[i], from_raw(sides[0][i], sink.side.dtype).widen());
      item[i] = to_raw<E>(sink.dtype, z[i]);
    }
    with_halves(sink, [&](auto in_halves) CC_INLINE_LAMBDA {
#pragma unroll
      for (int i = 0; i < kPacks; ++i)
        put_raw<in_halves>(item[i], packs.whole[i], has_upper_half(), packs.address[i], sink.dtype);
    });
    return true;
  }

  template <Direction kDirection, bool kMayFuse>
  CC_DEVICE void store_octet(const Operand& sink, int first, int c, int at) const {
    const Octet octet = timeline.octet(first + at, first_channel, sink.length);
    Floats<8> z = Pack<float, 8>::load(buffer<float>(c, 0) + padded<Config, float>(at)).widen();
    if (kDirection == Direction::kBackward && timeline.states) {
      const StateOctet state = timeline.look_up_state(first + at);
      if (state.final) {
        const StridedPack final = pack_at(state.slot, c, state.final_column, state.final);
        z = z + final.load<float>(sink.future).widen();
      }
      if (state.initial && sink.past)
        pack_at(state.slot, c, state.column, state.initial).template store<E>(sink.past, z);
    }
    if (!octet.tokens) return;

    const StridedPack pack = pack_at(octet.row, c, octet.token, octet.tokens);
    Floats<8> side{};
    if (kMayFuse && sink.side) side = pack.load<E>(sink.side).widen();
    if (kMayFuse) z = fused<kDirection>(sink, z, side);
    if (octet.live != octet.tokens) {
      const float filler = octet.invalid ? __builtin_nanf("") : 0.0f;
#pragma unroll
      for (int i = 0; i < kOctet; ++i) z[i] = octet.live >> i & 1 ? z[i] : filler;
    }
    pack.store<E>(sink, z);
  }
};

}  // namespace causal_conv::gpu::wide
