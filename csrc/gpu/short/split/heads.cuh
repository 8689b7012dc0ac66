// What the split kernels share: which channels a warp takes, and sums over a head.
//
// A lane takes a pack of 4 channels. Heads of 32, 64 and 128 channels fill a warp, any other head
// of up to 128 has a warp to itself, and a larger one has two. Lanes that are left over add zeros
// and store nothing. A block's warps make one *column* of channels, which lies within one part.
#pragma once

#include "core/sequence.h"
#include "core/split_formula.h"
#include "gpu/short/filter.cuh"
#include "gpu/short/serving/columns.cuh"

namespace causal_conv::gpu::short_filter {

inline constexpr int kSplitTaps = 4;
inline constexpr int kSplitChannels = 4, kSplitWarpChannels = kWarp * kSplitChannels;
inline constexpr int kSplitThreads = 128, kSplitWarps = kSplitThreads / kWarp;
inline constexpr int kMaxHeadSize = 2 * kSplitWarpChannels;
// A head needs a lane for each of the sums that are taken together.
inline constexpr int kMaxHeadSums = 8;

// How one part is dealt out: each `1 << warp_bits` warps take `span` channels.
struct PartLayout {
  ByteView y{View{}};
  int first = 0, size = 0;
  int first_column = 0;
  int span = 0, warp_bits = 0;
  int head_lanes = 0;  // 0 without a norm
};

// A warp's channels, and the heads that they make.
class HeadWarp : public WarpChannels<kSplitChannels> {
 public:
  using Values = Floats<kSplitChannels>;

  // The two warps of a head meet in this much of the block's shared memory.
  static constexpr int kExchangeBytes = kSplitThreads * sizeof(float);

  const PartLayout& layout;

  // The warp has channels [begin, end) of its part.
  CC_DEVICE HeadWarp(const PartLayout& layout, int begin, int end, float eps, float* exchange)
      : WarpChannels(layout.first + begin, end - begin),
        layout(layout),
        eps_(eps),
        exchange_(exchange) {}

  CC_DEVICE int own_in_part() const { return own() - layout.first; }
  CC_DEVICE bool has_norm() const { return layout.head_lanes != 0; }
  // Whether the warp has no channels, and no barrier waits for it.
  CC_DEVICE bool may_leave() const { return lanes == 0 && layout.head_lanes <= kWarp; }

  // Applies the part's norm, if any, to `N` tokens. The whole block must call it.
  template <int N>
  CC_DEVICE void normalize(Values (&y)[N]) const {
    if (!has_norm()) return;
    Floats<N> squares;
#pragma unroll
    for (int i = 0; i < N; ++i) squares[i] = dot(y[i], y[i]);
    const Floats<N> scales =
        sum(squares, [&](int, float total) { return norm_scale<Math>(total, eps_); });
#pragma unroll
    for (int i = 0; i < N; ++i) y[i] = y[i] * splat<kSplitChannels>(scales[i]);
  }

  // Likewise, takes the gradients `dy` back through the norm.
  template <int N>
  CC_DEVICE void normalize_backward(const Values (&y)[N], Values (&dy)[N]) const {
    if (!has_norm()) return;
    Floats<2 * N> sums;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      sums[2 * i] = dot(y[i], y[i]);
      sums[2 * i + 1] = dot(y[i], dy[i]);
    }
    sums = sum(sums, [&](int i, float total) {
      const float scale = norm_scale<Math>(total, eps_);
      return i % 2 ? total : scale;
    });
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float scale = sums[2 * i], projection = norm_projection(scale, sums[2 * i + 1]);
      dy[i] = norm_gradient<Math>(y[i], dy[i], splat<kSplitChannels>(scale),
                                  splat<kSplitChannels>(projection));
    }
  }

 private:
  // This lane's share of a . b.
  CC_DEVICE float dot(const Values& a, const Values& b) const {
    float sum = a[0] * b[0];
#pragma unroll
    for (int c = 1; c < kSplitChannels; ++c) sum = Math::fma(a[c], b[c], sum);
    return active() ? sum : 0;
  }

  // Adds each of `shares` over the head, and gives every lane `finish(i, sum)` for each sum `i`.
  // The first steps each halve the sums that a lane carries, so 8 of them take 9 shuffles and not
  // 40, and a lane finishes only one. The order is that of core/split_formula.h for any `N`.
  template <int N, class F>
  CC_DEVICE Floats<N> sum(Floats<N> shares, F finish) const {
    static_assert(N <= kMaxHeadSums && (N & (N - 1)) == 0);
#pragma unroll
    for (int distance = 1; distance < N; distance *= 2) {
      const bool upper = threadIdx.x & distance;
#pragma unroll
      for (int i = 0; i < N; i += 2 * distance) {
        const float kept = upper ? shares[i + distance] : shares[i];
        shares[i] = kept + shuffle_xor(upper ? shares[i] : shares[i + distance], distance);
      }
    }
    float total = shares[0];
#pragma unroll
    for (int distance = N; distance < kWarp; distance *= 2) {
      const float other = shuffle_xor(total, distance);
      if (distance < kMaxHeadSums || distance < layout.head_lanes) total += other;
    }
    if (layout.head_lanes > kWarp) {
      exchange_[threadIdx.x] = total;
      __syncthreads();
      total += exchange_[threadIdx.x ^ kWarp];
      __syncthreads();
    }

    total = finish(threadIdx.x % N, total);
#pragma unroll
    for (int i = 0; i < N; ++i)
      shares[i] = N == 1 ? total : shuffle(total, lane_index() / N * N + i);
    return shares;
  }

  float eps_;
  float* exchange_;
};

