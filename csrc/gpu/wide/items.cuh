// Which elements of a tile a thread moves, and where they lie in a tensor.
//
// A tile is moved in *rounds*, in each of which a thread moves one *item*. Along time an item is
// one pack: 8 positions of a channel. Across channels it is two packs: 8 channels at 2 positions.
// A pack is *whole* if one access moves it. An item is *ragged* if its packs are neither whole nor
// in a gap, as next to padding, so that it must be moved element by element.
#pragma once

#include "gpu/wide/plan.cuh"

namespace causal_conv::gpu::wide {

template <class Config>
struct Items {
  static constexpr bool kAlongTime = Config::kAlongTime;
  static constexpr int kPacks = kAlongTime ? 1 : 2;
  static constexpr int kPositions = kAlongTime ? kOctet : 2;
  static constexpr int kChannelPacks = ceil_div(Config::kChannels, 8);
  static constexpr int kRound = Config::kThreads / kChannelPacks * kPositions;  // positions

  // Where this thread's item starts within a round, and among the block's channels.
  static CC_DEVICE int own_position() { return threadIdx.x / kChannelPacks * kPositions; }
  static CC_DEVICE int own_channel() { return threadIdx.x % kChannelPacks * 8; }

  // Whether this thread's item is among `count` positions, which are never fewer than a tile's.
  static CC_DEVICE bool is_within(int round, int count) {
    return (round + 1) * kRound <= Config::kTokens || round * kRound + own_position() < count;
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
};

// What packs are found for. A side, which is a gate or a residual, has neither edges nor states.
enum class Use { kLoad, kSide, kStore, kStoreWithStates };

// Where this thread's packs of several rounds lie, and how each can be moved.
template <class Config, int kRounds>
struct Packs {
  char* address[kRounds * Items<Config>::kPacks];
  uint32_t whole[kRounds * Items<Config>::kPacks];  // not bool, which nvcc would pack into bytes
  uint32_t ragged = 0;                              // a bit for each round
  // Along time, a pack at the *edge* of a sequence has only some of its tokens. It is loaded whole
  // and trimmed in the buffer. This has a byte for each round, with a bit for each of those tokens.
  uint32_t edges = 0;
};

// Finds those packs in an operand, which must be packed, among `count` positions.
template <class Config, int kRounds, Use kUse>
struct PackFinder {
  using Own = Items<Config>;
  using Found = Packs<Config, kRounds>;
  static constexpr bool kAlongTime = Config::kAlongTime;
  static constexpr bool kHasEdges = kAlongTime && kUse != Use::kSide;
  static constexpr int kPacks = Own::kPacks;

  const DepthwiseParams& p;
  const Timeline& timeline;
  const Operand& operand;
  int first_channel, count;

  CC_DEVICE Found find(int first) const {
    const char* origin = origin_of(tensor());
    Found packs;
    if (timeline.octets) {
      find_in_table(packs, origin, first);
      if (kUse == Use::kLoad ? operand.past.data != nullptr
                             : kUse == Use::kStoreWithStates && timeline.states)
        find_states(packs, first);
    } else {
      find_by_division(packs, origin, first);
    }
    return packs;
  }

 private:
  // The table's octet says which of its positions are live.
  CC_DEVICE void find_in_table(Found& packs, const char* origin, int first) const {
    const int index = kAlongTime ? 0 : Own::own_position() % kOctet;
    uint32_t tokens[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int position = first + Own::own_position() + round * Own::kRound;
      const Octet octet = timeline.look_up(is_wanted(round, position) ? position : -1);
      aim(packs, round, origin, octet.row, octet.token + index * p.dilation);
#pragma unroll
      for (int i = 0; i < kPacks; ++i)
        packs.whole[round * kPacks + i] =
            kAlongTime ? octet.live == Octet::kAll : octet.live >> (index + i) & 1;
      if (kAlongTime ? octet.tokens && octet.live != Octet::kAll : octet.tokens != octet.live)
        packs.ragged |= 1u << round;
      tokens[round] = octet.live == octet.tokens ? octet.live : 0;  // An edge has no padding.
    }
    if (kHasEdges && packs.ragged) {
#pragma unroll
      for (int round = 0; round < kRounds; ++round) try_edge(packs, round, tokens[round]);
    }
  }

