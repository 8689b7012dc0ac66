// Dynamic convolution of any lengths, heads and strides, forward and backward. tiled.cu has the
// formulas.
//
// Grid:    lanes lie along x's inner axis. A thread takes 4 results along the other one, or 4
//          taps of a token's filter gradient.
// Thread:  loads single elements, those of its 4 sums together.
// Memory:  no shared memory. Inputs and taps that several threads read come from L1.
// Why:     with a head for each channel there is nothing to share, and rows of an odd length
//          have no aligned packs. The generic kernel waits for each load in turn.
#include "gpu/device/pack.cuh"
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

template <class T>
CC_DEVICE int bytes(int64_t stride) {
  return static_cast<int>(stride * int64_t{sizeof(T)});
}

template <class T, class W>
__global__ void CC_BOUNDS(kThreads, 7)
    strided_band_kernel(CC_PARAM DynamicParams p, CC_PARAM Band band, CC_PARAM Space space,
                        CC_PARAM Divisor per_head) {
  const Space::Point at = space.own();
  if (at.row >= p.batch) return;
  const auto channel = [&](int i) { return is_along_time(p) ? at.outer * kSums + i : at.inner; };
  const auto token = [&](int i) { return is_along_time(p) ? at.inner : at.outer * kSums + i; };
  const auto exists = [&](int i) { return channel(i) < p.dim && token(i) < band.out_length; };
  const View& filters = band.filters.first_tap;
  const int in_step = bytes<T>(band.in.time_stride);
  const int tap_step = bytes<W>(band.transposed ? filters.time_stride - band.filters.tap_stride
                                                : band.filters.tap_stride);
  const int64_t first_tap =
      band.transposed ? (p.width - 1) * band.filters.tap_stride - band.back * filters.time_stride
                      : 0;
  const void *in[kSums], *taps[kSums];
  unsigned sources[kSums], lengths[kSums];
#pragma unroll
  for (int i = 0; i < kSums; ++i) {
    in[i] = band.in.at<T>(at.row, channel(i), token(i) - band.back);
    taps[i] =
        element<W>(filters, at.row, per_head.divide(channel(i)).quotient, token(i)) + first_tap;
    sources[i] = token(i) - band.back, lengths[i] = exists(i) ? band.in_length : 0;
  }

  await_prior_kernels();
  Floats<kSums> sums{};
#pragma unroll 2
  for (int j = 0; j < p.width; ++j) {
    Pack<T, 1> inputs[kSums];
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
      sums[i] = Math::fma(weights[i].widen()[0], inputs[i].widen()[0], sums[i]);
  }
#pragma unroll
  for (int i = 0; i < kSums; ++i) {
    if (band.bias && exists(i)) sums[i] += load_any<Math, float>(band.bias, 0, channel(i), 0);
    Pack<T, 1>::narrow({sums[i]}).store_if(exists(i),
                                           element<T>(band.out, at.row, channel(i), token(i)));
  }
}

template <class T>
__global__ void CC_BOUNDS(kThreads, 8)
    strided_filter_gradient_kernel(CC_PARAM DynamicParams p, CC_PARAM DynamicGrads g,
                                   CC_PARAM Space space, CC_PARAM Divisor chunks) {
  const Space::Point at = space.own();
  if (at.row >= p.batch) return;
  const auto [outer, chunk] = chunks.divide(at.outer);
  const int head = is_along_time(p) ? outer : at.inner, t = is_along_time(p) ? at.inner : outer;
  const int first_tap = chunk * kSums, oldest = t - p.pad_left + first_tap;
  const T* dy = element<T>(g.dy, at.row, head * p.channels_per_head, t);
  const T* x = p.x.at<T>(at.row, head * p.channels_per_head, oldest);

  await_prior_kernels();
  Floats<kSums> sums{};
#pragma unroll 4
  for (int c = 0; c < p.channels_per_head;
       ++c, dy += g.dy.channel_stride, x += p.x.channel_stride) {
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
#pragma unroll
  for (int i = 0; i < kSums; ++i) {
    if (first_tap + i < p.width)
      store_any<Math>(g.dweight.tap(first_tap + i), at.row, head, t, sums[i]);
  }
}

void launch_band(const char* name, const DynamicParams& p, const Band& band, Context& context) {
  const Space space = is_along_time(p) ? Space(p.batch, ceil_div(p.dim, kSums), band.out_length)
                                       : Space(p.batch, ceil_div(band.out_length, kSums), p.dim);
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    const auto kernel = p.weight.first_tap.dtype == p.x.dtype ? strided_band_kernel<T, T>
                                                              : strided_band_kernel<T, float>;
    launch(context, name, kernel, space.grid(), p, band, space, Divisor(p.channels_per_head));
  });
}

}  // namespace

Refusal Strided::refuse(const DynamicParams& p, const DynamicGrads& g) {
  if (!p.x || p.out_len == 0) return "an empty tensor";
  const View& filters = p.weight.first_tap;
  if (filters.dtype != p.x.dtype && filters.dtype != DType::kFloat)
    return "a weight that is neither fp32 nor like x";
  const int64_t stride = greater(greater(p.x.time_stride, g.dy.time_stride),
                                 greater(filters.time_stride, p.weight.tap_stride));
  if (stride > kMaxStride || greater(p.seqlen, p.dim) > kMaxLength)
    return "a stride or a length this large";
  const int64_t token_threads =
      greater<int64_t>(p.dim, int64_t{p.heads} * ceil_div(p.width, kSums));
  return int64_t{p.batch} * p.seqlen <= kMaxGridThreads / token_threads
             ? nullptr
             : "more elements than one grid covers";
}

void Strided::forward(const DynamicParams& p, Context& context) {
  launch_band("strided_dynamic_forward", p, forward_band(p), context);
}

void Strided::backward(const DynamicParams& p, const DynamicGrads& g, Context& context) {
  launch_band("strided_dynamic_dx", p, backward_band(p, g), context);
  const int64_t chunks = ceil_div(p.width, kSums);
  const Space space = is_along_time(p) ? Space(p.batch, p.heads * chunks, p.out_len)
                                       : Space(p.batch, p.out_len * chunks, p.heads);
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    launch(context, "strided_dynamic_dweight", strided_filter_gradient_kernel<T>, space.grid(), p,
           g, space, Divisor(chunks));
  });
}

}  // namespace causal_conv::gpu::dynamic
