// Convolution of channel-last input with split and normalised outputs, backward. It computes y
// again, and takes each part's gradient through the norm and the activation to dz. Then
//
//   dx[t, c] = sum_lag tap[c, lag] * dz[t + lag, c]
//   dtap[c, lag] = sum_t dz[t, c] * x[t - lag, c]
//
// Grid:    a block for each tile of up to 128 tokens and column of channels (see split_heads.cuh).
// Thread:  walks each sequence's piece of its tile, with the window, its dx and the taps' sums in
//          registers. It leaves one part of the partial sums.
// Memory:  a ring of asynchronous copies, and a byte of masks for each token of the walk.
// Why:     x and the parts' gradients are read once and dx is written once. A walk stays within
//          one sequence, so it can start from the initial state and end in the final one.
#include "gpu/short/channels/walk.cuh"
#include "gpu/short/split/heads.cuh"

namespace causal_conv::gpu::short_filter {
namespace {

using Values = HeadWarp::Values;

constexpr int kHalo = kSplitTaps - 1;
// After a *group* of this many tokens, the window is back in the registers where it began.
constexpr int kGroup = kSplitTaps;
// The tokens whose sums over a head are taken together.
constexpr int kBatch = 4;
constexpr int kResidentBlocks = 3;
// Groups in the ring: one in use, and the others in flight.
template <class T>
constexpr int kStages = sizeof(T) == 2 ? 4 : 3;
constexpr int kMinTileTokens = 16, kMaxTileTokens = 128;
constexpr int kMaxGroups = ceil_div(kMaxTileTokens + kHalo, kGroup);

// A token's mask has bit `lag` set where that tap counts. If the token is the tile's own, and so
// adds to the filter's gradient, the same bits are set again from this one on.
constexpr int kOwnBit = kSplitTaps;
constexpr uint32_t kRegularGroup = ~0u;

// Tokens [begin, end) of a sequence.
struct Piece {
  Sequence sequence;
  int begin, end;

  // Later tokens are walked too, for what they add to the last ones' dx.
  CC_DEVICE int reach() const { return lesser(end + kHalo, sequence.end); }
};

// The masks of the group that starts at token `first`.
CC_DEVICE uint32_t group_masks(const DepthwiseParams& p, const Piece& piece, int first) {
  int64_t ids[kHalo + kGroup]{};
  if (p.seq_idx) {
#pragma unroll
    for (int i = -kHalo; i < kGroup; ++i) {
      const Sequence& s = piece.sequence;
      ids[kHalo + i] = p.seq_idx.integer(s.row, clamp(first + i, s.begin, p.seqlen - 1));
    }
  }
  uint32_t masks = 0;
#pragma unroll
  for (int i = 0; i < kGroup; ++i) {
    uint32_t mask = 0;
#pragma unroll
    for (int lag = 0; lag < kSplitTaps; ++lag)
      mask |= (ids[kHalo + i - lag] == ids[kHalo + i]) << lag;
    mask &= ids[kHalo + i] >= 0 && first + i < piece.reach() ? all_taps(p.width) : 0;
    masks |= (first + i < piece.end ? mask | mask << kOwnBit : mask) << 8 * i;
  }
  return masks;
}

// Adds the final state's gradient to `dx` of the input at `t`, and stores the sum if that input is
// a column of the initial state.
CC_RARE Values through_states(const DepthwiseParams& p, const DepthwiseGrads& g, int sequence,
                              int channel, int t, Values dx) {
  const Sequence s = sequence_at(p, sequence);
  if (const int final_column = g.dfinal ? kept_column(p, s, t) : -1; final_column >= 0) {
#pragma unroll
    for (int c = 0; c < kSplitChannels; ++c) {
      dx[c] += load_any<Math, float>(g.dfinal, sequence, channel + c, final_column);
    }
  }
  const int initial_column = t - s.begin + p.states.initial_len;
  if (t < s.begin && initial_column >= 0) {
#pragma unroll
    for (int c = 0; c < kSplitChannels; ++c) {
      store_any<Math>(g.dinitial, sequence, channel + c, initial_column, dx[c]);
    }
  }
  return dx;
}

// One thread's walks. Each token's dz is scattered to the taps and to the inputs of its window,
// which completes the oldest of those.
template <class T>
class Walker {
  using Channels = Pack<T, kSplitChannels>;
  using Tokens = PhaseView<T, kSplitChannels>;
  enum Tensor { kX, kDy, kTensors };
  static constexpr int kStageBytes = kGroup * kTensors * kSplitThreads * Channels::kBytes;
  static constexpr int kRingBytes = kStages<T> * kStageBytes;

