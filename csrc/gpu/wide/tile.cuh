// Moves a tile of the timeline between a tensor of any layout and shared memory, where each channel
// has a *buffer* that runs along time. Channel-last tiles are transposed in registers on the way.
// The prologue is applied on the way in and the epilogue on the way out, so the cores know neither.
//
//                         in                out
//   whole packs           prefetch, stage   store_whole
//   a gate or a residual  amend             store_packs
//   ragged items          stage_rest        store_octet
//
// The first row is unrolled, and is all that most tiles run. The last is a loop that can do
// anything. items.cuh explains rounds, items and packs.
#pragma once

#include "gpu/wide/items.cuh"

namespace causal_conv::gpu::wide {

template <class Config>
struct Tile {
  const DepthwiseParams& p;
  const Timeline& timeline;
  int first_channel, pitch;

  using E = typename Config::E;
  using Own = Items<Config>;
  static constexpr bool kAlongTime = Config::kAlongTime;
  static constexpr int kPacks = Own::kPacks, kRound = Own::kRound;
  using Item = Pack<E, 8>[kPacks];

  // The first `kPositions` of a tile, on their way from memory and still in its dtype.
  template <int kPositions>
  struct Prefetch {
    static constexpr int kRounds = ceil_div(kPositions, kRound);
    Item items[kRounds];
    uint32_t left;   // a bit for each round that `stage_rest` must load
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
    const auto packs = find_packs<kRounds, Use::kLoad>(source, first, count);
    ahead.left = ~0u << kRounds | packs.ragged;
    ahead.edges = packs.edges;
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
      if (Own::is_within(round, count)) put(item, offset + round_bytes<E>(round));
    }
    return kRounds * kRound < count ? ahead.left : ahead.left % (1u << kRounds);
  }

  // Multiplies the staged items by their gate, or trims those at an edge.
  template <bool kMayGate, int kPositions>
  CC_DEVICE void amend(const Prefetch<kPositions>& ahead, const Operand& source, int first,
                       int count, int offset) const {
    if (kMayGate && source.side && source.packed) stage_gated(ahead, source, first, count, offset);
    if (kAlongTime) trim_edges(ahead.edges, offset);
  }

  // Loads and stages the `rounds` that were not prefetched, from any strides and with any gate.
  template <bool kMayGate>
  CC_DEVICE void stage_rest(uint32_t rounds, const Operand& source, int first, int count,
                            int offset) const {
    if (!kAlongTime) rounds = warp_or(rounds);
#pragma unroll 1
    for (int round = 0; rounds && round * kRound < count; ++round, rounds >>= 1) {
      if (!(rounds & 1)) continue;
      Own::for_each_octet(round, count, [&](int c, int at) CC_INLINE_LAMBDA {
        const Pack<E, 8> inputs = load_octet<kMayGate>(source, c, first + at);
        inputs.store(buffer<E>(c, offset) + padded<Config, E>(at));
      });
    }
  }

  // Finishes and writes the results of the tile at `first`, which lie at the start of the buffers.
  template <Direction kDirection, bool kMayFuse>
  CC_DEVICE void store(const Operand& sink, int first) const {
    if (kRound > Config::kTokens && Own::own_position() >= Config::kTokens) return;
    uint32_t left = (1u << kTileRounds) - 1;
    if (sink.plain) {
      const auto packs =
          find_packs<kTileRounds, kStoreUse<kDirection>>(sink, first, Config::kTokens);
      left = packs.ragged;
      Item items[kTileRounds];
      store_whole<kDirection>(sink, packs, items);
      if (!in_any_item(left | packs.edges)) return;
      if (kAlongTime) store_edges(sink, packs, items);
    }
    if (!kAlongTime) left = warp_or(left);
#pragma unroll 1
    for (int round = 0; left; ++round, left >>= 1) {
      if (!(left & 1)) continue;
      const bool has_packs = (kMayFuse || !kAlongTime) && sink.packed && !sink.plain;
      if (has_packs && store_packs<kDirection, kMayFuse>(sink, first, round)) continue;
      Own::for_each_octet(round, Config::kTokens, [&](int c, int at) CC_INLINE_LAMBDA {
        store_octet<kDirection, kMayFuse>(sink, first, c, at);
      });
    }
  }

 private:
  static constexpr int kTileRounds = ceil_div(Config::kTokens, kRound);

  // Backward stores the gradients of initial states with those of the tokens.
  template <Direction kDirection>
  static constexpr Use kStoreUse =
      kDirection == Direction::kBackward ? Use::kStoreWithStates : Use::kStore;