// How the parts are cut into columns.
class HeadColumns {
 public:
  Divisor count;

  explicit HeadColumns(const SplitParams& p) : eps_(static_cast<float>(p.eps)) {
    int columns = 0;
    for (int i = 0; i < kMaxParts; ++i) {
      PartLayout& layout = layouts_[i];
      layout.first_column = columns;
      if (i >= p.parts) continue;
      const Part& part = p.part[i];
      layout.y = ByteView(part.y);
      layout.first = part.first;
      layout.size = part.size;
      const int head = part.head_size;
      const bool fills_warp =
          head == 0 || (head >= kMaxHeadSums * kSplitChannels && kSplitWarpChannels % head == 0);
      layout.span = fills_warp ? kSplitWarpChannels : head;
      layout.warp_bits = head > kSplitWarpChannels;
      layout.head_lanes = fills_warp ? head / kSplitChannels : kWarp << layout.warp_bits;
      columns += ceil_div(ceil_div(layout.size, layout.span), kSplitWarps >> layout.warp_bits);
    }
    count = Divisor(columns);
  }

  CC_DEVICE int part_of(int column) const {
    int part = 0;
#pragma unroll
    for (int i = 1; i < kMaxParts; ++i) part += column >= layouts_[i].first_column;
    return part;
  }

  // This thread's warp. `exchange` is where its `kExchangeBytes` start in shared memory.
  CC_DEVICE HeadWarp warp(int column, int exchange = 0) const {
    const PartLayout& layout = layouts_[part_of(column)];
    const int warp = (column - layout.first_column) * kSplitWarps + threadIdx.x / kWarp;
    const int span_begin = (warp >> layout.warp_bits) * layout.span;
    const int end = lesser(span_begin + layout.span, layout.size);
    const int begin = lesser(span_begin + (warp & layout.warp_bits) * kSplitWarpChannels, end);
    return {layout, begin, end, eps_, reinterpret_cast<float*>(shared_memory<char>() + exchange)};
  }

 private:
  float eps_;  // beside `count`, which is read first, so that it is in the constant cache in time
  PartLayout layouts_[kMaxParts];
};

// Whether a lane can move its channels of `view` as one pack, and step along the tokens by an int.
inline bool suits_split(const View& view, int dilation = 1) {
  return packs_channels(view, kSplitChannels) && view.time_stride <= kMaxStride / dilation;
}

// The limits that all split kernels share. They take a block for each of `jobs` and each column.
inline Refusal refuse_split(const SplitParams& p, int64_t jobs) {
  if (p.conv.width > kSplitTaps) return "a width over 4";
  if (const Refusal refusal = refuse_filter(p.conv)) return refusal;
  if (!suits_split(p.conv.x, p.conv.dilation)) return "input that is not channel-last and aligned";
  for (int i = 0; i < p.parts; ++i) {
    const Part& part = p.part[i];
    if ((part.size | part.head_size) % kSplitChannels) return "a size that 4 does not divide";
    if (part.head_size > kMaxHeadSize) return "a head of over 256 channels";
    if (!suits_split(part.y, p.conv.dilation)) return "a stride this large";
  }
  const bool fits = p.conv.dim <= kMaxStride &&
                    jobs <= kMaxGridThreads / kSplitThreads / HeadColumns(p).count.value();
  return fits ? nullptr : "a tensor this large";
}

// The inputs before a token, the oldest first.
struct Halo {
  HeadWarp::Values inputs[kSplitTaps - 1];
};

// Those inputs before token `t` that lie in its sequence's initial state. The others are zeros.
[[maybe_unused]] CC_RARE Halo load_past(const DepthwiseParams& p, int sequence, int channel,
                                        int t) {
  constexpr int kHalo = kSplitTaps - 1;
  const Sequence s = sequence_at(p, sequence);
  const View& state = p.states.initial;
  Halo halo{};
  const auto for_each_column = [&](auto f) CC_INLINE_LAMBDA {
#pragma unroll
    for (int i = 0; i < kHalo; ++i) {
      const int age = s.begin - t + kHalo - i;
      const int column = age > 0 ? past_column(p.states, s, age) : -1;
      if (column >= 0) f(i, column);
    }
  };
  // Each load below waits for the one before it, so these hints save round trips to memory.
  for_each_column([&](int, int column) {
    const int64_t bytes = size_of(state.dtype);
    prefetch_if(true, state.at<char>(s.read_slot * bytes, channel * bytes, column * bytes));
  });
  for_each_column([&](int i, int column) CC_INLINE_LAMBDA {
#pragma unroll
    for (int c = 0; c < kSplitChannels; ++c) {
      halo.inputs[i][c] = load_any<Math, float>(state, s.read_slot, channel + c, column);
    }
  });
  return halo;
}

}  // namespace causal_conv::gpu::short_filter
