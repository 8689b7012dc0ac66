// Dynamic convolution, forward and backward, in which every token has a filter of its own.
//
//   y[c, t]           = bias[c] + sum_k weight[head, k, t] * x[c, t + k - pad_left]
//   dx[c, t]          = sum_k weight[head, k, s] * dy[c, s],  where s = t - k + pad_left
//   dweight[head,k,t] = sum over the head's channels c of dy[c, t] * x[c, t + k - pad_left]
//
// Grid:    one *subwarp* of 8 lanes for each tile of 8 tokens and chunk of 32 channels of a head.
// Thread:  has that tile of 4 channels, and takes the taps 8 at a time. Each lane loads one tap of
//          the tile's 8 filters, through any strides, and hands it to the others by shuffles.
// Memory:  no shared memory. The halo that the next tile reads again comes from the caches.
// Why:     the generic kernel loads every input `width` times, and every tap once for each channel.
#include "gpu/device/partial_sums.cuh"
#include "gpu/dynamic/band.cuh"
#include "gpu/dynamic/family.cuh"

namespace causal_conv::gpu::dynamic {
namespace {

// ---- Tuning: see "Retuning" in docs/internals/dynamic.md ----

constexpr int kThreads = 128;
// Blocks that share a multiprocessor, which caps the registers. The filter gradient needs more.
[[maybe_unused]] constexpr int kResidentBlocks = 4, kResidentGradientBlocks = 3;
// The tiles of dy that a subwarp adds up. Fewer make more partial sums of the bias gradient.
constexpr int kBiasTiles = 16;

constexpr int kTokens = 8, kChannels = 4, kSubwarp = 8;
constexpr int kSubwarpChannels = kSubwarp * kChannels;
static_assert(kTokens == kSubwarp, "`sum_across_subwarp` leaves each lane with one token");

using Channels = Floats<kChannels>;

struct Tiling {
  // A *chunk* is a subwarp's channels of a head, or 8 taps of a head for the filter gradient.
  Divisor chunks, head_chunks, tiles;
  int subwarps;
  // Taps are taken from this one on, so that channel-first windows are aligned packs.
  int first_tap;
};

struct Coordinates {
  bool exists;  // subwarps beyond the last still take part in shuffles
  int row, head, chunk, token, lane;
};

// The distance between a subwarp's lanes. Channel-first, subwarps are interleaved, so that adjacent
// lanes have adjacent tiles and their loads coalesce.
template <bool kAlongTime>
constexpr int kSpacing = kAlongTime ? kWarp / kSubwarp : 1;

// Neighbouring subwarps are neighbours in memory.
template <bool kAlongTime>
CC_DEVICE Coordinates own_coordinates(const Tiling& tiling) {
  constexpr int kGap = kSpacing<kAlongTime>;
  const unsigned thread = blockIdx.x * kThreads + threadIdx.x;
  const int subwarp = thread / (kSubwarp * kGap) * kGap + thread % kGap;
  const auto [rest, fast] = (kAlongTime ? tiling.tiles : tiling.chunks).divide(subwarp);
  const auto [row, slow] = (kAlongTime ? tiling.chunks : tiling.tiles).divide(rest);
  const auto [head, chunk] = tiling.head_chunks.divide(kAlongTime ? slow : fast);
  const int token = (kAlongTime ? fast : slow) * kTokens;
  const int lane = thread / kGap % kSubwarp;
  return {subwarp < tiling.subwarps, row, head, chunk, token, lane};
}

// A thread's channels of one row of a tensor. Beyond the row it reads zeros.
template <class T, bool kAlongTime>
class ChannelPack {
 public:
  CC_DEVICE ChannelPack(const View& view, int row, int channel, int length, bool exists)
      : origin_(element<T>(view, row, channel)),
        step_bytes_((kAlongTime ? view.channel_stride : view.time_stride) * sizeof(T)),
        length_(exists ? length : 0) {}

  // Tokens from `first` on. Channel-first, the last of them must end a pack.
  template <int N>
  CC_DEVICE void load(Channels (&values)[N], int first) const {
    if constexpr (kAlongTime) {
      constexpr int kPacks = ceil_div(N, 8), kSkipped = 8 * kPacks - N;
      Pack<T, 8> packs[kChannels][kPacks];
#pragma unroll
      for (int i = 0; i < kChannels * kPacks; ++i) {
        const int c = i / kPacks, t = first - kSkipped + i % kPacks * 8;
        packs[c][i % kPacks] =
            Pack<T, 8>::load_if(holds(t), offset_by(origin_ + t, c, step_bytes_));
      }
#pragma unroll
      for (int i = 0; i < kChannels * N; ++i) {
        const int c = i / N, t = i % N + kSkipped;
        values[i % N][c] = packs[c][t / 8].widen()[t % 8];
      }
    } else {
      Pack<T, kChannels> packs[N];
#pragma unroll
      for (int i = 0; i < N; ++i)
        packs[i] = packs[i].load_if(holds(first + i), offset_by(origin_, first + i, step_bytes_));
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = packs[i].widen();
    }
  }

