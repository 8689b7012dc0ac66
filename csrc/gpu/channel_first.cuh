// What the channel-first kernels share. A row is covered by packs that are aligned in memory, not
// to its first token, so that a row of any length moves in 16-byte accesses. The pack at either
// end may hold tokens of the neighbouring row: those are loaded, then zeroed, and never stored.
//
// A warp stays on one channel, whose packs are numbered through all the rows of the batch. That
// keeps its lanes busy on short rows, and its filter and sums in registers.
#pragma once

#include "gpu/filter.cuh"

namespace causal_conv::gpu {

// 16 bytes, and never fewer than the taps: a window then reaches into one other pack at most.
template <class T, int kTaps>
inline constexpr int kPackTokens = greater<int>(16 / sizeof(T), kTaps);

struct RowPacking {
  Divisor packs_per_row;
  int warps_per_channel;
  int packs_per_channel, packs_per_warp;
  bool short_rows;
  Divisor inner_jobs;
  int jobs;

  // A pack's row, and its first token: negative where it starts in the row before.
  struct Place {
    int row, token;
  };

  RowPacking(const Conv1dParams& p, int pack_tokens, int warp_steps)
      : packs_per_row(count_packs(p, pack_tokens)),
        warps_per_channel(ceil_div(p.batch * packs_per_row.value(), warp_steps * kWarp)),

        packs_per_channel(p.batch * packs_per_row.value()),
        packs_per_warp(warp_steps * kWarp),
        short_rows(packs_per_row.value() < packs_per_warp),
        inner_jobs(short_rows ? p.dim : warps_per_channel),
        jobs(p.dim * warps_per_channel) {}

  static int count_packs(const Conv1dParams& p, int pack_tokens) {
    const bool rows_aligned = (p.x.batch_stride | p.x.channel_stride) % pack_tokens == 0;
    return ceil_div(p.seqlen + (rows_aligned ? 0 : pack_tokens - 1), pack_tokens);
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

  // Beyond the channel's last pack, the place lies beyond its row.
  template <int kTokens>
  CC_DEVICE Place place(const Conv1dParams& p, int channel, int index) const {
    const auto [row, pack] = packs_per_row.divide(index);
    const uint32_t start = row * static_cast<uint32_t>(p.x.batch_stride) +
                           channel * static_cast<uint32_t>(p.x.channel_stride);
    const int token = pack * kTokens - static_cast<int>(start % kTokens);
    return {row, index < packs_per_channel ? token : p.seqlen};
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

}  // namespace causal_conv::gpu
