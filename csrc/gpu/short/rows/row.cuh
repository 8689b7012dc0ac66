// What the kernels for rows along time share. A row is covered by packs that are aligned in memory,
// not to its first token, so that a row of any length moves in 16-byte accesses. The pack at either
// end may hold tokens of the neighbouring row: those are loaded, then zeroed, and never stored.
//
// A warp stays on one channel, whose packs are numbered through all the rows of the batch. That
// keeps its lanes busy on short rows, and its filter and sums in registers.
#pragma once

#include "gpu/device/excerpt.cuh"
#include "gpu/short/tap_masks.cuh"

namespace causal_conv::gpu::short_filter {

// A pack is 16 bytes, but never fewer tokens than taps, so a window reaches into one other pack.
template <class T, int kTaps>
inline constexpr int kPackTokens = greater(kVectorElements<T>, kTaps);

inline int pack_tokens(const DepthwiseParams& p) {
  return p.x.dtype == DType::kFloat && p.width <= 4 ? 4 : 8;
}

inline const View& result_of(const DepthwiseParams& p, const DepthwiseGrads& g) {
  return is_backward(g) ? g.dx : p.y;
}

// The elements from a tensor's first to just beyond its last. Its rows have `length` tokens.
CC_INLINE int64_t span_of(const DepthwiseParams& p, const View& view, int length) {
  return (p.batch - 1) * view.batch_stride + (p.dim - 1) * view.channel_stride + length;
}

inline bool lies_along_time(const DepthwiseParams& p, const DepthwiseGrads& g) {
  return all_token_views(p, g, [](const View& view) { return view.time_stride == 1; });
}

// Whether packs fall on the same tokens in every tensor, and no input ends within one.
inline bool packs_line_up(const DepthwiseParams& p, const DepthwiseGrads& g) {
  const int tokens = pack_tokens(p);
  for (const View* input : {&p.x, &p.residual, &g.dy}) {
    if (*input && span_of(p, *input, p.seqlen) % tokens != 0) return false;
  }
  const View& result = result_of(p, g);
  return all_token_views(p, g, [&](const View& view) {
    return is_aligned(view.data, 16) && (view.batch_stride - result.batch_stride) % tokens == 0 &&
           (view.channel_stride - result.channel_stride) % tokens == 0;
  });
}

// The kernels for any rows give each tile to a *team*: a warp, or on short rows this many lanes of
// one. Setting a tile up costs as much as a thousand tokens, and the teams of a warp share that.
inline constexpr int kSmallTeam = 8, kShortRow = 256;
// A lane takes this many steps together. They make a *group* of its team's tokens.
inline constexpr int kGroupSteps = 4;

// In the block. The shuffle shows the compiler that a whole warp agrees on it.
template <int kLanes>
CC_DEVICE int team_index() {
  return kLanes == kWarp ? shuffle<int>(threadIdx.x / kWarp, 0) : threadIdx.x / kLanes;
}

// Shares the packs out among warps. A warp's *job* is one segment of one channel's packs.
struct PackGrid {
  uint32_t batch_stride, channel_stride;  // the result's, whose low bits say where packs start
  int length;                             // of a row
  Divisor packs_per_row;
  int packs_per_channel, packs_per_warp, warps_per_channel;
  Divisor neighbours, channels;  // the first counts a channel's segments that adjoin in memory
  int jobs;

  // A pack's row, and its first token: negative where it starts in the row before.
  struct Position {
    int row, token;
  };

  PackGrid(const DepthwiseParams& p, const DepthwiseGrads& g, int warp_packs)
      : batch_stride(static_cast<uint32_t>(result_of(p, g).batch_stride)),
        channel_stride(static_cast<uint32_t>(result_of(p, g).channel_stride)),
        length(p.seqlen),
        packs_per_row(count_packs(p, g)),
        packs_per_channel(p.batch * packs_per_row.value()),
        packs_per_warp(warp_packs),
        warps_per_channel(ceil_div(packs_per_channel, packs_per_warp)),
        neighbours(result_of(p, g).batch_stride < result_of(p, g).channel_stride
                       ? warps_per_channel
                       : ceil_div(packs_per_row.value(), packs_per_warp)),
        channels(p.dim),
        jobs(p.dim * round_up(warps_per_channel, neighbours.value())) {}

