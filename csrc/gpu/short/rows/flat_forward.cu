// Convolution of a contiguous channel-first tensor as one flat array, forward, for widths 2 to 4.
// The formula is that of forward.cu.
//
// Grid:    a thread for every two packs of 16 bytes. Packs run on from one row into the next.
// Thread:  loads a pack and the filters of the two rows that it may touch. A pack belongs to the
//          row of its last token, and any tokens before that row get the filter of the row before.
// Memory:  no shared memory.
// Why:     on short rows of an odd length, the channel-first kernel writes a large share of the
//          sectors in parts. Instructions are scarce here, so the filters' width and dtype are
//          template parameters.
#include "gpu/short/rows/row.cuh"

namespace causal_conv::gpu::short_filter {
namespace {

constexpr int kThreads = 128;
constexpr int kSteps = 2;         // packs a thread
constexpr int kBefore = 4;        // inputs loaded before a pack, and so the widest filter
constexpr int kShortestRow = 16;  // A pack and its window may span two rows at most.
constexpr int kLongRow = 4096;    // From here on, forward.cu loses little at the ends of rows.

template <class W, int kWidth>
struct DenseFilter {
  W taps[kWidth], bias;

  CC_DEVICE void load(const DepthwiseParams& p, uint32_t channel) {
    const W* first = static_cast<const W*>(p.weight.data) + size_t{channel} * kWidth;
#pragma unroll
    for (int tap = 0; tap < kWidth; ++tap) taps[tap] = first[tap];
    bias = Pack<W, 1>::load_if(static_cast<bool>(p.bias),
                               static_cast<const W*>(p.bias.data) + channel)[0];
  }

  template <int N>
  CC_DEVICE float convolve(const Floats<N>& u, int newest) const {
    float z = Math::widen(bias);
#pragma unroll
    for (int tap = 0; tap < kWidth; ++tap)
      z = Math::fma(Math::widen(taps[tap]), u[newest - kWidth + 1 + tap], z);
    return z;
  }
};

template <class T, class W, int kWidth>
__global__ void CC_BOUNDS(kThreads, 1)
    channel_first_flat_kernel(CC_PARAM DepthwiseParams p, CC_PARAM Divisor seqlen,
                              CC_PARAM Divisor dim, int count) {
  constexpr int kTokens = kVectorElements<T>;
  const int start = (blockIdx.x * kThreads * kSteps + threadIdx.x) * kTokens;
  struct {
    int row_start;
    Pack<T, kBefore> before;
    Pack<T, kTokens> own;
    DenseFilter<W, kWidth> filter, earlier;
  } loaded[kSteps];

  await_prior_kernels();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    auto& pack = loaded[step];
    const int first = start + step * kThreads * kTokens;
    const T* x = static_cast<const T*>(p.x.data) + first;
    pack.own = pack.own.load_if(first < count, x);
    pack.before = pack.before.load_if(first > 0 && first < count, x - kBefore);
    const auto [row, last_token] = seqlen.divide(first + kTokens - 1);
    const int channel = dim.divide(row).remainder;
    pack.row_start = kTokens - 1 - last_token;
    pack.filter.load(p, channel);
    pack.earlier.load(p, (channel ? channel : p.dim) - 1);
  }

#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const auto& pack = loaded[step];
    Floats<kBefore + kTokens> u, in_row;
#pragma unroll
    for (int i = 0; i < kBefore + kTokens; ++i) {
      u[i] = i < kBefore ? pack.before.widen()[i] : pack.own.widen()[i - kBefore];
      in_row[i] = i + 1 < kBefore + kTokens && i - kBefore < pack.row_start ? 0 : u[i];
    }
    Floats<kTokens> z;
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const float ours = pack.filter.convolve(in_row, kBefore + i);
      const float earlier = pack.earlier.convolve(u, kBefore + i);
      z[i] = i + 1 < kTokens && i < pack.row_start ? earlier : ours;
    }
    const int first = start + step * kThreads * kTokens;
    Pack<T, kTokens>::narrow(activate<Math>(p.activation, z))
        .store_if(first < count, static_cast<T*>(p.y.data) + first);
  }
}

// Whether `view` holds `count` elements a channel, back to back.
bool is_dense(const DepthwiseParams& p, const View& view, int count) {
  return (count == 1 || view.time_stride == 1) && (p.dim == 1 || view.channel_stride == count);
}

bool is_contiguous(const DepthwiseParams& p, const View& view) {
  return is_dense(p, view, p.seqlen) &&
         (p.batch == 1 || view.batch_stride == int64_t{p.dim} * p.seqlen);
}

}  // namespace

Refusal ChannelFirstFlat::refuse(const DepthwiseParams& p, const DepthwiseGrads& g) {
  if (const Refusal refusal = refuse_filter(p)) return refusal;
  if (!is_contiguous(p, p.x) || !is_contiguous(p, p.y)) return "this layout";
  if (p.seqlen < kShortestRow || span_of(p, p.x, p.seqlen) > kMaxLength) return "this length";
  if (!packs_line_up(p, g)) return "this alignment";
  const bool dense_filters =
      p.width > 1 && p.width <= kBefore && is_dense(p, p.weight, p.width) &&
      (p.weight.dtype == p.x.dtype || p.weight.dtype == DType::kFloat) &&
      (!p.bias || (p.bias.dtype == p.weight.dtype && is_dense(p, p.bias, 1)));
  return dense_filters ? nullptr : "this layout of filters";
}

bool ChannelFirstFlat::would_lose(const DepthwiseParams& p, const DepthwiseGrads&) {
  return p.seqlen % pack_tokens(p) == 0 || p.seqlen >= kLongRow;
}

void ChannelFirstFlat::forward(const DepthwiseParams& p, Context& context) {
  const int count = static_cast<int>(span_of(p, p.x, p.seqlen));
  dispatch_element(p.x.dtype, [&]<class T>(Tag<T>) {
    dispatch_value<2, 3, kBefore>(p.width, [&](auto width) {
      const auto kernel = p.weight.dtype == DType::kFloat
                              ? channel_first_flat_kernel<T, float, width.value>
                              : channel_first_flat_kernel<T, T, width.value>;
      launch(context, "channel_first_flat", kernel,
             {ceil_div(count, kThreads * kSteps * kVectorElements<T>), kThreads}, p,
             Divisor(p.seqlen), Divisor(p.dim), count);
    });
  });
}

}  // namespace causal_conv::gpu::short_filter
