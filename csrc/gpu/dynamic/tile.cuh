// Tiles of 64 16-bit channels in shared memory, a row for each token, and how they are filled and
// stored. This file alone knows the layouts of x, so a channel-first tile is transposed here.
#pragma once

#include "gpu/device/async_copy.cuh"
#include "gpu/dynamic/band.cuh"

namespace causal_conv::gpu::dynamic {

inline constexpr int kThreads = 128, kChannels = 64;

// The widest access that a tensor allows. A pack is 16 aligned bytes.
enum class Access { kChannelPacks, kTokenPacks, kElements };

inline Access access_of(View view, const DynamicParams& p) {
  if (p.channels_per_head % 8 == 0 && packs_channels(view, 8)) return Access::kChannelPacks;
  std::swap(view.channel_stride, view.time_stride);
  return p.seqlen % 8 == 0 && packs_channels(view, 8) ? Access::kTokenPacks : Access::kElements;
}

struct Range {
  int begin, end;

  CC_DEVICE bool holds(int i) const {
    return static_cast<unsigned>(i - begin) < static_cast<unsigned>(greater(end - begin, 0));
  }
  CC_DEVICE Range operator-(int shift) const { return {begin - shift, end - shift}; }
};

// The part of a tensor that a tile stands for. Row `r` is token `origin + r`.
template <class T>
struct Region {
  char* first;
  int channel_bytes, token_bytes, channels;
  Range rows;

  CC_DEVICE Region(const View& view, uint32_t row, uint32_t channel, int channels, int origin,
                   Range tokens)
      : channel_bytes(bytes<T>(view.channel_stride)),
        token_bytes(bytes<T>(view.time_stride)),
        channels(channels),
        rows(tokens - origin) {
    first = offset_by(element<T>(view, row, 0), channel, channel_bytes);
    first = at(origin, 0);
  }

  CC_DEVICE bool holds(int r, int c) const { return rows.holds(r) & (c < channels); }
  CC_DEVICE bool has_whole_packs() const { return (rows.begin | rows.end) % 8 == 0; }
  CC_DEVICE char* at(int r, int c) const {
    return offset_by(offset_by(first, c, channel_bytes), r, token_bytes);
  }
};

CC_DEVICE void await_tiles() {
  commit_copies();
  await_copies();
  __syncthreads();
}

template <class T, int kRows>
class Tile {
 public:
  // Each row starts 16 bytes further round the banks, so 8 rows are read in one pass. Every 8 rows
  // add 32 more, which does the same for the rows that 4 packs of tokens are scattered to.
  static CC_INLINE constexpr unsigned offset(unsigned r) {
    return r * (kChannels + 8) + r / 8 * 16;
  }
  CC_DEVICE T* at(int r, int c = 0) { return values_ + offset(r) + c; }

  // Starts to fill `kCount` rows, with zeros where `from` has nothing. Packs of tokens need an
  // origin that 8 divides.
  template <int kCount = kRows>
  CC_DEVICE void load(const Region<T>& from, Access access) {
    const unsigned thread = fresh_thread_index();
    if (access == Access::kChannelPacks) return load_channel_packs<kCount>(from, thread, true);
    if (access == Access::kTokenPacks && from.has_whole_packs())
      return load_token_packs<kCount>(from, thread);
    load_elements<kCount>(from, thread, true);
  }

  // The same for any origin, and for the rows of `from` alone.
  CC_DEVICE void overlay(const Region<T>& from, Access access) {
    const unsigned thread = fresh_thread_index();
    access == Access::kChannelPacks ? load_channel_packs<kRows>(from, thread, false)
                                    : load_elements<kRows>(from, thread, false);
  }

  CC_DEVICE void store(const Region<T>& to, Access access) {
    const unsigned thread = fresh_thread_index();
    if (access == Access::kChannelPacks) return store_channel_packs(to, thread);
    if (access == Access::kTokenPacks && to.has_whole_packs()) return store_token_packs(to, thread);
    store_elements(to, thread);
  }

  // Turns NaN and Inf into zeros.
  template <int kCount>
  CC_DEVICE void screen() {
#pragma unroll 1
    for (int i = fresh_thread_index(); i < kCount * kChannels; i += kThreads) {
      T& value = *at(i / kChannels, i % kChannels);
      if (!is_finite(Math::widen(value))) value = {};
    }
  }

 private:
  using Eight = Pack<T, 8>;
  using Pair = Pack<T, 2>;
  using One = Pack<T, 1>;

  // ---- 8 threads take a token's channels, and a pass takes 16 tokens ----