  CC_DEVICE void store(const Channels (&values)[kTokens], int first) const {
    if constexpr (kAlongTime) {
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        Floats<kTokens> tokens;
#pragma unroll
        for (int i = 0; i < kTokens; ++i) tokens[i] = values[i][c];
        Pack<T, kTokens>::narrow(tokens).store_if(holds(first),
                                                  offset_by(origin_ + first, c, step_bytes_));
      }
    } else {
#pragma unroll
      for (int i = 0; i < kTokens; ++i) {
        Pack<T, kChannels>::narrow(values[i]).store_if(holds(first + i),
                                                       offset_by(origin_, first + i, step_bytes_));
      }
    }
  }

 private:
  CC_DEVICE bool holds(int t) const {
    return static_cast<unsigned>(t) < static_cast<unsigned>(length_);
  }

  T* origin_;
  int step_bytes_, length_;
};

// Loads `N` values of any dtype that lie `stride` elements apart. They are converted only in
// `widen`, so that all the loads are in flight at once.
template <int N>
class Gather {
 public:
  // Loads those from `begin` to `end`. The others are zeros.
  CC_DEVICE Gather(const View& view, int64_t offset, int stride, int begin, int end)
      : dtype_(view.dtype) {
    const int size = size_of(dtype_);
    const char* first = static_cast<const char*>(view.data) + offset * size;
    is_pack_ = N == 8 && size == 2 && stride == 1 && begin <= 0 && end >= N &&
               reinterpret_cast<uintptr_t>(first) % 16 == 0;
    if (is_pack_) {
      load_global_if<2 * N>(true, first, words_);
      return;
    }
    const auto load_all = [&](auto bytes) CC_INLINE_LAMBDA {
#pragma unroll
      for (int i = 0; i < N; ++i)
        load_global_if<bytes.value>(begin <= i && i < end, offset_by(first, i, stride * size),
                                    words_ + i);
    };
    size == 2 ? load_all(std::integral_constant<int, 2>{})
              : load_all(std::integral_constant<int, 4>{});
  }

  CC_DEVICE Floats<N> widen() const {
    if (dtype_ == DType::kFloat) return bit_cast<Floats<N>>(words_);
    Pack<Half, N> bits;
#pragma unroll
    for (int i = 0; i < N / 2; ++i)
      bits.words[i] = is_pack_ ? words_[i] : words_[2 * i] | words_[2 * i + 1] << 16;
    return dtype_ == DType::kHalf ? bits.widen() : bit_cast<Pack<BFloat16, N>>(bits).widen();
  }