  // ---- From a tensor into the buffers ----

  // Stages the prefetched items again, now multiplied by their gate.
  template <int kPositions>
  CC_DEVICE void stage_gated(const Prefetch<kPositions>& ahead, const Operand& source, int first,
                             int count, int offset) const {
    constexpr int kRounds = Prefetch<kPositions>::kRounds;
    Item gates[kRounds];
    fetch(gates, find_packs<kRounds, Use::kSide>(source, first, count), source.side);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      Item item;
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
        item[i] = gated(source, from_raw(ahead.items[round][i], source.dtype).widen(),
                        from_raw(gates[round][i], source.side.dtype).widen());
      }
      if (Own::is_within(round, count)) put(item, offset + round_bytes<E>(round));
    }
  }

  // Zeroes what the packs at an edge have brought along from beyond their sequence.
  CC_DEVICE void trim_edges(uint32_t edges, int offset) const {
    E* start = buffer<E>(0, offset) + padded<Config, E>(Own::own_position());
#pragma unroll 1
    for (; edges; edges >>= 8) {
#pragma unroll
      for (int i = 0; i < kOctet; ++i) {
        if (edges & 0xff && !(edges >> i & 1)) start[i] = {};
      }
      start += padded<Config, E>(kRound);
    }
  }

  // The inputs of the block's channel `c` in the octet at `position`. They come in up to four
  // *parts*, which share one loop so that the load, which is long, is compiled only once.
  template <bool kMayGate>
  CC_DEVICE Pack<E, 8> load_octet(const Operand& source, int c, int position) const {
    enum Part { kTokens, kGate, kState, kWrappedState };
    const Octet octet = timeline.octet(position, first_channel, source.length);
    const StateOctet state = source.past ? timeline.look_up_state(position) : StateOctet{};
    const uint32_t wrapped = state.read & state.wrapped;
    // Each part has a byte here, with a bit for each position that it gives.
    uint32_t parts = octet.live | (kMayGate && source.side ? octet.live << 8 * kGate : 0) |
                     (state.read ^ wrapped) << 8 * kState | wrapped << 8 * kWrappedState;
    Pack<E, 8> inputs{};
#pragma unroll 1
    while (parts) {
      const int part = parts & 0xffff ? (parts & 0xff ? kTokens : kGate)
                                      : (parts & 0xff0000 ? kState : kWrappedState);
      const uint32_t positions = parts >> 8 * part & 0xff;
      parts ^= positions << 8 * part;
      const View& view = part == kTokens ? source : part == kGate ? source.side : source.past;
      const int row = part < kState ? octet.row : state.slot;
      const int column = state.column + (part == kState ? 0 : p.states.initial_len);
      const StridedPack where = pack_at(row, c, part < kState ? octet.token : column, positions);
      const Pack<E, 8> loaded = where.load<E>(view);
      if (kMayGate && part == kGate) {
        inputs = gated(source, inputs.widen(), loaded.widen());
        continue;
      }
#pragma unroll
      for (int word = 0; word < inputs.kWords; ++word) inputs.words[word] |= loaded.words[word];
    }
    return inputs;
  }

  // Starts to load the whole packs. The others become zeros.
  template <int kRounds>
  CC_DEVICE void fetch(Item (&items)[kRounds], const Packs<Config, kRounds>& packs,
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

  // Writes an item into the buffers, transposing two packs of channels into 8 pairs of positions.
  CC_DEVICE void put(const Item& item, int offset) const {
    const int index = padded<Config, E>(Own::own_position());
    if constexpr (kAlongTime) {
      // Unless nvcc sees that the offset is aligned, it stores the pack word by word.
      item[0].store(buffer<E>(0, offset & -16) + index);
    } else {
      E* start = buffer<E>(Own::own_channel(), offset) + index;
#pragma unroll
      for (int c = 0; c < 8; ++c) {
        const auto pair = Pack<E, 2>::gather([&](int i) { return item[i][c]; });
        pair.store(start + c * (pitch / static_cast<int>(sizeof(E))));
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

  // ---- From the buffers into a tensor ----

  // Stores the whole packs of a sink without a side. `items` gets all results, in the sink's dtype.
  template <Direction kDirection>
  CC_DEVICE void store_whole(const Operand& sink, const Packs<Config, kTileRounds>& packs,
                             Item (&items)[kTileRounds]) const {
#pragma unroll
    for (int round = 0; round < kTileRounds; ++round) {
      Floats<8> z[kPacks];
      take(z, Own::own_position(), round_bytes<float>(round));
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
        const auto activation =
            kDirection == Direction::kBackward ? Activation::kNone : p.activation;
        items[round][i] =
            to_raw<E>(sink.dtype, epilogue<Math>(Fusion::kNone, activation, z[i], {}));
        put_raw<false>(items[round][i], packs.whole[round * kPacks + i], has_upper_half(),
                       packs.address[round * kPacks + i], sink.dtype);
      }
    }
  }

  CC_DEVICE void store_edges(const Operand& sink, const Packs<Config, kTileRounds>& packs,
                             const Item (&items)[kTileRounds]) const {
#pragma unroll
    for (int round = 0; round < kTileRounds; ++round) {
      if (const uint32_t tokens = packs.edges >> 8 * round & 0xff)
        put_some_raw(items[round][0], tokens, packs.address[round], sink.dtype);
    }
  }

  // Stores a round's item with its side or in halves, and says whether it did. A ragged round is
  // left whole to `store_octet`, which reads the side again: that may be the sink's own memory.
  template <Direction kDirection, bool kMayFuse>
  CC_DEVICE bool store_packs(const Operand& sink, int first, int round) const {
    first += round * kRound;
    Item sides[1]{};
    if (kMayFuse && sink.side)
      fetch(sides, find_packs<1, Use::kSide>(sink, first, Config::kTokens), sink.side);
    const auto packs = find_packs<1, kStoreUse<kDirection>>(sink, first, Config::kTokens);
    if (in_any_item(packs.ragged)) return false;
    Floats<8> z[kPacks];
    take(z, Own::own_position() + round * kRound);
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

  // Stores the octet `at` positions into the tile, for the block's channel `c`. Backward it takes
  // in the final state's gradient, and leaves the initial state's.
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

  // The reverse of `put`, for the results `at` positions into the tile.
  CC_DEVICE void take(Floats<8> (&results)[kPacks], int at, int offset = 0) const {
    const float* start = buffer<float>(Own::own_channel(), offset) + padded<Config, float>(at);
    if constexpr (kAlongTime) {
      results[0] = Pack<float, 8>::load(start).widen();
    } else {
#pragma unroll
      for (int c = 0; c < 8; ++c) {
        const auto pair = Pack<float, 2>::load(start + c * (pitch / 4));
        results[0][c] = pair[0];
        results[1][c] = pair[1];
      }
    }
  }

  // The value to store for the sum `z`: what the sink's role makes of it and its side.
  template <Direction kDirection>
  CC_DEVICE Floats<8> fused(const Operand& sink, const Floats<8>& z, const Floats<8>& side) const {
    if (kDirection == Direction::kBackward) return sink.side ? prologue_gradient(z, side) : z;
    if (sink.role == Operand::kPreactivationGradient)
      return epilogue_gradient<Math>(Fusion::kNone, p.activation, z, z, side);
    return sink.role == Operand::kOutput ? epilogue<Math>(fusion_of(p), p.activation, z, side)
                                         : out_gate_gradient(z, side);
  }

  // ---- Addresses ----

  template <int kRounds, Use kUse>
  CC_DEVICE Packs<Config, kRounds> find_packs(const Operand& operand, int first, int count) const {
    return PackFinder<Config, kRounds, kUse>{p, timeline, operand, first_channel, count}.find(
        first);
  }

  // Some `positions` of an octet that starts at `token`, in the block's channel `c`.
  CC_DEVICE StridedPack pack_at(int row, int c, int token, uint32_t positions) const {
    const bool exists = kAlongTime || first_channel + c < p.dim;
    return {row, first_channel + c, token, p.dilation, exists ? positions : 0};
  }

  // How far into a buffer of `T` a round starts.
  template <class T>
  static CC_DEVICE constexpr int round_bytes(int round) {
    return padded<Config, T>(round * kRound) * static_cast<int>(sizeof(T));
  }

  // Whether the tensors have the last four channels of this thread's packs.
  CC_DEVICE bool has_upper_half() const {
    return kAlongTime || first_channel + Own::own_channel() + 4 < p.dim;
  }

  // Branches once for all of `body`'s accesses, so that they are in flight together.
  template <class F>
  static CC_DEVICE void with_halves(const Access& view, F body) {
    if constexpr (!kAlongTime) {
      if (view.in_halves) return body(std::true_type{});
    }
    body(std::false_type{});
  }
};

}  // namespace causal_conv::gpu::wide