  static int count_packs(const DepthwiseParams& p, const DepthwiseGrads& g) {
    const View& result = result_of(p, g);
    const int tokens = pack_tokens(p);
    const bool rows_aligned = (result.batch_stride | result.channel_stride) % tokens == 0;
    return ceil_div(p.seqlen + (rows_aligned ? 0 : tokens - 1), tokens);
  }

  Grid grid(int threads, int shared_bytes = 0) const {
    return {ceil_div(jobs, threads / kWarp), threads, shared_bytes};
  }

  struct Job {
    int channel, segment;
    bool exists;
  };

  // Neighbouring warps take neighbouring memory: the next segment of a row, then the next channel.
  CC_DEVICE Job job(int warp) const {
    const auto [run, inner] = neighbours.divide(warp);
    const auto [outer, channel] = channels.divide(run);
    const int segment = outer * neighbours.value() + inner;
    return {channel, segment, segment < warps_per_channel};
  }

  // Beyond the channel's last pack, the position and its whole window lie beyond the row.
  template <int kTokens>
  CC_DEVICE Position position(int channel, int index) const {
    const auto [row, pack] = packs_per_row.divide(index);
    const uint32_t start = row * batch_stride + channel * channel_stride;
    const int token = pack * kTokens - static_cast<int>(start % kTokens);
    return {row, index < packs_per_channel ? token : length + kTokens};
  }
};

template <class T>
CC_DEVICE T* token_address(const View& view, int channel, const PackGrid::Position& position) {
  return element<T>(view, position.row, channel) + position.token;
}

// One channel of one tensor, for a loop that is short of instructions. Its rows must lie at most
// `kMaxStride` apart.
template <class T>
class ChannelRows {
 public:
  CC_DEVICE ChannelRows(const View& view, int channel)
      : first_(element<T>(view, 0, channel)),
        row_bytes_(static_cast<int>(view.batch_stride) * int{sizeof(T)}) {}

  CC_DEVICE T* at(const PackGrid::Position& position) const {
    return reinterpret_cast<T*>(offset_by(first_, position.row, row_bytes_)) + position.token;
  }

 private:
  T* first_;
  int row_bytes_;
};

// Zeroes the values that lie outside the row. The first one is token `first`.
template <int N>
CC_DEVICE Floats<N> clip_to_row(Floats<N> values, int first, int seqlen) {
  // As bits, the tests become predicates several at a time.
  static_assert(N < 32);
  const uint32_t outside = ~0u << clamp(seqlen - first, 0, N) | ~(~0u << clamp(-first, 0, N));
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (outside & 1u << i) values[i] = 0;
  }
  return values;
}

// `address` is that of the position.
template <class T, int N>
CC_DEVICE void store_in_row(T* address, const PackGrid::Position& position, int seqlen,
                            const Floats<N>& values) {
  const auto pack = Pack<T, N>::narrow(values);
  if (position.token >= 0 && position.token + N <= seqlen) return pack.store(address);
  if (position.token >= seqlen) return;

  // Whole words first: each store of a part of a sector is a request of its own to L2.
  constexpr int kInWord = 4 / sizeof(T);
  const int begin = greater(-position.token, 0), end = lesser(seqlen - position.token, N);
#pragma unroll
  for (int i = 0; i < N; i += kInWord)
    store_global_if<4>(begin <= i && i + kInWord <= end, address + i, pack.words + i / kInWord);
  const auto store_half_word = [&](bool wanted, int i, int shift) {
    uint32_t word = pack.words[0];
#pragma unroll
    for (int other = 1; other < pack.kWords; ++other)
      word = i >= 2 * other ? pack.words[other] : word;
    word >>= shift;
    store_global_if<2>(wanted, address + i, &word);
  };
  if constexpr (kInWord == 2) {
    store_half_word(begin & 1, begin, 16);
    store_half_word(end & 1, end - 1, 0);
  }
}

