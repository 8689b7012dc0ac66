// What the channel-first kernels share. A row is covered by packs that are aligned in memory, not
// to its first token, so that a row of any length moves in 16-byte accesses. The pack at either
// end may hold tokens of the neighbouring row: those are loaded, then zeroed, and never stored.
//
// A warp stays on one channel, whose packs are numbered through all the rows of the batch. That
// keeps its lanes busy on short rows, and its filter and sums in registers.
//
// Packs follow the result, y or dx. Where they fall elsewhere in x or dy, the call is *skewed*.
#pragma once

#include "gpu/filter.cuh"
#include "gpu/unaligned_pack.cuh"

namespace causal_conv::gpu {

// 16 bytes, and never fewer than the taps: a window then reaches into one other pack at most.
template <class T, int kTaps>
inline constexpr int kPackTokens = greater(kLineElements<T>, kTaps);

inline int pack_tokens(const Conv1dParams& p) {
  return p.x.dtype == DType::kFloat && p.width <= 4 ? 4 : 8;
}

inline const View& result_of(const Conv1dParams& p, const Conv1dGrads& g) {
  return g.dy ? g.dx : p.y;
}

// Whether packs fall on the same tokens in `view` as in the result. True of an absent view.
inline bool is_aligned_alike(const Conv1dParams& p, const Conv1dGrads& g, const View& view) {
  const View& result = result_of(p, g);
  return !view || (view.time_stride == 1 && is_aligned(view.data, 16) &&
                   (view.batch_stride - result.batch_stride) % pack_tokens(p) == 0 &&
                   (view.channel_stride - result.channel_stride) % pack_tokens(p) == 0);
}

// The elements from a tensor's first to just beyond its last. Its rows have `length` tokens.
CC_INLINE int64_t span_of(const Conv1dParams& p, const View& view, int length) {
  return (p.batch - 1) * view.batch_stride + (p.dim - 1) * view.channel_stride + length;
}

template <class T>
CC_DEVICE const T* end_of(const Conv1dParams& p, const View& view, int length) {
  return static_cast<const T*>(view.data) + span_of(p, view, length);
}

// Whether whole packs would miss some input's tokens, or run past its end.
inline bool is_skewed(const Conv1dParams& p, const Conv1dGrads& g) {
  for (const View* view : {&p.x, &p.in_gate, &p.out_gate, &p.residual, &g.dy}) {
    if (*view && span_of(p, *view, p.seqlen) % pack_tokens(p) != 0) return true;
  }
  return !is_aligned_alike(p, g, p.x) || !is_aligned_alike(p, g, g.dy) || p.lead() != 0 ||
         p.out_len != p.seqlen;
}

struct RowPacking {
  uint32_t batch_stride, channel_stride;  // the result's, whose low bits place the packs
  int length;                             // of a row
  Divisor packs_per_row;
  int packs_per_channel, packs_per_warp, warps_per_channel;
  bool short_rows;
  Divisor inner_jobs;
  int jobs;

  // A pack's row, and its first token: negative where it starts in the row before.
  struct Place {
    int row, token;
  };

  RowPacking(const Conv1dParams& p, const Conv1dGrads& g, int warp_steps)
      : batch_stride(static_cast<uint32_t>(result_of(p, g).batch_stride)),
        channel_stride(static_cast<uint32_t>(result_of(p, g).channel_stride)),
        length(row_length(p, g)),
        packs_per_row(count_packs(p, g)),
        packs_per_channel(p.batch * packs_per_row.value()),
        packs_per_warp(warp_steps * kWarp),
        warps_per_channel(ceil_div(packs_per_channel, packs_per_warp)),
        short_rows(packs_per_row.value() < packs_per_warp),
        inner_jobs(short_rows ? p.dim : warps_per_channel),
        jobs(p.dim * warps_per_channel) {}

  // Backward places an output at its newest input, which may lie beyond the last.
  static int row_length(const Conv1dParams& p, const Conv1dGrads& g) {
    return g.dy ? greater(p.seqlen, p.out_len + p.lead()) : p.out_len;
  }

  static int count_packs(const Conv1dParams& p, const Conv1dGrads& g) {
    const View& result = result_of(p, g);
    const int tokens = pack_tokens(p);
    const bool rows_aligned = (result.batch_stride | result.channel_stride) % tokens == 0;
    return ceil_div(row_length(p, g) + (rows_aligned ? 0 : tokens - 1), tokens);
  }

  Grid grid(int threads, int shared_bytes = 0) const {
    return {ceil_div(jobs, threads / kWarp), threads, shared_bytes};
  }

  struct Job {
    int channel, stretch;
    bool exists;
  };

  // Neighbouring warps take neighbouring memory: the next stretch of a long row, or the next
  // channel's rows where they are short.
  CC_DEVICE Job job(int warp) const {
    const auto [outer, inner] = inner_jobs.divide(warp);
    return {short_rows ? inner : outer, short_rows ? outer : inner, warp < jobs};
  }

