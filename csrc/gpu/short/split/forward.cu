// Convolution of channel-last input with split and normalised outputs, forward:
//
//   y[t, c] = activation(bias[c] + sum_lag tap[c, lag] * x[t - lag, c])
//   part[t, c] = y[t, c], or y[t, c] / sqrt(eps + the sum of y[t, .]^2 over c's head)
//
// Grid:    a block for each tile of 8 tokens and column of channels (see heads.cuh).
// Thread:  issues all its loads, computes its tokens, and adds their squares with its head's lanes.
// Memory:  the halo that the next tile reads again comes from L2.
// Why:     y never leaves the registers, and each part is written dense.
#include "gpu/short/channels/walk.cuh"
#include "gpu/short/split/heads.cuh"

namespace causal_conv::gpu::short_filter {
namespace {

constexpr int kTileTokens = 8, kHalo = kSplitTaps - 1;
// As many blocks as fit a multiprocessor before registers spill.
template <class T>
[[maybe_unused]] constexpr int kResidentBlocks = sizeof(T) == 2 ? 7 : 4;

template <class T>
__global__ void CC_BOUNDS(kSplitThreads, kResidentBlocks<T>)
    split_forward_kernel(CC_PARAM DepthwiseParams p, CC_PARAM ByteView x_bytes, bool dense_filter,
                         CC_PARAM HeadColumns columns, CC_PARAM Divisor tiles_per_row,
                         CC_PARAM TapMasks masks) {
  using Values = HeadWarp::Values;
  using Channels = Pack<T, kSplitChannels>;
  const auto [tile, column] = columns.count.divide(blockIdx.x);
  const Divisor::Result position = tiles_per_row.divide(tile);
  const int row = position.quotient, place = position.remainder;
  const HeadWarp warp = columns.warp(column);
  if (warp.may_leave()) return;

  // ---- Find the tile. The first is cut short, so that one starts with the first real token ----
  await_prior_kernels();
  const int begin = without_padding(p, {.row = row}).begin, cut = -begin & (kTileTokens - 1);
  const int first_token = greater(place * kTileTokens - cut, 0);
  const int tokens = place == 0 && cut ? kTileTokens - cut : p.seqlen - first_token;
  if (tokens <= 0) return;

  // ---- Load the tile, its halo, its masks and the filter ----
  PhaseView<T, kSplitChannels> x(x_bytes, row, warp.own(), first_token - kHalo, 1);
  Channels inputs[kHalo + kTileTokens];
#pragma unroll
  for (int i = -kHalo; i < kTileTokens; ++i, x.move(1)) {
    inputs[kHalo + i] = x.load(0, i < 0 ? first_token > begin : i < tokens);
  }
  // A lane loads one token's mask. For a word that all lanes share, nvcc would wait on the spot.
  uint32_t our_mask = all_taps(p.width);
  const int our_token = first_token + lesser<int>(threadIdx.x % kTileTokens, tokens - 1);
  if (masks.data) our_mask = masks.of(row)[our_token];
  const Filter<kSplitTaps, kSplitChannels> filter(p, warp.own(), dense_filter);

  // ---- Compute. A regular tile has all its tokens and taps, and SiLU, so it needs no tests ----
  const bool reads_state = first_token == begin && p.states.initial;
  const auto compute = [&](bool regular) CC_INLINE_LAMBDA {
    Values u[kHalo + kTileTokens], y[kTileTokens];
#pragma unroll
    for (int i = 0; i < kHalo; ++i) u[i] = inputs[i].widen();
    if (!regular && reads_state) {
      our_mask = mask_in_row(p, row, our_token);
      const Halo past = load_past(p, row, warp.own(), first_token);
#pragma unroll
      for (int i = 0; i < kHalo; ++i) u[i] = past.inputs[i];
    }
    const auto mask_of = [&](int i) {
      return regular ? all_taps(kSplitTaps) : shuffle(our_mask, i);
    };
#pragma unroll
    for (int i = 0; i < kTileTokens; ++i) {
      u[kHalo + i] = inputs[kHalo + i].widen();
      const uint32_t mask = mask_of(i);
      Values z = filter.bias;
#pragma unroll
      for (int lag = kHalo; lag >= 0; --lag) {
        z = Math::fma(filter.taps[lag], keep_if(counts(mask, lag), u[kHalo + i - lag]), z);
      }
      y[i] = activate<Math>(regular ? Activation::kSilu : p.activation, z);
    }
    warp.normalize(y);
    PhaseView<T, kSplitChannels> out(warp.layout.y, row, warp.own_in_part(), first_token, 1);
#pragma unroll
    for (int i = 0; i < kTileTokens; ++i, out.move(1)) {
      out.store(0, warp.active() && (regular || i < tokens), masked_output<T>(mask_of(i), y[i]));
    }
  };
  const bool regular = !in_any_lane(our_mask != all_taps(kSplitTaps)) && tokens >= kTileTokens &&
                       p.activation == Activation::kSilu && !reads_state;
  regular ? compute(true) : compute(false);
}

// Those of one row. It may need one more where its first is cut short.
int64_t count_tiles(const DepthwiseParams& p) {
  return ceil_div(int64_t{p.seqlen}, kTileTokens) + (p.states.padding ? 1 : 0);
}

}  // namespace

Refusal Split::refuse(const SplitParams& p, const SplitGrads& g) {
  const DepthwiseParams& conv = p.conv;
  const int64_t tiles = int64_t{conv.batch} * count_tiles(conv);
  if (const Refusal refusal = refuse_split(p, tiles)) return refusal;
  const States& states = conv.states;
  if (!g.conv.dx) return states.initial && conv.cu_seqlens ? "states with cu_seqlens" : nullptr;
  if (states.initial && states.initial_len != conv.history()) return "a longer initial state";
  return suits_split(g.conv.dx) ? nullptr : "a gradient that is not channel-last and aligned";
}

void Split::forward(const SplitParams& p, Context& context) {
  DepthwiseParams stateless = p.conv;
  stateless.states.initial = {};
  const TapMasks masks = build_tap_masks(stateless, {}, 1, context);
  const HeadColumns columns(p);
  const Divisor tiles_per_row(count_tiles(p.conv));
  const Grid grid{int64_t{p.conv.batch} * tiles_per_row.value() * columns.count.value(),
                  kSplitThreads, HeadWarp::kExchangeBytes};
  dispatch_element(p.conv.x.dtype, [&]<class T>(Tag<T>) {
    launch(context, "split_forward", split_forward_kernel<T>, grid, p.conv, ByteView(p.conv.x),
           has_dense_filter(p.conv, kSplitTaps), columns, tiles_per_row, masks);
  });
}

}  // namespace causal_conv::gpu::short_filter