 private:
  DType dtype_;
  bool is_pack_;  // 16-bit values that came as one access lie two to a word
  uint32_t words_[N]{};
};

template <class T, bool kAlongTime>
__global__ void CC_BOUNDS(kThreads, kResidentBlocks)
    band_kernel(CC_PARAM DynamicParams p, CC_PARAM Band band, CC_PARAM Tiling tiling) {
  const Coordinates at = own_coordinates<kAlongTime>(tiling);
  const int within_head = at.chunk * kSubwarpChannels + at.lane * kChannels;
  const int channel = at.head * p.channels_per_head + within_head;
  const bool exists = at.exists && within_head < p.channels_per_head;
  const ChannelPack<T, kAlongTime> in(band.in, at.row, channel, band.in_length, exists);
  const View& filters = band.filters.first_tap;

  await_prior_kernels();
  const Gather<kChannels> bias(band.bias, channel * band.bias.channel_stride,
                               static_cast<int>(band.bias.channel_stride), 0,
                               band.bias && exists ? kChannels : 0);
  Channels sums[kTokens]{};
#pragma unroll 1
  for (int first = tiling.first_tap; first < p.width; first += kSubwarp) {
    // ---- Load this lane's tap of the tile's filters, and the inputs under all 8 taps ----
    const int j = first + at.lane;
    const int tap = band.transposed ? p.width - 1 - j : j;
    const int token = band.transposed ? at.token - band.back + j : at.token;
    const bool has_tap = at.exists && 0 <= j && j < p.width;
    const int64_t offset = at.row * filters.batch_stride + at.head * filters.channel_stride +
                           tap * band.filters.tap_stride + token * filters.time_stride;
    const Gather<kTokens> gathered(filters, offset, static_cast<int>(filters.time_stride), -token,
                                   has_tap ? p.out_len - token : 0);
    Channels window[kTokens + kSubwarp - 1];
    in.load(window, at.token - band.back + first);
    const Floats<kTokens> own = gathered.widen();

    // ---- Take each lane's tap in turn ----
#pragma unroll
    for (int k = 0; k < kSubwarp; ++k) {
      // A tap outside the filter is skipped rather than taken as zero, because 0 * NaN is NaN.
      if (first + k < 0 || first + k >= p.width) continue;
#pragma unroll
      for (int i = 0; i < kTokens; ++i) {
        const float weight = shuffle(own[i], lane_index() + (k - at.lane) * kSpacing<kAlongTime>);
        sums[i] = Math::fma(splat<kChannels>(weight), window[i + k], sums[i]);
      }
    }
  }
  const Channels offsets = bias.widen();
#pragma unroll
  for (Channels& sum : sums) sum = sum + offsets;
  ChannelPack<T, kAlongTime>(band.out, at.row, channel, band.out_length, exists)
      .store(sums, at.token);
}

// Lane `i` of a subwarp gets the subwarp's sum of `values[i]`. This is a reduce-scatter: each step
// halves the values that a lane carries, so it takes 7 shuffles instead of 24.
CC_DEVICE float sum_across_subwarp(Floats<kSubwarp> values, int lane, int spacing) {
#pragma unroll
  for (int half = kSubwarp / 2; half > 0; half /= 2) {
#pragma unroll
    for (int i = 0; i < half; ++i) {
      const float low = values[i], high = values[i + half];
      values[i] =
          (lane & half ? high : low) + shuffle_xor(lane & half ? low : high, half * spacing);
    }
  }
  return values[0];
}

// A subwarp takes 8 taps of 8 tokens, and walks over the head's channels.
template <class T, bool kAlongTime>
__global__ void CC_BOUNDS(kThreads, kResidentGradientBlocks)
    filter_gradient_kernel(CC_PARAM DynamicParams p, CC_PARAM DynamicGrads g,
                           CC_PARAM Tiling tiling) {
  const Coordinates at = own_coordinates<kAlongTime>(tiling);
  const int first = tiling.first_tap + at.chunk * kSubwarp;
  await_prior_kernels();
  Floats<kSubwarp> sums{};
#pragma unroll 1
  for (int done = 0; done < p.channels_per_head; done += kSubwarpChannels) {
    const int within_head = done + at.lane * kChannels;
    const int channel = at.head * p.channels_per_head + within_head;
    const bool exists = at.exists && within_head < p.channels_per_head;
    Channels dy[kTokens], window[kTokens + kSubwarp - 1];
    ChannelPack<T, kAlongTime>(g.dy, at.row, channel, p.out_len, exists).load(dy, at.token);
    ChannelPack<T, kAlongTime>(p.x, at.row, channel, p.seqlen, exists)
        .load(window, at.token - p.pad_left + first);
#pragma unroll
    for (int k = 0; k < kSubwarp; ++k) {
      Floats<kTokens> products{};
#pragma unroll
      for (int i = 0; i < kTokens * kChannels; ++i) {
        const int t = i / kChannels, c = i % kChannels;
        products[t] = Math::fma(dy[t][c], window[t + k][c], products[t]);
      }
      sums[k] += sum_across_subwarp(products, at.lane, kSpacing<kAlongTime>);
    }
  }
  const int token = at.token + at.lane;
  if (!at.exists || token >= p.out_len) return;
#pragma unroll
  for (int k = 0; k < kSubwarp; ++k) {
    if (first + k >= 0 && first + k < p.width)
      store_any<Math>(g.dweight.tap(first + k), at.row, at.head, token, sums[k]);
  }
}

// A subwarp adds up `kBiasTiles` tiles of dy, which make one part of the sums.
template <class T, bool kAlongTime>
__global__ void CC_BOUNDS(kThreads, kResidentBlocks)
    bias_sums_kernel(CC_PARAM DynamicParams p, CC_PARAM View dy, CC_PARAM Tiling tiling,
                     CC_PARAM PartialSums<float> sums) {
  const Coordinates at = own_coordinates<kAlongTime>(tiling);
  const int within_head = at.chunk * kSubwarpChannels + at.lane * kChannels;
  const int channel = at.head * p.channels_per_head + within_head;
  if (!at.exists || within_head >= p.channels_per_head) return;
  const ChannelPack<T, kAlongTime> gradients(dy, at.row, channel, p.out_len, true);
  const int parts = tiling.tiles.value();
  await_prior_kernels();
  Channels sum{};
#pragma unroll 2
  for (int token = at.token; token < p.out_len; token += parts * kTokens) {
    Channels values[kTokens];
    gradients.load(values, token);
#pragma unroll
    for (const Channels& value : values) sum = sum + value;
  }
#pragma unroll
  for (int c = 0; c < kChannels; ++c)
    sums.at(at.row * parts + at.token / kTokens, 0, channel + c) = sum[c];
}

bool is_along_time(const DynamicParams& p) { return p.x.channel_stride != 1; }

// Eight taps from `first` on read the 15 tokens from `tile - back + first` on. Channel-first, the
// taps start up to 7 before the filter, so that those tokens end where an aligned pack ends.
int first_tap(const DynamicParams& p, int back) { return is_along_time(p) ? back % 8 - 7 : 0; }

Tiling make_tiling(const DynamicParams& p, int length, int head_chunks, int first_tap) {
  const Divisor chunks(int64_t{p.heads} * head_chunks), tiles(ceil_div(length, kTokens));
  return {chunks, Divisor(head_chunks), tiles, p.batch * chunks.value() * tiles.value(), first_tap};
}

Grid grid_of(const Tiling& t) { return {ceil_div(t.subwarps, kThreads / kSubwarp), kThreads}; }

template <class F>
void dispatch_layout(const DynamicParams& p, F&& f) {
  dispatch_element(p.x.dtype, [&](auto tag) {
    dispatch_value<false, true>(is_along_time(p), [&](auto along_time) { f(tag, along_time); });
  });
}

void launch_band(const char* name, const DynamicParams& p, const Band& band, Context& context) {
  const int chunks = ceil_div(p.channels_per_head, kSubwarpChannels);
  const Tiling tiling = make_tiling(p, band.out_length, chunks, first_tap(p, band.back));
  dispatch_layout(p, [&]<class T>(Tag<T>, auto along_time) {
    launch(context, name, band_kernel<T, along_time.value>, grid_of(tiling), p, band, tiling);
  });
}

}  // namespace

