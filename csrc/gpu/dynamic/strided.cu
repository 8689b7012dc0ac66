// Dynamic convolution of any lengths, heads and strides, forward and backward.
//
// Grid:    lanes lie along x's inner axis. A thread takes 4 results along the other one, or 4
//          taps of a token's filter gradient.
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
  Floats<N> sums[kSums] = {};
#pragma unroll 2
  for (int j = 0; j < p.width; ++j) {
    Pack<T, N> inputs[kSums];
    Pack<W, 1> weights[kSums];
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const bool inside = sources[i]++ < lengths[i];
      inputs[i] = inputs[i].load_if(inside, in[i]);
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

// The adjacent lanes that share a head's channels, so that their loads are adjacent too.
CC_INLINE int lanes_of_head(const DynamicParams& p) {
  return is_along_time(p) || p.channels_per_head < 8 ? 1 : p.channels_per_head < 64 ? 4 : 16;
}

template <class T>
__global__ void CC_BOUNDS(kThreads, 8)
    strided_filter_gradient_kernel(CC_PARAM DynamicParams p, CC_PARAM DynamicGrads g,
                                   CC_PARAM Space space, CC_PARAM Divisor chunks) {
  const Space::Point at = space.own();
  const bool exists = at.row < p.batch;
  const int lanes = lanes_of_head(p), part = at.inner & (lanes - 1);
  const auto [outer, chunk] = chunks.divide(at.outer);
  const int head = is_along_time(p) ? outer : at.inner >> ceil_log2(lanes);
  const int t = is_along_time(p) ? at.inner : outer;
  const int first_tap = chunk * kSums, oldest = t - p.pad_left + first_tap;
  const T* dy = element<T>(g.dy, at.row, head * p.channels_per_head + part, t);
  const T* x = p.x.at<T>(at.row, head * p.channels_per_head + part, oldest);

  await_prior_kernels();
  Floats<kSums> sums{};
#pragma unroll 4
  for (int c = part; exists && c < p.channels_per_head;
       c += lanes, dy += lanes * g.dy.channel_stride, x += lanes * p.x.channel_stride) {
    const auto gradient = Pack<T, 1>::load_if(true, dy);
    Pack<T, 1> inputs[kSums];
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const bool inside = static_cast<unsigned>(oldest + i) < static_cast<unsigned>(p.seqlen);
      inputs[i] = inputs[i].load_if(inside, offset_by(x, i, bytes<T>(p.x.time_stride)));
    }
#pragma unroll
    for (int i = 0; i < kSums; ++i)
      sums[i] = Math::fma(gradient.widen()[0], inputs[i].widen()[0], sums[i]);
  }
  for (int apart = 1; apart < lanes; apart *= 2)
    sums = sums + Math::map([&](float sum) { return shuffle_xor(sum, apart); }, sums);
  if (!exists || part > 0) return;
#pragma unroll
  for (int i = 0; i < kSums; ++i) {
    const int tap = first_tap + i;
    if (tap >= p.width) break;
    if (has_sequences(p)) sums[i] = tap_within_sequence(p, g, at.row, head, tap, t, sums[i]);
    store_any<Math>(g.dweight.tap(tap), at.row, head, t, sums[i]);
  }
}

void launch_band(const char* name, const DynamicParams& p, const DynamicGrads& g, const Band& band,
                 Context& context) {
  const bool has_packs = !is_along_time(p) && p.channels_per_head % 4 == 0 &&
                         packs_channels(band.in, 4) && packs_channels(band.out, 4);
  const Space space =
      is_along_time(p) ? Space(p.batch, ceil_div(p.dim, kSums), p.seqlen)
                       : Space(p.batch, ceil_div(p.seqlen, kSums), has_packs ? p.dim / 4 : p.dim);
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T> x) {
    const auto for_taps = [&]<class W>(Tag<W>) {
      return has_packs ? strided_band_kernel<T, W, 4> : strided_band_kernel<T, W, 1>;
    };
    const auto kernel =
        p.weight.first_tap.dtype == p.x.dtype ? for_taps(x) : for_taps(Tag<float>{});
    launch(context, name, kernel, space.grid(), p, g, band, space, Divisor(p.channels_per_head));
  });
}

}  // namespace

Refusal Strided::refuse(const DynamicParams& p, const DynamicGrads& g) {
  if (const Refusal refusal = refuse_any(p, g)) return refusal;
  const int64_t token_threads =
      greater<int64_t>(p.dim, int64_t{p.heads} * lanes_of_head(p) * ceil_div(p.width, kSums));
  return int64_t{p.batch} * p.seqlen <= kMaxGridThreads / token_threads
             ? nullptr
             : "more elements than one grid covers";
}

void Strided::forward(const DynamicParams& p, Context& context) {
  launch_band("strided_dynamic_forward", p, {}, forward_band(p), context);
}

void Strided::backward(const DynamicParams& p, const DynamicGrads& g, Context& context) {
  launch_band("strided_dynamic_dx", p, g, backward_band(p, g), context);
  const int64_t chunks = ceil_div(p.width, kSums);
  const Space space = is_along_time(p)
                          ? Space(p.batch, p.heads * chunks, p.seqlen)
                          : Space(p.batch, p.seqlen * chunks, p.heads * lanes_of_head(p));
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    launch(context, "strided_dynamic_dweight", strided_filter_gradient_kernel<T>, space.grid(), p,
           g, space, Divisor(chunks));
  });
}

}  // namespace causal_conv::gpu::dynamic