 public:
  static constexpr int kSharedBytes =
      HeadWarp::kExchangeBytes + kRingBytes + kSplitWarps * kMaxGroups * sizeof(uint32_t);

  Values dfilter[kSplitTaps + 1]{};  // by lag, then the bias

  CC_DEVICE Walker(const DepthwiseParams& p, const DepthwiseGrads& g, const View& dy,
                   const HeadWarp& warp)
      : p_(p), g_(g), dy_(dy), warp_(warp), channel_(warp.own()), filter_(p, channel_) {}

  // For tokens that no sequence owns.
  CC_DEVICE void store_zeros(int row, int begin, int end) const {
    const Tokens dx(g_.dx, row, channel_, begin, 1);
#pragma unroll 1
    for (int i = 0; i < end - begin; ++i) dx.store(i, warp_.active(), Channels{});
  }

  CC_DEVICE void walk(const Piece& piece) {
    const Sequence& s = piece.sequence;
    const int groups = ceil_div(piece.end - piece.begin + kHalo, kGroup);

    // ---- Request the halo and the first groups, and meanwhile work out the masks ----
    Tokens x(p_.x, s.row, channel_, piece.begin, 1),
        dy(dy_, s.row, warp_.own_in_part(), piece.begin, 1);
    Channels halo[kHalo];
#pragma unroll
    for (int i = 0; i < kHalo; ++i) halo[i] = x.load(i - kHalo, piece.begin + i - kHalo >= s.begin);
    int x_left = warp_.active() ? piece.reach() - piece.begin : 0, dy_left = dy_ ? x_left : 0;
    const auto request_group = [&](int stage) CC_INLINE_LAMBDA {
#pragma unroll
      for (int i = 0; i < kGroup; ++i, x.move(1), dy.move(1)) {
        x.copy_to(slot(stage, i, kX), 0, i < x_left);
        dy.copy_to(slot(stage, i, kDy), 0, i < dy_left);
      }
      commit_copies();
      x_left -= kGroup, dy_left -= kGroup;
    };
#pragma unroll 1
    for (int stage = 0; stage < kStages<T> - 1; ++stage) request_group(stage);
    sync_warp();
#pragma unroll 1
    for (int group = lane_index(); group < groups; group += kWarp) {
      masks()[group] = group_masks(p_, piece, piece.begin + group * kGroup);
    }
    sync_warp();
#pragma unroll
    for (int i = 0; i < kHalo; ++i) x_[i] = halo[i].widen(), dx_[i] = {};
    if (p_.states.initial && piece.begin - kHalo < s.begin) {
      const Halo past = load_past(p_, s.index, channel_, piece.begin);
#pragma unroll
      for (int i = 0; i < kHalo; ++i) {
        if (piece.begin + i - kHalo < s.begin) x_[i] = past.inputs[i];
      }
    }

    // ---- Walk. Steps count from the piece's first token, and step `i` completes `i - kHalo` ----
    Tokens dx(g_.dx, s.row, channel_, piece.begin - kHalo, 1);
    const int length = piece.end - piece.begin;
    const int first_owned = p_.states.initial && piece.begin == s.begin ? -kHalo : 0;
    const int first_final = g_.dfinal ? s.end - p_.states.final_len - piece.begin : length;
    const auto store = [&](bool regular, int step, Values sum) CC_INLINE_LAMBDA {
      const bool owned = warp_.active() && (regular || (step >= first_owned && step < length));
      if (!regular && owned && (step < 0 || step >= first_final)) {
        sum = through_states(p_, g_, s.index, channel_, piece.begin + step, sum);
      }
      dx.store(0, owned && step >= 0, Channels::narrow(sum));
      dx.move(1);
    };
    int stage = 0, free_stage = kStages<T> - 1;
#pragma unroll 1
    for (int group = 0; group < groups; ++group) {
      request_group(free_stage);
      await_copies<kStages<T> - 1>();
      const uint32_t bits = masks()[group];
      const int step = group * kGroup;
      const bool regular = bits == kRegularGroup && (group > 0 || first_owned == 0) &&
                           step < first_final && p_.activation == Activation::kSilu;
      regular ? run<true>(stage, kRegularGroup, step, store) : run<false>(stage, bits, step, store);
      free_stage = stage;
      stage = stage + 1 == kStages<T> ? 0 : stage + 1;
    }
    // The last copies only write zeros, but those must not land on the next walk's tokens.
    await_copies();
  }