  // Beyond the channel's last pack, the place and its whole window lie beyond the row.
  template <int kTokens>
  CC_DEVICE Place place(int channel, int index) const {
    const auto [row, pack] = packs_per_row.divide(index);
    const uint32_t start = row * batch_stride + channel * channel_stride;
    const int token = pack * kTokens - static_cast<int>(start % kTokens);
    return {row, index < packs_per_channel ? token : length + kTokens};
  }
};

template <class T>
CC_DEVICE T* token_address(const View& view, int channel, const RowPacking::Place& place) {
  return element<T>(view, place.row, channel) + place.token;
}

// Zeroes the values that lie outside the row. The first one is token `first`.
template <int N>
CC_DEVICE Floats<N> clip_to_row(Floats<N> values, int first, int seqlen) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (static_cast<unsigned>(first + i) >= static_cast<unsigned>(seqlen)) values[i] = 0;
  }
  return values;
}

template <class T, int N>
CC_DEVICE void store_in_row(const View& view, int channel, const RowPacking::Place& place,
                            int seqlen, const Floats<N>& values) {
  const auto pack = Pack<T, N>::narrow(values);
  T* address = token_address<T>(view, channel, place);
  if (place.token >= 0 && place.token + N <= seqlen) return pack.store(address);
  if (place.token >= seqlen) return;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (static_cast<unsigned>(place.token + i) < static_cast<unsigned>(seqlen))
      address[i] = pack[i];
  }
}

// A pack of inputs and those before it, which the neighbouring lanes' loads bring into L1.
template <class T, int kTaps, bool kGated, int kDilation = 1>
struct PackWindow {
  static constexpr int kTokens = kPackTokens<T, kTaps>;
  static constexpr int kPieceTokens = kDilation == 1 ? kTaps : kTokens;
  static constexpr int kPieces = ceil_div((kTaps - 1) * kDilation, kPieceTokens);
  static constexpr int kBefore = kPieces * kPieceTokens;
  using Values = Floats<kBefore + kTokens>;

  Input<T, kPieceTokens, kGated> before[kPieces];  // oldest first
  Input<T, kTokens, kGated> own;

  CC_DEVICE void load(const Conv1dParams& p, int channel, const RowPacking::Place& place) {
    const T* x = token_address<T>(p.x, channel, place);
    const T* gate = token_address<T>(p.in_gate, channel, place);
    const bool inside = place.token < p.seqlen;
    own = own.fetch(inside, x, gate);
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const int back = kBefore - piece * kPieceTokens;
      before[piece] =
          before[piece].fetch(inside && place.token > back - kPieceTokens, x - back, gate - back);
    }
  }

  CC_DEVICE Values widen(int token, int seqlen) const {
    Values u;
#pragma unroll
    for (int i = 0; i < kBefore; ++i) u[i] = before[i / kPieceTokens].widen()[i % kPieceTokens];
#pragma unroll
    for (int i = 0; i < kTokens; ++i) u[kBefore + i] = own.widen()[i];
    const bool whole = (token % kTokens == 0 || token >= kBefore) && token + kTokens <= seqlen;
    return whole ? u : clip_to_row(u, token - kBefore, seqlen);
  }

  // The pack's pre-activations.
  static CC_DEVICE Floats<kTokens> convolve(const Filter<kTaps, 1>& filter, int width,
                                            const Values& u) {
    auto z = splat<kTokens>(filter.bias[0]);
#pragma unroll
    for (int lag = kTaps - 1; lag >= 0; --lag) {
#pragma unroll
      for (int i = 0; i < kTokens; ++i) {
        z[i] = fma_if(has_tap<kTaps>(width, lag), filter.taps[lag][0],
                      u[kBefore + i - lag * kDilation], z[i]);
      }
    }
    return z;
  }
};

// The same values in a skewed call. It holds a pack's worth on either side of the newest input of
// the pack's first output.
template <class T, int kTaps>
struct SkewedWindow {
  using Aligned = PackWindow<T, kTaps, false>;
  static constexpr int kTokens = Aligned::kTokens, kLine = kLineElements<T>;
  using Inputs = UnalignedPack<T, 2 * kTokens>;

  Inputs inputs;

  CC_DEVICE void load(const Conv1dParams& p, int channel, const RowPacking::Place& place) {
    const T* row = element<T>(p.x, place.row, channel);
    const int newest = place.token + p.lead(), begin = greater(newest - kTaps + 1, 0);
    const int end = lesser(newest + kTokens, p.seqlen);
    const bool inside = place.token < p.out_len && begin < end;
    inputs.skew = skew_of(row + newest);
    const int first = newest - kTokens - inputs.skew;
    const bool near_last = inside && row + end + kLine > end_of<T>(p, p.x, p.seqlen);
#pragma unroll
    for (int i = 0; i < Inputs::kLines; ++i) {
      const int t = first + i * kLine;
      inputs.lines[i] =
          Inputs::Line::fetch(inside && !near_last && t + kLine > begin && t < end, row + t);
    }
    if (!near_last) return;
    // The tensor's last line may be no whole one.
#pragma unroll
    for (int i = 0; i < Inputs::kLines; ++i) {
      inputs.lines[i] = Inputs::Line::gather([&](int j) {
        const int t = first + i * kLine + j;
        return begin <= t && t < end ? row[t] : T{};
      });
    }
  }

  CC_DEVICE typename Aligned::Values widen(int token, int seqlen) const {
    const auto all = inputs.get().widen();
    typename Aligned::Values u;
#pragma unroll
    for (int i = 0; i < kTaps + kTokens; ++i) u[i] = all[kTokens - kTaps + i];
    return token >= kTaps && token + kTokens <= seqlen ? u : clip_to_row(u, token - kTaps, seqlen);
  }
};

}  // namespace causal_conv::gpu