  // Without a table all tokens are live, so a pack is whole if it lies within its row.
  CC_DEVICE void find_by_division(Found& packs, const char* origin, int first) const {
    first += Own::own_position() - (kAlongTime ? timeline.shift(first_channel) : 0);
    const int length = operand.length;
    const uint32_t whole_starts = kAlongTime ? greater(length - 7, 0) : length;
    int first_tokens[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round, first += Own::kRound) {
      const auto [row, token] = timeline.row_and_token(first & INT32_MAX);
      const bool wanted = is_wanted(round, first);
      first_tokens[round] = token;
      aim(packs, round, origin, row, token);
#pragma unroll
      for (int i = 0; i < kPacks; ++i)
        packs.whole[round * kPacks + i] = wanted && static_cast<uint32_t>(token + i) < whole_starts;
      // The octet overlaps the row if its first token is between -7 and the last.
      const bool touches = static_cast<uint32_t>(token + 7) < static_cast<uint32_t>(length + 7);
      if (kAlongTime && wanted && touches && !packs.whole[round]) packs.ragged |= 1u << round;
    }
    if (kHasEdges && packs.ragged) {
#pragma unroll
      for (int round = 0; round < kRounds; ++round)
        try_edge(packs, round, Octet::in_row(first_tokens[round], length));
    }
  }

  // Aims the packs that lie in an initial state at the operand's `past`. Their rounds become ragged
  // instead if that is not packed, or if there is a final state's gradient to add.
  CC_DEVICE void find_states(Found& packs, int first) const {
    constexpr bool kStores = kUse != Use::kLoad;
    const Access& past = operand.past;
    const int index = kAlongTime ? 0 : Own::own_position() % kOctet;
    first += Own::own_position();
#pragma unroll
    for (int round = 0; round < kRounds; ++round, first += Own::kRound) {
      const StateOctet state = timeline.look_up_state(is_wanted(round, first) ? first : -1);
      const uint32_t in_state = (kStores ? state.initial : state.read) >> index;
      const bool has_packs = !kAlongTime && past.packed;
      const uint32_t unpacked = (has_packs ? 0 : in_state) | (kStores ? state.final >> index : 0);
      if (unpacked % (1u << Own::kPositions)) packs.ragged |= 1u << round;
      if (!has_packs) continue;
      const char* slot = offset_by(origin_of(past), state.slot, past.row_bytes);
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
        int column = state.column + (index + i) * p.dilation;
        if (!kStores && column < 0) column += p.states.initial_len;  // A ring wraps around.
        char* column_address = offset_by(slot, column, past.token_bytes);
        if (in_state >> i & 1) packs.address[round * kPacks + i] = column_address;
        packs.whole[round * kPacks + i] |= in_state >> i & 1;
      }
    }
  }

  // Makes an edge of a ragged pack with these `tokens`, unless it juts out of the tensor.
  CC_DEVICE void try_edge(Found& packs, int round, uint32_t tokens) const {
    static_assert(!kAlongTime || kRounds <= 4, "`edges` has a byte for each");
    const auto bytes =
        static_cast<uint64_t>(packs.address[round] - static_cast<char*>(tensor().data));
    if (!(packs.ragged >> round & 1) || !tokens || bytes >= operand.edge_bytes) return;
    packs.edges |= tokens << 8 * round;
    packs.ragged ^= 1u << round;
    if (kUse == Use::kLoad) packs.whole[round] = true;
  }

  CC_DEVICE void aim(Found& packs, int round, const char* origin, int row, int token) const {
    const Access& view = tensor();
    char** own = packs.address + round * kPacks;
    own[0] = offset_by(offset_by(origin, row, view.row_bytes), token, view.token_bytes);
    if constexpr (kPacks > 1) own[1] = offset_by(own[0], p.dilation, view.token_bytes);
  }

  // This thread's channel, at the first token of the first row.
  CC_DEVICE const char* origin_of(const Access& view) const {
    const int channel = first_channel + Own::own_channel();
    const int64_t offset = kAlongTime ? channel * view.channel_stride : channel;
    return static_cast<char*>(view.data) +
           offset * (Config::kTensorCores ? 2 : size_of(view.dtype));
  }

  CC_DEVICE bool is_wanted(int round, int position) const {
    return Own::is_within(round, count) && timeline.holds(position) &&
           (kAlongTime || first_channel + Own::own_channel() < p.dim);
  }

  CC_DEVICE const Access& tensor() const { return kUse == Use::kSide ? operand.side : operand; }
};

}  // namespace causal_conv::gpu::wide