  template <int kCount>
  CC_DEVICE void load_channel_packs(const Region<T>& from, unsigned thread, bool clears) {
    const int first = thread / 8, c = thread % 8 * 8;
    const char* global = from.at(first, c);
#pragma unroll
    for (int r = 0; r < kCount; r += 16) {
      if (clears ? r + 16 > kCount && first + r >= kCount : !from.rows.holds(first + r)) continue;
      copy_async(at(first, c) + offset(r), offset_by(global, r, from.token_bytes),
                 from.holds(first + r, c));
    }
  }

  CC_DEVICE void store_channel_packs(const Region<T>& to, unsigned thread) {
    const int first = thread / 8, c = thread % 8 * 8;
    const char* global = to.at(first, c);
#pragma unroll
    for (int r = 0; r < kRows; r += 16) {
      Eight::load(at(first, c) + offset(r))
          .store_if(to.holds(first + r, c), offset_by(global, r, to.token_bytes));
    }
  }

  // ---- 4 threads take 32 tokens of two channels, which make one word in each of those rows ----

  template <int kCount>
  CC_DEVICE void load_token_packs(const Region<T>& from, unsigned thread) {
    const int first = thread % 4 * 8, c = thread / 4 * 2;
    Eight packs[ceil_div(kCount, 32)][2];
#pragma unroll
    for (int i = 0; i < 2 * ceil_div(kCount, 32); ++i) {
      const int r = i / 2 * 32, channel = c + i % 2;
      packs[i / 2][i % 2] =
          Eight::load_if(from.holds(first + r, channel), from.at(first, channel) + r * sizeof(T));
    }
#pragma unroll
    for (int r = 0; r < kCount; r += 32) {
      if (r + 32 > kCount && first + r >= kCount) continue;
#pragma unroll
      for (int t = 0; t < 8; ++t) {
        const Pair pair = Pair::gather([&](int j) { return packs[r / 32][j][t]; });
        pair.store(at(first, c) + offset(r + t));
      }
    }
  }

  CC_DEVICE void store_token_packs(const Region<T>& to, unsigned thread) {
    const int first = thread % 4 * 8, c = thread / 4 * 2;
#pragma unroll
    for (int r = 0; r < kRows; r += 32) {
      Pair pairs[8];
#pragma unroll
      for (int t = 0; t < 8; ++t) pairs[t] = Pair::load(at(first, c) + offset(r + t));
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const Eight pack = Eight::gather([&](int t) { return pairs[t][j]; });
        pack.store_if(to.holds(first + r, c + j), to.at(first, c + j) + r * sizeof(T));
      }
    }
  }

  // ---- A thread takes two channels of a token, and neighbours lie along the inner axis ----

  // Calls `body(r, c, step)` for this thread's share, which is the rows `r + i * step`.
  template <class F>
  static CC_DEVICE void for_each_pair(const Region<T>& region, unsigned thread, F body) {
    const bool along_time = region.token_bytes == sizeof(T);
    const int r = along_time ? thread % 16 : thread / 32, step = along_time ? 16 : 4;
    const int pair = along_time ? thread / 16 : thread % 32, pairs = along_time ? 8 : 32;
#pragma unroll 1
    for (int c = 2 * pair; c < kChannels; c += 2 * pairs) body(r, c, step);
  }

  template <int kCount>
  CC_DEVICE void load_elements(const Region<T>& from, unsigned thread, bool clears) {
    const Range rows = clears ? Range{0, kCount} : from.rows;
    constexpr int kInFlight = ceil_div(kCount, 16);
    for_each_pair(from, thread, [&](int first, int c, int step) CC_INLINE_LAMBDA {
#pragma unroll 1
      for (; first < rows.end; first += kInFlight * step) {
        One values[kInFlight][2];
#pragma unroll
        for (int i = 0; i < 2 * kInFlight; ++i) {
          const int r = first + i / 2 * step, channel = c + i % 2;
          values[i / 2][i % 2] = One::load_if(from.holds(r, channel), from.at(r, channel));
        }
#pragma unroll
        for (int r = first, i = 0; i < kInFlight; ++i, r += step) {
          if (rows.holds(r)) Pair::gather([&](int j) { return values[i][j][0]; }).store(at(r, c));
        }
      }
    });
  }

  CC_DEVICE void store_elements(const Region<T>& to, unsigned thread) {
    for_each_pair(to, thread, [&](int r, int c, int step) CC_INLINE_LAMBDA {
#pragma unroll 4
      for (; r < kRows; r += step) {
        const Pair pair = Pair::load(at(r, c));
#pragma unroll
        for (int j = 0; j < 2; ++j)
          One{{pair[j].bits}}.store_if(to.holds(r, c + j), to.at(r, c + j));
      }
    });
  }

  alignas(16) T values_[kRows * (kChannels + 8) + kRows / 8 * 16];
};

}  // namespace causal_conv::gpu::dynamic
