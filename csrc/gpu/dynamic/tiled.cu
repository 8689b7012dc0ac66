// A thread has 8 tokens of 4 channels, and takes the taps 8 at a time. Eight lanes of a warp, a
// *crew*, have the same tokens of the same head. Each loads one tap of those tokens' filters,
// through any strides, and hands it round by shuffles.
#include "gpu/device/partial_sums.cuh"
#include "gpu/dynamic/family.cuh"

namespace causal_conv::gpu::dynamic {
namespace {

constexpr int kThreads = 128;
constexpr int kTokens = 8, kChannels = 4, kCrew = 8;
constexpr int kCrewChannels = kCrew * kChannels;

using Channels = Floats<kChannels>;

// out[t] = sum_j filter(t, j) * in[t - back + j]. The input gradient has this form too: its filter
// is a diagonal through those of the outputs that read the input.
struct Band {
  View in, out, bias;
  int in_length, out_length, back;
  TokenFilters filters;
  bool transposed;
};

struct Tiling {
  // A *column* is a crew's channels of a head, or 8 taps of a head for the filter gradient.
  Divisor columns, columns_of_head, tiles;
  int crews;
  // Taps are taken from this one on, so that channel-first windows are aligned packs.
  int first_tap;
};

struct Place {
  bool exists;
  int row, head, column, token, lane;
};

// Between the lanes of a crew. Channel-first, adjacent lanes should have adjacent tokens.
template <bool kAlongTime>
constexpr int kSpacing = kAlongTime ? kWarp / kCrew : 1;

// Neighbouring crews are neighbours in memory. Those beyond the last still take part in shuffles.
template <bool kAlongTime>
CC_DEVICE Place own_place(const Tiling& tiling) {
  constexpr int kGap = kSpacing<kAlongTime>;
  const unsigned thread = blockIdx.x * kThreads + threadIdx.x;
  const int crew = thread / (kCrew * kGap) * kGap + thread % kGap;
  const auto [rest, fast] = (kAlongTime ? tiling.tiles : tiling.columns).divide(crew);
  const auto [row, slow] = (kAlongTime ? tiling.columns : tiling.tiles).divide(rest);
  const auto [head, column] = tiling.columns_of_head.divide(kAlongTime ? slow : fast);
  const int token = (kAlongTime ? fast : slow) * kTokens;
  return {crew < tiling.crews, row, head, column, token, static_cast<int>(thread / kGap % kCrew)};
}

// A thread's channels of one row of a tensor. Beyond the row it reads zeros.
template <class T, bool kAlongTime>
class Strip {
 public:
  CC_DEVICE Strip(const View& view, int row, int channel, int length, bool exists)
      : origin_(element<T>(view, row, channel)),
        step_bytes_(
            static_cast<int>((kAlongTime ? view.channel_stride : view.time_stride) * sizeof(T))),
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
        Floats<kTokens> line;
#pragma unroll
        for (int i = 0; i < kTokens; ++i) line[i] = values[i][c];
        Pack<T, kTokens>::narrow(line).store_if(holds(first),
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

// `N` values of any dtype, `stride` elements apart, as they were loaded: all are in flight at once.
template <int N>
class Gather {
 public:
  // Those from `begin` to `end`. The others are zeros.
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

// Where a tap of a token's filter lies, in elements.
CC_DEVICE int64_t offset_of(const TokenFilters& filters, const Place& at, int tap, int token) {
  const View& view = filters.first_tap;
  return at.row * view.batch_stride + at.head * view.channel_stride + tap * filters.tap_stride +
         token * view.time_stride;
}

template <class T, bool kAlongTime>
__global__ void CC_BOUNDS(kThreads, 4)
    band_kernel(CC_PARAM DynamicParams p, CC_PARAM Band band, CC_PARAM Tiling tiling) {
  const Place at = own_place<kAlongTime>(tiling);
  const int within_head = at.column * kCrewChannels + at.lane * kChannels;
  const int channel = at.head * p.channels_per_head + within_head;
  const bool exists = at.exists && within_head < p.channels_per_head;
  const Strip<T, kAlongTime> in(band.in, at.row, channel, band.in_length, exists);
  const View& filters = band.filters.first_tap;

  await_prior_kernels();
  const Gather<kChannels> bias(band.bias, channel * band.bias.channel_stride,
                               static_cast<int>(band.bias.channel_stride), 0,
                               band.bias && exists ? kChannels : 0);
  Channels sums[kTokens]{};
#pragma unroll 1
  for (int first = tiling.first_tap; first < p.width; first += kCrew) {
    const int j = first + at.lane;
    const int tap = band.transposed ? p.width - 1 - j : j;
    const int token = band.transposed ? at.token - band.back + j : at.token;
    const bool has_tap = at.exists && 0 <= j && j < p.width;
    const Gather<kTokens> gathered(filters, offset_of(band.filters, at, tap, token),
                                   static_cast<int>(filters.time_stride), -token,
                                   has_tap ? p.out_len - token : 0);
    Channels window[kTokens + kCrew - 1];
    in.load(window, at.token - band.back + first);
    const Floats<kTokens> own = gathered.widen();
#pragma unroll
    for (int k = 0; k < kCrew; ++k) {
      if (first + k < 0 || first + k >= p.width) continue;  // not as a zero: 0 * NaN is NaN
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
  Strip<T, kAlongTime>(band.out, at.row, channel, band.out_length, exists).store(sums, at.token);
}

// Lane `i` of a crew gets the crew's sum of `values[i]`.
CC_DEVICE float sum_across_crew(Floats<kCrew> values, int lane, int spacing) {
#pragma unroll
  for (int half = kCrew / 2; half > 0; half /= 2) {
#pragma unroll
    for (int i = 0; i < half; ++i) {
      const float low = values[i], high = values[i + half];
      values[i] =
          (lane & half ? high : low) + shuffle_xor(lane & half ? low : high, half * spacing);
    }
  }
  return values[0];
}

// A crew takes 8 taps of 8 tokens, and walks over the head's channels.
template <class T, bool kAlongTime>
__global__ void CC_BOUNDS(kThreads, 3)
    dweight_kernel(CC_PARAM DynamicParams p, CC_PARAM DynamicGrads g, CC_PARAM Tiling tiling) {
  const Place at = own_place<kAlongTime>(tiling);
  const int first = tiling.first_tap + at.column * kCrew;
  await_prior_kernels();
  Floats<kCrew> sums{};
#pragma unroll 1
  for (int done = 0; done < p.channels_per_head; done += kCrewChannels) {
    const int within_head = done + at.lane * kChannels;
    const int channel = at.head * p.channels_per_head + within_head;
    const bool exists = at.exists && within_head < p.channels_per_head;
    Channels dy[kTokens], window[kTokens + kCrew - 1];
    Strip<T, kAlongTime>(g.dy, at.row, channel, p.out_len, exists).load(dy, at.token);
    Strip<T, kAlongTime>(p.x, at.row, channel, p.seqlen, exists)
        .load(window, at.token - p.pad_left + first);
#pragma unroll
    for (int k = 0; k < kCrew; ++k) {
      Floats<kTokens> products{};
#pragma unroll
      for (int i = 0; i < kTokens * kChannels; ++i) {
        const int t = i / kChannels, c = i % kChannels;
        products[t] = Math::fma(dy[t][c], window[t + k][c], products[t]);
      }
      sums[k] += sum_across_crew(products, at.lane, kSpacing<kAlongTime>);
    }
  }
  const int token = at.token + at.lane;
  if (!at.exists || token >= p.out_len) return;
#pragma unroll
  for (int k = 0; k < kCrew; ++k) {
    if (first + k >= 0 && first + k < p.width)
      store_any<Math>(g.dweight.tap(first + k), at.row, at.head, token, sums[k]);
  }
}

// A crew adds up `kBiasTiles` tiles of dy, which make one part of the sums.
constexpr int kBiasTiles = 16;

template <class T, bool kAlongTime>
__global__ void CC_BOUNDS(kThreads, 4)
    dbias_kernel(CC_PARAM DynamicParams p, CC_PARAM View dy, CC_PARAM Tiling tiling,
                 CC_PARAM PartialSums<float> sums) {
  const Place at = own_place<kAlongTime>(tiling);
  const int within_head = at.column * kCrewChannels + at.lane * kChannels;
  const int channel = at.head * p.channels_per_head + within_head;
  if (!at.exists || within_head >= p.channels_per_head) return;
  const Strip<T, kAlongTime> strip(dy, at.row, channel, p.out_len, true);
  const int parts = tiling.tiles.value();
  await_prior_kernels();
  Channels sum{};
#pragma unroll 2
  for (int token = at.token; token < p.out_len; token += parts * kTokens) {
    Channels values[kTokens];
    strip.load(values, token);
#pragma unroll
    for (const Channels& value : values) sum = sum + value;
  }
#pragma unroll
  for (int c = 0; c < kChannels; ++c)
    sums.at(at.row * parts + at.token / kTokens, 0, channel + c) = sum[c];
}

bool is_along_time(const DynamicParams& p) { return p.x.channel_stride != 1; }

// A window of 15 tokens from `back` before a tile, plus this tap, ends a pack.
int first_tap(const DynamicParams& p, int back) { return is_along_time(p) ? back % 8 - 7 : 0; }

Tiling make_tiling(const DynamicParams& p, int length, int columns_of_head, int first_tap) {
  const Divisor columns(int64_t{p.heads} * columns_of_head), tiles(ceil_div(length, kTokens));
  return {columns, Divisor(columns_of_head), tiles, p.batch * columns.value() * tiles.value(),
          first_tap};
}

Grid grid_of(const Tiling& tiling) { return {ceil_div(tiling.crews, kThreads / kCrew), kThreads}; }

template <class F>
void dispatch_layout(const DynamicParams& p, F&& f) {
  dispatch_element(p.x.dtype, [&](auto tag) {
    dispatch_value<false, true>(is_along_time(p), [&](auto along_time) { f(tag, along_time); });
  });
}

void launch_band(const char* name, const DynamicParams& p, const Band& band, Context& context) {
  const Tiling tiling = make_tiling(
      p, band.out_length, ceil_div(p.channels_per_head, kCrewChannels), first_tap(p, band.back));
  dispatch_layout(p, [&]<class T>(Tag<T>, auto along_time) {
    launch(context, name, band_kernel<T, along_time.value>, grid_of(tiling), p, band, tiling);
  });
}

}  // namespace

Refusal Tiled::refuse(const DynamicParams& p, const DynamicGrads& g) {
  for (const View* view : {&p.x, &p.y, &g.dy, &g.dx}) {
    if (!*view) continue;
    View across = *view;
    if (is_along_time(p)) std::swap(across.channel_stride, across.time_stride);
    if (!packs_channels(across, is_along_time(p) ? kTokens : kChannels) ||
        across.time_stride > kMaxStride) {
      return "rows that are not aligned";
    }
  }
  for (const View* view : {&p.x, &p.weight.first_tap, &p.bias}) {
    if (view->dtype == DType::kDouble) return "fp64";
  }
  if (is_along_time(p) && (p.seqlen % kTokens || p.out_len % kTokens))
    return "rows that are not aligned";
  const int64_t columns =
      greater(ceil_div(p.channels_per_head, kCrewChannels), p.width / kCrew + 2);
  const bool fits = p.x && p.out_len > 0 && p.seqlen <= kMaxLength &&
                    p.channels_per_head % kChannels == 0 &&
                    greater(p.weight.first_tap.time_stride, p.bias.channel_stride) <= kMaxStride &&
                    int64_t{p.batch} * ceil_div(p.seqlen, kTokens) <=
                        kMaxGridThreads / kCrew / (p.heads * columns);
  return fits ? nullptr : "these sizes";
}

void Tiled::forward(const DynamicParams& p, Context& context) {
  const Band band{p.x, p.y, p.bias, p.seqlen, p.out_len, p.pad_left, p.weight, false};
  launch_band("tiled_dynamic_forward", p, band, context);
}

static PartialSums<float> bias_sums(const DynamicParams& p, const View& dy, Context& context) {
  const Tiling tiling = make_tiling(p, ceil_div(p.out_len, kBiasTiles),
                                    ceil_div(p.channels_per_head, kCrewChannels), 0);
  const int64_t parts = int64_t{p.batch} * tiling.tiles.value();
  const auto sums = PartialSums<float>::allocate(parts, 0, p.dim, context);
  dispatch_layout(p, [&]<class T>(Tag<T>, auto along_time) {
    launch(context, "tiled_dynamic_dbias", dbias_kernel<T, along_time.value>, grid_of(tiling), p,
           dy, tiling, sums);
  });
  return sums;
}

void Tiled::backward(const DynamicParams& p, const DynamicGrads& g, Context& context) {
  if (g.dbias) bias_sums(p, g.dy, context).reduce({}, g.dbias, 1, context);
  const Band band{g.dy, g.dx, {}, p.out_len, p.seqlen, p.width - 1 - p.pad_left, p.weight, true};
  launch_band("tiled_dynamic_dx", p, band, context);
  const int first = first_tap(p, p.pad_left);
  const Tiling tiling = make_tiling(p, p.out_len, ceil_div(p.width - first, kCrew), first);
  dispatch_layout(p, [&]<class T>(Tag<T>, auto along_time) {
    launch(context, "tiled_dynamic_dweight", dweight_kernel<T, along_time.value>, grid_of(tiling),
           p, g, tiling);
  });
}

}  // namespace causal_conv::gpu::dynamic