// The masks of the `N` tokens from a position on, cut out of the words that hold them. Beyond the
// row all are padding.
template <int N>
class PackMasks {
 public:
  CC_DEVICE void load(const TapMasks& masks, const PackGrid::Position& position, int seqlen) {
    const int first = position.token & ~3;
    const uint8_t* address = masks.of(position.row) + first;
#pragma unroll
    for (int i = 0; i <= Bytes::kWords; ++i) {
      const bool inside = static_cast<unsigned>(first + 4 * i) < static_cast<unsigned>(seqlen);
      words_[i] = 0;
      load_global_if<4>(inside && position.token < seqlen, address + 4 * i, words_ + i);
    }
  }

  CC_DEVICE Pack<uint8_t, N> get(const PackGrid::Position& position) const {
    Bytes bytes;
#pragma unroll
    for (int i = 0; i < Bytes::kWords; ++i) {
      const uint64_t pair = uint64_t{words_[i + 1]} << 32 | words_[i];
      bytes.words[i] = static_cast<uint32_t>(pair >> (position.token & 3) * 8);
    }
    return bytes;
  }

 private:
  using Bytes = Pack<uint8_t, N>;
  uint32_t words_[Bytes::kWords + 1];
};

// A pack of inputs and those before it, which the neighbouring lanes' loads bring into L1.
template <class T, int kTaps>
struct PackWindow {
  static constexpr int kTokens = kPackTokens<T, kTaps>, kBefore = kTaps;
  using Values = Floats<kBefore + kTokens>;

  Pack<T, kBefore> before;
  Pack<T, kTokens> own;

  CC_DEVICE void load(const DepthwiseParams& p, int channel, const PackGrid::Position& position) {
    const T* x = token_address<T>(p.x, channel, position);
    const bool inside = position.token < p.seqlen;
    own = own.load_if(inside, x);
    before = before.load_if(inside && position.token > 0, x - kBefore);
  }

  CC_DEVICE Values widen(int token, int seqlen) const {
    Values u;
#pragma unroll
    for (int i = 0; i < kBefore; ++i) u[i] = before.widen()[i];
#pragma unroll
    for (int i = 0; i < kTokens; ++i) u[kBefore + i] = own.widen()[i];
    const bool whole = (token % kTokens == 0 || token >= kBefore) && token + kTokens <= seqlen;
    return whole ? u : clip_to_row(u, token - kBefore, seqlen);
  }

  // The pack's pre-activations. Forward must add the oldest tap first, as every kernel does.
  // Backward starts with the one that always exists, which saves an instruction a token.
  template <bool kOldestFirst = true>
  static CC_DEVICE Floats<kTokens> convolve(const Filter<kTaps, 1>& filter, int width,
                                            const Values& u) {
    auto z = splat<kTokens>(filter.bias[0]);
#pragma unroll
    for (int turn = 0; turn < kTaps; ++turn) {
      const int lag = kOldestFirst ? kTaps - 1 - turn : turn;
#pragma unroll
      for (int i = 0; i < kTokens; ++i) {
        z[i] = fma_if(has_tap<kTaps>(width, lag), filter.taps[lag][0], u[kBefore + i - lag], z[i]);
      }
    }
    return z;
  }

  template <int N>
  static CC_DEVICE Floats<kTokens> convolve(const Filter<kTaps, 1>& filter,
                                            const Pack<uint8_t, N>& masks, const Values& u) {
    auto z = splat<kTokens>(filter.bias[0]);
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
#pragma unroll
      for (int lag = kTaps - 1; lag >= 0; --lag) {
        const bool counted = lag == 0 || counts(masks, i, lag);
        z[i] = Math::fma(filter.taps[lag][0], counted ? u[kBefore + i - lag] : 0, z[i]);
      }
    }
    return z;
  }
};

}  // namespace causal_conv::gpu::short_filter