 private:
  static CC_DEVICE T* slot(int stage, int i, Tensor tensor) {
    char* first = shared_memory<char>() + HeadWarp::kExchangeBytes + stage * kStageBytes;
    return reinterpret_cast<T*>(first) +
           ((i * kTensors + tensor) * kSplitThreads + threadIdx.x) * kSplitChannels;
  }

  // Each warp has a copy of its own, so that only the widest heads need barriers.
  static CC_DEVICE uint32_t* masks() {
    char* first = shared_memory<char>() + HeadWarp::kExchangeBytes + kRingBytes;
    return reinterpret_cast<uint32_t*>(first) + threadIdx.x / kWarp * kMaxGroups;
  }

  // Walks one group. A regular one has all its taps, SiLU, and nothing to do with a state.
  template <bool kRegular, class Store>
  CC_DEVICE void run(int stage, uint32_t bits, int step, Store store) {
    const Activation activation = kRegular ? Activation::kSilu : p_.activation;
    const auto is_set = [&](int i, int bit) { return kRegular || counts(bits, 8 * i + bit); };
#pragma unroll
    for (int first = 0; first < kGroup; first += kBatch) {
      Values y[kBatch], slope[kBatch], dy[kBatch];
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const int i = first + b;
        x_[kHalo + i] = Channels::load(slot(stage, i, kX)).widen();
        dy[b] = Channels::load(slot(stage, i, kDy)).widen();
        Values z = filter_.bias;
#pragma unroll
        for (int lag = kHalo; lag >= 0; --lag) {
          z = add_if<kRegular>(is_set(i, lag), filter_.taps[lag], x_[kHalo + i - lag], z);
        }
        y[b] = activate<Math>(activation, z);
        slope[b] = activation_gradient<Math>(activation, z, splat<kSplitChannels>(1));
      }

      warp_.normalize_backward(y, dy);

#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const int i = first + b;
        const Values dz = dy[b] * slope[b];
        dx_[kHalo + i] = {};
        dfilter[kSplitTaps] = dfilter[kSplitTaps] + keep_if(is_set(i, kOwnBit), dz);
#pragma unroll
        for (int lag = 0; lag < kSplitTaps; ++lag) {
          const int from = kHalo + i - lag;
          dfilter[lag] = add_if<kRegular>(is_set(i, kOwnBit + lag), dz, x_[from], dfilter[lag]);
          dx_[from] = add_if<kRegular>(is_set(i, lag), dz, filter_.taps[lag], dx_[from]);
        }
        store(kRegular, step + i - kHalo, dx_[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kHalo; ++i) x_[i] = x_[kGroup + i], dx_[i] = dx_[kGroup + i];
  }

  template <bool kAlways>
  static CC_DEVICE Values add_if(bool wanted, const Values& a, const Values& b, const Values& sum) {
    return kAlways ? Math::fma(a, b, sum) : fma_if(wanted, a, b, sum);
  }

  const DepthwiseParams& p_;
  const DepthwiseGrads& g_;
  const View& dy_;
  const HeadWarp& warp_;
  int channel_;
  Filter<kSplitTaps, kSplitChannels> filter_;
  Values x_[kHalo + kGroup], dx_[kHalo + kGroup];  // the halo, then the group
};

// The first sequence that has a token from `t` on, or that is empty and lies there.
CC_DEVICE int first_sequence_from(const DepthwiseParams& p, int t) {
  int low = 0, high = p.sequences;
  while (low < high) {
    const int middle = low + (high - low) / 2;
    if (p.cu_seqlens.integer(middle + 1) <= t && p.cu_seqlens.integer(middle) < t) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

template <class T>
__global__ void CC_BOUNDS(kSplitThreads, kResidentBlocks)
    split_backward_kernel(CC_PARAM DepthwiseParams p, CC_PARAM SplitGrads g,
                          CC_PARAM HeadColumns columns, CC_PARAM Divisor tiles_per_row,
                          int tile_tokens, CC_PARAM PartialSums<float> sums) {
  const auto [tile, column] = columns.count.divide(blockIdx.x);
  const auto [row, place] = tiles_per_row.divide(tile);
  const int begin = place * tile_tokens, end = lesser(begin + tile_tokens, p.seqlen);
  const HeadWarp warp = columns.warp(column);
  if (warp.may_leave()) return;

  await_prior_kernels();
  admit_next_kernel();
  Walker<T> walker(p, g.conv, g.dy[columns.part_of(column)], warp);
  int done = begin;
#pragma unroll 1
  for (int index = p.cu_seqlens ? first_sequence_from(p, begin) : row;
       index < (p.cu_seqlens ? p.sequences : row + 1); ++index) {
    const Sequence s = sequence_at(p, index);
    if (s.begin >= end && end < p.seqlen) break;
    if (s.begin < begin && s.end <= begin) continue;  // The tile lies in the padding after it.
    const int first = clamp(s.begin, done, end);
    walker.store_zeros(row, done, first);
    done = clamp(s.end, first, end);
    walker.walk({s, first, done});
  }
  walker.store_zeros(row, done, end);

  if (!warp.active()) return;
#pragma unroll
  for (int lag = 0; lag <= kSplitTaps; ++lag) {
    if (lag < kSplitTaps && lag >= p.width) continue;
    const int tap = lag == kSplitTaps ? p.width : p.width - 1 - lag;
    Pack<float, kSplitChannels>::narrow(walker.dfilter[lag]).store(&sums.at(tile, tap, warp.own()));
  }
}

// Long tiles spend least on their halo and their sums, and short ones fill the GPU. Tiles of over
// 128 tokens lose more at the end, where columns with a norm run on after the others have finished.
int choose_tile_tokens(const DepthwiseParams& p, int columns, const Context& context) {
  const int wave = multiprocessors(context) * kResidentBlocks;
  const auto blocks = [&](int tokens) {
    return int64_t{p.batch} * columns * ceil_div(p.seqlen, tokens);
  };
  int tokens = kMaxTileTokens;
  while (tokens > kMinTileTokens && blocks(tokens) < wave / 2) tokens /= 2;
  // A last wave that is nearly empty takes a whole tile's time, so the tiles are then cut shorter.
  const bool sparse_end = blocks(tokens) > wave && blocks(tokens) % wave < wave / 3;
  return tokens == kMaxTileTokens && sparse_end ? tokens * 3 / 4 : tokens;
}

}  // namespace

bool Split::reads(const View& dy) { return suits_split(dy); }

void Split::backward(const SplitParams& p, const SplitGrads& g, Context& context) {
  const HeadColumns columns(p);
  const int tile_tokens = choose_tile_tokens(p.conv, columns.count.value(), context);
  const Divisor tiles_per_row(ceil_div(p.conv.seqlen, tile_tokens));
  const int64_t tiles = int64_t{p.conv.batch} * tiles_per_row.value();
  const auto sums = PartialSums<float>::allocate(tiles, p.conv.width, p.conv.dim, context);
  dispatch_element(p.conv.x.dtype, [&]<class T>(Tag<T>) {
    const Grid grid{tiles * columns.count.value(), kSplitThreads, Walker<T>::kSharedBytes};
    launch(context, "split_backward", split_backward_kernel<T>, grid, p.conv, g, columns,
           tiles_per_row, tile_tokens, sums);
  });
  sums.reduce(g.conv.dweight, g.conv.dbias, 1, context);
}

}  // namespace causal_conv::gpu::short_filter
