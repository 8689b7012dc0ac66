// Convolution of channel-last input with split and normalised outputs, backward. It computes y
// again, and takes each part's gradient through the norm and the activation to dz. The rest is the
// walk of channels/backward_walk.cuh.
//
// Grid:    a block for each tile of up to 128 tokens and column of channels (see heads.cuh).
// Thread:  walks each sequence's piece of its tile, with the window, its dx and the taps' sums in
//          registers. It leaves one part of the partial sums.
// Memory:  a ring of asynchronous copies, and a byte of masks for each token of the walk.
// Why:     x and the parts' gradients are read once and dx is written once. A walk stays within
//          one sequence, so it can start from the initial state and end in the final one.
#include "gpu/short/channels/backward_walk.cuh"
#include "gpu/short/channels/walk.cuh"
#include "gpu/short/split/heads.cuh"

namespace causal_conv::gpu::short_filter {
namespace {

// ---- Tuning ----

constexpr int kResidentBlocks = 3;
// Groups in the ring: one in use, and the others in flight.
template <class T>
constexpr int kStages = sizeof(T) == 2 ? 4 : 3;
constexpr int kMinTileTokens = 16, kShorterTileTokens = 96, kMaxTileTokens = 128;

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
  return tokens == kMaxTileTokens && sparse_end ? kShorterTileTokens : tokens;
}

// ---- The kernel ----

using Values = HeadWarp::Values;
using Walk = BackwardWalk<kSplitTaps, kSplitChannels>;

constexpr int kHalo = kSplitTaps - 1;
// A *group* of this many tokens takes its sums over a head together. After it, the window is back
// in the registers where it began.
constexpr int kGroup = kSplitTaps;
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
  CC_DEVICE int groups() const { return ceil_div(end - begin + kHalo, kGroup); }
};