Refusal Tiled::refuse(const DynamicParams& p, const DynamicGrads& g) {
  if (!p.x || p.out_len == 0) return "an empty tensor";
  if (p.weight.first_tap.dtype == DType::kDouble || p.bias.dtype == DType::kDouble)
    return "an fp64 weight or bias";
  if (p.channels_per_head % kChannels) return "heads whose channels are not a multiple of 4";
  if (is_along_time(p) && (p.seqlen % kTokens || p.out_len % kTokens))
    return "a channel-first length that is not a multiple of 8";
  int64_t stride = greater(p.weight.first_tap.time_stride, p.bias.channel_stride);
  for (View view : {p.x, p.y, g.dy, g.dx}) {
    if (is_along_time(p)) std::swap(view.channel_stride, view.time_stride);
    if (!packs_channels(view, is_along_time(p) ? kTokens : kChannels))
      return "tensors that are not aligned packs in x's layout";
    stride = greater(stride, view.time_stride);
  }
  if (stride > kMaxStride || p.seqlen > kMaxLength) return "a stride or a length this large";
  const int64_t chunks =
      greater(ceil_div(p.channels_per_head, kSubwarpChannels), p.width / kSubwarp + 2);
  const int64_t tiles = int64_t{p.batch} * ceil_div(p.seqlen, kTokens);
  return tiles * p.heads <= kMaxGridThreads / kSubwarp / chunks ? nullptr
                                                                : "more tiles than one grid covers";
}

void Tiled::forward(const DynamicParams& p, Context& context) {
  launch_band("tiled_dynamic_forward", p, forward_band(p), context);
}

void Tiled::backward(const DynamicParams& p, const DynamicGrads& g, Context& context) {
  if (g.dbias) {
    const Tiling tiling = make_tiling(p, ceil_div(p.out_len, kBiasTiles),
                                      ceil_div(p.channels_per_head, kSubwarpChannels), 0);
    const int64_t parts = int64_t{p.batch} * tiling.tiles.value();
    const auto sums = PartialSums<float>::allocate(parts, 0, p.dim, context);
    dispatch_layout(p, [&]<class T>(Tag<T>, auto along_time) {
      launch(context, "tiled_dynamic_dbias", bias_sums_kernel<T, along_time.value>, grid_of(tiling),
             p, g.dy, tiling, sums);
    });
    sums.reduce({}, g.dbias, 1, context);
  }
  launch_band("tiled_dynamic_dx", p, backward_band(p, g), context);
  const int first = first_tap(p, p.pad_left);
  const Tiling tiling = make_tiling(p, p.out_len, ceil_div(p.width - first, kSubwarp), first);
  dispatch_layout(p, [&]<class T>(Tag<T>, auto along_time) {
    launch(context, "tiled_dynamic_dweight", filter_gradient_kernel<T, along_time.value>,
           grid_of(tiling), p, g, tiling);
  });
}

}  // namespace causal_conv::gpu::dynamic
