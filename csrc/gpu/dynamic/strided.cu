// Dynamic convolution of any lengths, heads and strides, forward and backward.
//
// Grid:    lanes lie along x's inner axis. A thread takes 4 results along the other one, or a
//          token's filter gradient.
// Thread:  loads the operands of its 4 sums together: single elements, or 4 channels of a head.
//          It computes anew, by the definition, a result whose window meets another sequence.
// Memory:  no shared memory. Inputs and taps that several threads read come from L1.
// Why:     with a head for each channel there is nothing to share, and fp32 cannot use tensor
//          cores. The generic kernel waits for each load in turn.
#include "gpu/dynamic/band.cuh"
#include "gpu/dynamic/family.cuh"

namespace causal_conv::gpu::dynamic {
namespace {

constexpr int kThreads = 128, kSums = 4;

// Threads for a (row, outer, inner) space.
struct Space {
  Divisor outer, inner;
  int64_t threads;

  struct Point {
    int row, outer, inner;
  };

  Space(int rows, int64_t outers, int inners)
      : outer(outers), inner(inners), threads(rows * outers * inners) {}

  Grid grid() const { return {ceil_div(threads, kThreads), kThreads}; }

  CC_DEVICE Point own() const {
    const auto [rest, i] = inner.divide(blockIdx.x * kThreads + threadIdx.x);
    const auto [row, o] = outer.divide(rest);
    return {row, o, i};
  }
};

CC_INLINE bool is_along_time(const DynamicParams& p) { return p.x.time_stride == 1; }

// Whether the `count` tokens from `first` on are just what token `t` would see in a bare row.
CC_DEVICE bool is_bare(const DynamicParams& p, const Sequence& s, int t, int first, int count) {
  if (token_kind(p, s, t) != Sequence::kLive || first < s.begin || first + count > s.end)
    return false;
  bool is_same = true;
  for (int i = 0; p.seq_idx && i < count; ++i) is_same &= same_document(p, s, first + i, t);
  return is_same;
}

// One element of the product by its definition, for the few that a kernel cannot vouch for.
CC_DEVICE float by_definition(const DynamicParams& p, const DynamicGrads& g, const Sequence& s,
                              int channel, int t) {
  const DynamicFormula<Math, float> formula{p};
  return g.dy ? formula.dx(g, s, channel, t) : formula.output(s, channel, t);
}

CC_RARE float within_sequence(const DynamicParams& p, const DynamicGrads& g, int back, int row,
                              int channel, int t, float bare) {
  const Sequence s = sequence_of(p, row, t);
  const bool is_kept = g.dfinal && t >= s.end - p.states.final_len;
  return !is_kept && is_bare(p, s, t, t - back, p.width) ? bare
                                                         : by_definition(p, g, s, channel, t);
}

CC_RARE float tap_within_sequence(const DynamicParams& p, const DynamicGrads& g, int row, int head,
                                  int tap, int t, float bare) {
  const Sequence s = sequence_of(p, row, t);
  return is_bare(p, s, t, t - p.pad_left + tap, 1)
             ? bare
             : DynamicFormula<Math, float>{p}.dweight(g, s, head, tap, t);
}

// Each result has `N` channels.
template <class T, class W, int N>
__global__ void CC_BOUNDS(kThreads, N == 1 ? 7 : 4)
    strided_band_kernel(CC_PARAM DynamicParams p, CC_PARAM DynamicGrads g, CC_PARAM Band band,
                        CC_PARAM Space space, CC_PARAM Divisor per_head) {
  const Space::Point at = space.own();
  if (at.row >= p.batch) return;
  const auto channel = [&](int i) {
    return is_along_time(p) ? at.outer * kSums + i : at.inner * N;
  };
  const auto token = [&](int i) { return is_along_time(p) ? at.inner : at.outer * kSums + i; };
  const auto exists = [&](int i) { return channel(i) < p.dim && token(i) < p.seqlen; };
  const View& filters = band.filters.first_tap;
  const int in_step = bytes<T>(band.in.time_stride);
  const int tap_step = bytes<W>(band.filters.tap_stride);
  const void *in[kSums], *taps[kSums];
  unsigned sources[kSums], lengths[kSums];
#pragma unroll
  for (int i = 0; i < kSums; ++i) {
    in[i] = band.in.at<T>(at.row, channel(i), token(i) - band.back);
    taps[i] = element<W>(filters, at.row, per_head.divide(channel(i)).quotient, token(i));
    sources[i] = token(i) - band.back, lengths[i] = exists(i) ? p.seqlen : 0;
  }

  await_prior_kernels();
  // Results of several channels lie along time, so each reads what the next one read a tap before.
  constexpr bool kSlides = N > 1;
  const auto load_input = [&](int i) {
    return Pack<T, N>::load_if(sources[i] < (kSlides ? p.seqlen : lengths[i]), in[i]);
  };
  Pack<T, N> inputs[kSums];
#pragma unroll
  for (int i = 1; kSlides && i < kSums; ++i) inputs[i] = load_input(i - 1);
  Floats<N> sums[kSums] = {};
  [[maybe_unused]] constexpr int kTapsInFlight = kSlides ? kSums : 2;
#pragma unroll kTapsInFlight
  for (int j = 0; j < p.width; ++j) {
    Pack<W, 1> weights[kSums];
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      inputs[i] = kSlides && i + 1 < kSums ? inputs[(i + 1) % kSums] : load_input(i);
      const bool inside = sources[i]++ < lengths[i];
      weights[i] = weights[i].load_if(inside | (!band.transposed & (lengths[i] > 0)), taps[i]);
      in[i] = offset_by(in[i], 1, in_step), taps[i] = offset_by(taps[i], 1, tap_step);
    }
#pragma unroll
    for (int i = 0; i < kSums; ++i)
      sums[i] = Math::fma(splat<N>(weights[i].widen()[0]), inputs[i].widen(), sums[i]);
  }
#pragma unroll
  for (int i = 0; i < kSums; ++i) {
    if (!exists(i)) return;
#pragma unroll
    for (int n = 0; n < N; ++n) {
      float& sum = sums[i][n];
      if (band.bias) sum += load_any<Math, float>(band.bias, 0, channel(i) + n, 0);
      if (has_sequences(p) || g.dfinal)
        sum = within_sequence(p, g, band.back, at.row, channel(i) + n, token(i), sum);
    }
    Pack<T, N>::narrow(sums[i]).store(element<T>(band.out, at.row, channel(i), token(i)));
  }
}

// Where channels come in packs, 8 lanes share a head and 8 taps, so that their loads are adjacent.
template <int N>
constexpr int kHeadLanes = N > 1 ? 8 : 1;

// Adds up each sum over the `kLanes` lanes of a head, and leaves lane `i` with sum `i` as its
// first.
template <int kLanes, int kTaps>
CC_DEVICE void deal_out(Floats<kTaps>& sums, int lane) {
  if constexpr (kLanes > 1) {
    constexpr int kHalf = kLanes / 2;
#pragma unroll
    for (int i = 0; i < kHalf; ++i) {
      const float low = sums[i], high = sums[i + kHalf];
      sums[i] = (lane & kHalf ? high : low) + shuffle_xor(lane & kHalf ? low : high, kHalf);
    }
    deal_out<kHalf>(sums, lane);
  }
}

template <class T, int N>
__global__ void CC_BOUNDS(kThreads, N == 1 ? 8 : 5)
    strided_filter_gradient_kernel(CC_PARAM DynamicParams p, CC_PARAM DynamicGrads g,
                                   CC_PARAM Space space) {
  constexpr int kLanes = kHeadLanes<N>, kTaps = greater(kLanes, kSums);
  const Space::Point at = space.own();
  const int lane = at.inner % kLanes, channels = at.row < p.batch ? p.channels_per_head : 0;
  const int head = is_along_time(p) ? at.outer : at.inner / kLanes;
  const int t = is_along_time(p) ? at.inner : at.outer;
  const T* first_dy = element<T>(g.dy, at.row, head * channels + lane * N, t);
  const T* first_x = element<T>(p.x, at.row, head * channels + lane * N);

  await_prior_kernels();
#pragma unroll 1
  for (int first_tap = 0; first_tap < p.width; first_tap += kTaps) {
    const int oldest = t - p.pad_left + first_tap;
    const T *dy = first_dy, *x = first_x + oldest * p.x.time_stride;
    Floats<kTaps> sums{};
    [[maybe_unused]] constexpr int kChannelsInFlight = N == 1 ? 4 : 1;
#pragma unroll kChannelsInFlight
    for (int c = lane * N; c < channels; c += kLanes * N) {
      const auto gradient = Pack<T, N>::load_if(true, dy);
      Pack<T, N> inputs[kTaps];
#pragma unroll
      for (int i = 0; i < kTaps; ++i) {
        const bool inside = static_cast<unsigned>(oldest + i) < static_cast<unsigned>(p.seqlen);
        inputs[i] = inputs[i].load_if(inside, offset_by(x, i, bytes<T>(p.x.time_stride)));
      }
#pragma unroll
      for (int n = 0; n < N; ++n) {
#pragma unroll
        for (int i = 0; i < kTaps; ++i)
          sums[i] = Math::fma(gradient.widen()[n], inputs[i].widen()[n], sums[i]);
      }
      dy += kLanes * N * g.dy.channel_stride, x += kLanes * N * p.x.channel_stride;
    }
    deal_out<kLanes>(sums, lane);
#pragma unroll
    for (int i = 0; i < kTaps / kLanes; ++i) {
      const int tap = first_tap + lane + i;
      if (tap >= p.width || channels == 0) break;
      if (has_sequences(p)) sums[i] = tap_within_sequence(p, g, at.row, head, tap, t, sums[i]);
      store_any<Math>(g.dweight.tap(tap), at.row, head, t, sums[i]);
    }
  }
}

bool has_packs(const DynamicParams& p, const View& one, const View& other) {
  return !is_along_time(p) && p.channels_per_head % 4 == 0 && packs_channels(one, 4) &&
         packs_channels(other, 4);
}

void launch_band(const char* name, const DynamicParams& p, const DynamicGrads& g, const Band& band,
                 Context& context) {
  const bool in_packs = has_packs(p, band.in, band.out);
  const Space space = is_along_time(p)
                          ? Space(p.batch, ceil_div(p.dim, kSums), p.seqlen)
                          : Space(p.batch, ceil_div(p.seqlen, kSums), in_packs ? p.dim / 4 : p.dim);
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T> x) {
    const auto for_taps = [&]<class W>(Tag<W>) {
      return in_packs ? strided_band_kernel<T, W, 4> : strided_band_kernel<T, W, 1>;
    };
    const auto kernel =
        p.weight.first_tap.dtype == p.x.dtype ? for_taps(x) : for_taps(Tag<float>{});
    launch(context, name, kernel, space.grid(), p, g, band, space, Divisor(p.channels_per_head));
  });
}

}  // namespace

Refusal Strided::refuse(const DynamicParams& p, const DynamicGrads& g) {
  if (const Refusal refusal = refuse_any(p, g)) return refusal;
  const bool fits = int64_t{p.batch} * p.seqlen <= kMaxGridThreads / p.dim;
  return fits ? nullptr : "more elements than one grid covers";
}

void Strided::forward(const DynamicParams& p, Context& context) {
  launch_band("strided_dynamic_forward", p, {}, forward_band(p), context);
}

void Strided::backward(const DynamicParams& p, const DynamicGrads& g, Context& context) {
  launch_band("strided_dynamic_dx", p, g, backward_band(p, g), context);
  const bool in_packs = p.channels_per_head >= 16 && has_packs(p, p.x, g.dy);
  const Space space = is_along_time(p)
                          ? Space(p.batch, p.heads, p.seqlen)
                          : Space(p.batch, p.seqlen, p.heads * (in_packs ? kHeadLanes<4> : 1));
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    launch(context, "strided_dynamic_dweight",
           in_packs ? strided_filter_gradient_kernel<T, 4> : strided_filter_gradient_kernel<T, 1>,
           space.grid(), p, g, space);
  });
}

}  // namespace causal_conv::gpu::dynamic