// The masks of the group that starts at token `first`. Only `seq_idx` needs `documents`, since a
// piece lies within one sequence.
CC_DEVICE uint32_t group_masks(const DepthwiseParams& p, const TapMasks& documents,
                               const Piece& piece, int first) {
  const int row = piece.sequence.row;
  uint32_t own[kGroup], masks = 0;
#pragma unroll
  for (int i = 0; i < kGroup; ++i) {
    const int t = first + i;
    own[i] = t >= piece.reach() ? 0 : documents.data ? documents.of(row)[t] : all_taps(p.width);
  }
#pragma unroll
  for (int i = 0; i < kGroup; ++i) {
    const uint32_t mask = own[i] == kPrefixToken ? mask_in_row(p, row, first + i) : own[i];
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

// One thread's walks, each along one piece.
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

  CC_DEVICE Walker(const DepthwiseParams& p, const DepthwiseGrads& g, const View& dy,
                   const HeadWarp& warp)
      : p_(p), g_(g), dy_(dy), warp_(warp), channel_(warp.own()), filter_(p, channel_) {}

  // For tokens that no sequence owns.
  CC_DEVICE void store_zeros(int row, int begin, int end) const {
    const Tokens dx(g_.dx, row, channel_, begin, 1);
#pragma unroll 1
    for (int i = 0; i < end - begin; ++i) dx.store(i, warp_.active(), Channels{});
  }

  CC_DEVICE void walk(const Piece& piece, const TapMasks& documents) {
    Source source = source_of(piece);
    Channels halo[kHalo];
#pragma unroll
    for (int i = 0; i < kHalo; ++i)
      halo[i] = source.x.load(i - kHalo, piece.begin + i - kHalo >= piece.sequence.begin);
#pragma unroll 1
    for (int stage = 0; stage < kStages<T> - 1; ++stage) source.request_group(stage);
    find_masks(piece, documents);
    fill_window(piece, halo);
    walk_groups(piece, source);
    // The last copies only write zeros, but those must not land on the next walk's tokens.
    await_copies();
  }

  CC_DEVICE void store_sums(const PartialSums<float>& sums, int part) const {
#pragma unroll
    for (int lag = 0; lag <= kSplitTaps; ++lag) {
      if (!warp_.active() || (lag < kSplitTaps && lag >= p_.width)) continue;
      const int tap = lag == kSplitTaps ? p_.width : p_.width - 1 - lag;
      Pack<float, kSplitChannels>::narrow(walk_.dfilter[lag]).store(&sums.at(part, tap, channel_));
    }
  }

 private:
  // The tokens of a piece that have yet to be requested. Beyond them, the ring fills with zeros.
  struct Source {
    Tokens x, dy;
    int x_left, dy_left;

    CC_DEVICE void request_group(int stage) {
#pragma unroll
      for (int i = 0; i < kGroup; ++i, x.move(1), dy.move(1)) {
        x.copy_to(slot(stage, i, kX), 0, i < x_left);
        dy.copy_to(slot(stage, i, kDy), 0, i < dy_left);
      }
      commit_copies();
      x_left -= kGroup;
      dy_left -= kGroup;
    }
  };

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

  CC_DEVICE Source source_of(const Piece& piece) const {
    const int row = piece.sequence.row, tokens = warp_.active() ? piece.reach() - piece.begin : 0;
    return {Tokens(p_.x, row, channel_, piece.begin, 1),
            Tokens(dy_, row, warp_.own_in_part(), piece.begin, 1), tokens, dy_ ? tokens : 0};
  }

  CC_DEVICE void find_masks(const Piece& piece, const TapMasks& documents) const {
    sync_warp();
#pragma unroll 1
    for (int group = lane_index(); group < piece.groups(); group += kWarp)
      masks()[group] = group_masks(p_, documents, piece, piece.begin + group * kGroup);
    sync_warp();
  }

  // Puts the inputs before the piece into the window: tokens, or columns of the initial state.
  CC_DEVICE void fill_window(const Piece& piece, const Channels (&halo)[kHalo]) {
    const Sequence& s = piece.sequence;
    Halo past{};
    if (p_.states.initial && piece.begin - kHalo < s.begin)
      past = load_past(p_, s.index, channel_, piece.begin);
#pragma unroll
    for (int i = 0; i < kHalo; ++i)
      walk_.push(piece.begin + i - kHalo < s.begin ? past.inputs[i] : halo[i].widen());
  }

  // Steps count from the piece's first token, and step `i` completes the input at `i - kHalo`.
  CC_DEVICE void walk_groups(const Piece& piece, Source& source) {
    const Sequence& s = piece.sequence;
    const int length = piece.end - piece.begin;
    const int first_owned = p_.states.initial && piece.begin == s.begin ? -kHalo : 0;
    const int first_final = g_.dfinal ? s.end - p_.states.final_len - piece.begin : length;
    Tokens dx(g_.dx, s.row, channel_, piece.begin - kHalo, 1);
    const auto store = [&](bool regular, int step, Values sum) CC_INLINE_LAMBDA {
      const bool owned = warp_.active() && (regular || (step >= first_owned && step < length));
      if (!regular && owned && (step < 0 || step >= first_final))
        sum = through_states(p_, g_, s.index, channel_, piece.begin + step, sum);
      dx.store(0, owned && step >= 0, Channels::narrow(sum));
      dx.move(1);
    };
    int stage = 0, free_stage = kStages<T> - 1;
#pragma unroll 1
    for (int group = 0; group < piece.groups(); ++group) {
      source.request_group(free_stage);
      await_copies<kStages<T> - 1>();
      const uint32_t bits = masks()[group];
      const int step = group * kGroup;
      // A regular group has all its taps, SiLU, and nothing to do with a state.
      const bool regular = bits == kRegularGroup && (group > 0 || first_owned == 0) &&
                           step < first_final && p_.activation == Activation::kSilu;
      if (regular) {
        take_group(stage, kRegularGroup, Activation::kSilu,
                   [&](int i, const Values& du) { store(true, step + i - kHalo, du); });
      } else {
        take_group(stage, bits, p_.activation,
                   [&](int i, const Values& du) { store(false, step + i - kHalo, du); });
      }
      free_stage = stage;
      stage = stage + 1 == kStages<T> ? 0 : stage + 1;
    }
  }

  template <class Store>
  CC_DEVICE void take_group(int stage, uint32_t bits, Activation activation, Store store) {
    Walk::Step steps[kGroup];
    Values dy[kGroup];
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      const Values u = Channels::load(slot(stage, i, kX)).widen();
      steps[i] = {u, bits >> 8 * i, bits >> (8 * i + kOwnBit)};
      dy[i] = Channels::load(slot(stage, i, kDy)).widen();
    }
    const auto through_norm = [&](Values(&z)[kGroup]) CC_INLINE_LAMBDA {
      Values y[kGroup], slope[kGroup];
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        y[i] = activate<Math>(activation, z[i]);
        slope[i] = activation_gradient<Math>(activation, z[i], splat<kSplitChannels>(1));
      }
      warp_.normalize_backward(y, dy);
#pragma unroll
      for (int i = 0; i < kGroup; ++i) z[i] = dy[i] * slope[i];
    };
    walk_.take(filter_, steps, through_norm, store);
  }

  const DepthwiseParams& p_;
  const DepthwiseGrads& g_;
  const View& dy_;
  const HeadWarp& warp_;
  int channel_;
  Filter<kSplitTaps, kSplitChannels> filter_;
  Walk walk_;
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
                          int tile_tokens, CC_PARAM TapMasks documents,
                          CC_PARAM PartialSums<float> sums) {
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
    walker.walk({s, first, done}, documents);
  }
  walker.store_zeros(row, done, end);
  walker.store_sums(sums, tile);
}

}  // namespace

bool Split::reads(const View& dy) { return suits_split(dy); }

void Split::backward(const SplitParams& p, const SplitGrads& g, Context& context) {
  const HeadColumns columns(p);
  const int tile_tokens = choose_tile_tokens(p.conv, columns.count.value(), context);
  const Divisor tiles_per_row(ceil_div(p.conv.seqlen, tile_tokens));
  const int64_t tiles = int64_t{p.conv.batch} * tiles_per_row.value();
  const auto sums = PartialSums<float>::allocate(tiles, p.conv.width, p.conv.dim, context);
  const TapMasks documents = p.conv.seq_idx ? build_tap_masks(p.conv, {}, 1, context) : TapMasks{};
  dispatch_element(p.conv.x.dtype, [&]<class T>(Tag<T>) {
    const Grid grid{tiles * columns.count.value(), kSplitThreads, Walker<T>::kSharedBytes};
    launch(context, "split_backward", split_backward_kernel<T>, grid, p.conv, g, columns,
           tiles_per_row, tile_tokens, documents, sums);
  });
  sums.reduce(g.conv.dweight, g.conv.dbias, 1, context);
}

}  // namespace causal_conv::gpu::short_filter
