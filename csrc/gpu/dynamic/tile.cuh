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

// A block's part of a tensor, with a row for each token. The channels of filters are their taps.
struct alignas(16) Region {
  char* first;
  int channel_bytes, token_bytes;
  Range rows;
  int channels;
  Access access;

  CC_DEVICE bool is_along_time() const { return 0 < token_bytes && token_bytes < channel_bytes; }
  CC_DEVICE bool holds(int r, int c) const { return rows.holds(r) & (c < channels); }
  CC_DEVICE char* at(int r, int c) const {
    return fused_offset_by(fused_offset_by(first, c, channel_bytes), r, token_bytes);
  }

  // The part whose first element is at `(r, c)`, and which has `count` channels.
  CC_DEVICE Region from(int r, int c, int count) const {
    return {at(r, c), channel_bytes, token_bytes, rows - r, count, access};
  }

  // Asks for 64 tokens of 64 channels to be brought to L2. Two threads take a line of them.
  CC_DEVICE void prefetch() const {
    const unsigned thread = fresh_thread_index();
    const int line = thread / 2, half = thread % 2 * 32;
    const int r = is_along_time() ? half : line;
    const int c = is_along_time() ? line : lesser(half, channels - 1);
    prefetch_if<2>(holds(r, c), at(r, c));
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

  // Starts to fill `kCount` rows, with zeros where `from` has nothing. Packs of tokens start up to
  // 7 rows early, and so other accesses than packs of channels fill 8 more.
  template <int kCount>
  CC_DEVICE void load(const Region& from) {
    const unsigned thread = fresh_thread_index();
    if (from.access == Access::kChannelPacks) return load_channel_packs<kCount>(from, thread, true);
    if (from.access == Access::kTokenPacks) return load_token_packs<kCount + 8>(from, thread);
    load_elements<kCount + 8>(from, thread, true);
  }

  // The same for the rows of `from` alone, wherever they start. It takes few registers.
  CC_DEVICE void overlay(Region from) {
    const unsigned thread = fresh_thread_index();
    from.rows.end = lesser(from.rows.end, kRows);
    if (from.access == Access::kChannelPacks) return load_channel_packs<kRows>(from, thread, false);
#pragma unroll 1
    for (int r = greater(from.rows.begin, 0); r < from.rows.end; r += 32)
      load_elements<32>(from.from(r, 0, from.channels), thread, false, r);
  }

  CC_DEVICE void store(const Region& to) {
    const unsigned thread = fresh_thread_index();
    if (to.access == Access::kChannelPacks) return store_channel_packs(to, thread);
    to.access == Access::kTokenPacks ? store_token_packs(to, thread) : store_elements(to, thread);
  }

  // Zeroes each of the warp's 16 rows for which `is_void(r)`.
  template <class F>
  CC_DEVICE void clear_rows(F is_void) {
    const unsigned thread = fresh_thread_index(), r = thread / 2;
    sync_warp();
#pragma unroll 1
    for (int c = thread % 2 * 8; c < kChannels && is_void(r); c += 16) Eight{}.store(at(r, c));
    sync_warp();
  }

  // Turns NaN and Inf into zeros.
  CC_DEVICE void screen(int rows) {
#pragma unroll 1
    for (int i = fresh_thread_index(); i < rows * kChannels; i += kThreads) {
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
  CC_DEVICE void load_channel_packs(const Region& from, unsigned thread, bool clears) {
    const int first = thread / 8, c = thread % 8 * 8;
    const char* global = from.at(first, c);
#pragma unroll
    for (int r = 0; r < kCount; r += 16) {
      if (!clears && !from.rows.holds(first + r)) continue;
      copy_async(at(first, c) + offset(r), fused_offset_by(global, r, from.token_bytes),
                 from.holds(first + r, c));
    }
  }

  CC_DEVICE void store_channel_packs(const Region& to, unsigned thread) {
    const int first = thread / 8, c = thread % 8 * 8;
    const char* global = to.at(first, c);
#pragma unroll
    for (int r = 0; r < kRows; r += 16) {
      Eight::load(at(first, c) + offset(r))
          .store_if(to.holds(first + r, c), fused_offset_by(global, r, to.token_bytes));
    }
  }

  // ---- 4 threads take 32 tokens of two channels, which make one word in each of those rows ----

  template <int kCount>
  CC_DEVICE void load_token_packs(const Region& from, unsigned thread) {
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

  CC_DEVICE void store_token_packs(const Region& to, unsigned thread) {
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

  // ---- A thread takes 8 channels of a token, and neighbours lie along the inner axis ----

  // Calls `body(r, c)` for this thread's two packs of the first 32 rows.
  template <class F>
  static CC_DEVICE void for_each_pack(const Region& region, unsigned thread, F body) {
    const int r = region.is_along_time() ? thread % 32 : thread / 4;
    const int pack = region.is_along_time() ? thread / 32 : thread % 4;
#pragma unroll 1
    for (int c = 8 * pack; c < kChannels; c += 32) body(r, c);
  }

  template <int kCount>
  CC_DEVICE void load_elements(const Region& from, unsigned thread, bool clears, int to = 0) {
    for_each_pack(from, thread, [&](int first, int c) CC_INLINE_LAMBDA {
      One values[ceil_div(kCount, 32)][8] = {};
#pragma unroll
      for (int r = 0; r < kCount && r < from.rows.end; r += 32) {
        const int channels = from.rows.holds(first + r) ? from.channels - c : 0;
        const char* global = from.at(first + r, c);
#pragma unroll
        for (int i = 0; i < 8; ++i)
          values[r / 32][i] =
              One::load_if(i < channels, fused_offset_by(global, i, from.channel_bytes));
      }
#pragma unroll
      for (int r = 0; r < kCount; r += 32) {
        if (clears ? first + r < kCount : from.rows.holds(first + r))
          Eight::join(values[r / 32]).store(at(to + first, c) + offset(r));
      }
    });
  }

  CC_DEVICE void store_elements(const Region& to, unsigned thread) {
    for_each_pack(to, thread, [&](int first, int c) CC_INLINE_LAMBDA {
#pragma unroll
      for (int r = 0; r < kRows; r += 32) {
        const Eight pack = Eight::load(at(first, c) + offset(r));
        const int channels = to.rows.holds(first + r) ? to.channels - c : 0;
        char* global = to.at(first + r, c);
#pragma unroll
        for (int i = 0; i < 8; ++i)
          One{{pack[i].bits}}.store_if(i < channels, fused_offset_by(global, i, to.channel_bytes));
      }
    });
  }

  alignas(16) T values_[kRows * (kChannels + 8) + kRows / 8 * 16];
};

}  // namespace causal_conv::gpu::dynamic
