// Dynamic convolution on tensor cores. The channels of a head share one banded matrix, so
//
//   y = band @ x,    dx = band^T @ dy,    dweight = the band of dy @ x^T
//
// Grid:    a block for each 64 tokens of a head. It takes their sequences one after another.
// Block:   stages the *window* of tokens that 32 taps reach, 64 channels at a time.
// Warp:    has 16 tokens, whose band is 16 x 48, and gathers that from wherever the filters lie.
// Why:     without tensor cores, 31 taps take three times as long as the memory does.
#include "gpu/device/partial_sums.cuh"
#include "gpu/dynamic/family.cuh"
#include "gpu/dynamic/products.cuh"

namespace causal_conv::gpu::dynamic {
namespace {

// Blocks that share a multiprocessor, which caps the registers.
[[maybe_unused]] constexpr int kResidentBlocks = 4;
// A narrower head would leave most of a block's channels empty.
constexpr int kLeastChannels = 8;
// With packed sequences of a shorter mean length, a block would take too many of them in turn.
constexpr int kLeastTokens = 4;

// The inputs that the final state keeps get its gradient too, which passes through the own tile.
template <class Product, class T>
CC_DEVICE void add_final_gradient(const Run<T>& run, Product& product, const View& dfinal, int c) {
  const int column_0 = run.s.end - run.p.states.final_len;  // as a token
  if (run.tokens.end <= column_0 || run.s.kind != Sequence::kLive) return;
  const Range kept{greater(run.tokens.begin, column_0), lesser(run.tokens.end, run.s.end)};
  run.shared.own.overlay(Region<T>(dfinal, run.s.index, run.channel(c), run.channels_from(c),
                                   run.origin - column_0, kept - column_0),
                         run.plan.states);
  const View& ids = run.p.seq_idx;
  const int64_t last_id = ids ? ids.integer(run.s.row, greater(run.s.end - 1, 0)) : 0;
  await_tiles();
  product.update([&]<int N>(const Floats<N>& sums, int r, int channel) CC_INLINE_LAMBDA {
    const bool is_kept = kept.holds(run.origin + r) && (!ids || run.shared.own_ids[r] == last_id);
    return sums + keep_if(is_kept, Pack<T, N>::load(run.shared.own.at(r, channel)).widen());
  });
}

// Rounds the results into the block's own tile.
template <class Product, class T>
CC_DEVICE void put(const Run<T>& run, Product& product) {
  if (!run.transposed && run.p.bias) {
    product.update([&]<int N>(const Floats<N>& sums, int, int c) {
      return sums + Pack<float, N>::load(run.shared.bias + c).widen();
    });
  }
  if (run.p.seq_idx || run.s.kind != Sequence::kLive)
    product.update([&](const auto& sums, int r, int) { return keep_if(run.is_live(r), sums); });
  product.update([&]<int N>(const Floats<N>& sums, int r, int c) {
    Pack<T, N>::narrow(sums).store(run.shared.own.at(r, c));
    return sums;
  });
}

// Returns whether a NaN or an Inf may have spread beyond its windows, by the zeros around the band.
template <class Product, class T>
CC_DEVICE bool multiply_into_tile(const Run<T>& run, const View& dfinal, int c, bool screens) {
  const Band& band = run.plan.band;
  Product product;
#pragma unroll 1
  for (int tap = 0; tap < run.p.width; tap += kTaps) {
    const int back = band.back - tap, taps = run.taps_from(tap);
    product.load_taps(run, tap);
    __syncthreads();
    run.template stage<Product::kWindow>(band.in, run.plan.in, !run.transposed, c, back, taps);
    if (screens) {
      run.shared.window.template screen<Product::kWindow>();
      __syncthreads();
    }
    if (run.has_warp()) product.multiply(run, run.shift(run.plan.in, back), taps);
  }
  const bool may_have_spread = product.may_have_spread(run);
  if (run.transposed && dfinal) add_final_gradient(run, product, dfinal, c);
  put(run, product);
  return __syncthreads_or(may_have_spread);
}

// Gives what was screened back to the results that do read it. No other result changes a bit.
template <class T>
CC_DEVICE void restore_screened(const Run<T>& run, const DynamicGrads& g, int first) {
#pragma unroll 1
  for (int i = Thread{}.index; i < kTokens * kChannels; i += kThreads) {
    const int r = i / kChannels, c = i % kChannels;
    if (!run.holds(r) || c >= run.channels_from(first)) continue;
    const float exact = by_definition(run.p, g, run.s, run.channel(first + c), run.origin + r);
    if (!is_finite(exact)) *run.shared.own.at(r, c) = Math::narrow<T>(exact);
  }
  __syncthreads();
}

template <class Product, class T>
CC_DEVICE void apply_band(const Run<T>& run, const DynamicGrads& g) {
#pragma unroll 1
  for (int c = 0; c < run.p.channels_per_head; c += kChannels) {
    bool screens = false;
#pragma unroll 1
    while (multiply_into_tile<Product>(run, g.dfinal, c, screens) && !screens) screens = true;
    if (screens) restore_screened(run, g, c);
    run.shared.own.store(run.own_part(run.plan.band.out, c), run.plan.out);
  }
}

// sums[step] += dy @ x^T over the staged channels, for a warp's tokens and 8 rows of the window.
template <class T>
CC_DEVICE void correlate(const Run<T>& run, FragmentC (&sums)[kSteps], int shift, int taps,
                         int channels) {
  const Thread me;
  const unsigned lane = me.lane();
  const T* gradients = run.shared.own.at(me.warp_row() + lane % 16, lane / 16 * 8);
  const T* inputs =
      run.shared.window.at(shift + me.warp_row() + lane / 16 * 8 + lane % 8, lane / 8 % 2 * 8);
#pragma unroll
  for (int c = 0; c < kChannels; c += 16) {
    if (c >= channels) break;
    const FragmentA dy = load_matrices<4>(gradients + c);
#pragma unroll
    for (int step = 0; step < kSteps; step += 2) {
      if (8 * step >= kWarpTokens + taps - 1) break;
      const auto x = load_matrices<4>(inputs + run.shared.window.offset(8 * step) + c);
      mma<T>(sums[step], dy, {{x.words[0], x.words[1]}});
      mma<T>(sums[step + 1], dy, {{x.words[2], x.words[3]}});
    }
  }
}

// The band of `sums` passes through the warp's own rows, so that neighbours store neighbours.
template <class W, class T>
CC_DEVICE void store_filters(const Run<T>& run, const FragmentC (&sums)[kSteps],
                             const TokenFilters& to, int tap) {
  const Thread me;
  const auto filter = [&](int r) { return reinterpret_cast<float*>(run.shared.own.at(r)); };
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int i = 0; i < Thread::kEntries; ++i) {
      const unsigned j = me.tap(i);
      if (j < kTaps) filter(me.band_row(half))[j] = sums[i / 2 + half][2 * half + i % 2];
    }
  }
  sync_warp();
  const int taps = run.taps_from(tap), tap_bits = ceil_log2(taps);
  const bool along_taps = to.tap_stride == 1;
  const W* first = element<W>(to.first_tap, run.s.row, run.head, run.origin);
#pragma unroll 4
  for (int i = me.lane(); i < kWarpTokens << tap_bits; i += kWarp) {
    const int r = me.warp_row() + (along_taps ? i >> tap_bits : i % kWarpTokens);
    const int j = along_taps ? i & ((1 << tap_bits) - 1) : i / kWarpTokens;
    const bool counts = run.is_live(r) && !(run.p.seq_idx && run.hides(r, j));
    char* token = offset_by(first, r, bytes<W>(to.first_tap.time_stride));
    Pack<W, 1>::narrow({counts ? filter(r)[j] : 0})
        .store_if(run.holds(r) && j < taps, offset_by(token, tap + j, bytes<W>(to.tap_stride)));
  }
}

// Adds up the staged rows of dy. Four threads share two channels, and a block has its own part.
template <class T>
CC_DEVICE void add_bias_gradient(const Run<T>& run, const PartialSums<float>& sums, int part,
                                 int first_channel) {
  const Thread me;
  const int quarter = me.index % 4, c = me.index / 4 * 2;
  Floats<2> sum{};
#pragma unroll 4
  for (int r = quarter; r < kTokens; r += 4)
    sum = sum + keep_if(run.is_live(r), Pack<T, 2>::load(run.shared.own.at(r, c)).widen());
#pragma unroll
  for (int apart = 1; apart < 4; apart *= 2)
    sum = sum + Floats<2>{{shuffle_xor(sum[0], apart), shuffle_xor(sum[1], apart)}};
  if (quarter >= 2 || c + quarter >= run.channels_from(first_channel)) return;
  float& total = sums.at(part, 0, run.channel(first_channel + c + quarter));
  total = (run.tokens.begin == run.origin ? 0 : total) + (quarter ? sum[1] : sum[0]);
}

template <class W, class T>
CC_DEVICE void filter_gradients(const Run<T>& run, const DynamicGrads& g,
                                const PartialSums<float>& bias_sums) {
  const DynamicParams& p = run.p;
  const Plan& plan = run.plan;
#pragma unroll 1
  for (int tap = 0; tap < p.width; tap += kTaps) {
    const int back = p.pad_left - tap, taps = run.taps_from(tap);
    FragmentC sums[kSteps] = {};
#pragma unroll 1
    for (int c = 0; c < p.channels_per_head; c += kChannels) {
      __syncthreads();
      run.shared.own.load(run.own_part(g.dy, c), plan.in);
      run.stage(p.x, plan.x, true, c, back, taps);
      if (run.has_warp()) correlate(run, sums, run.shift(plan.x, back), taps, run.channels_from(c));
      if (g.dbias && tap == 0)
        add_bias_gradient(run, bias_sums, plan.heads.divide(blockIdx.x).quotient, c);
    }
    __syncthreads();
    if (run.has_warp()) store_filters<W>(run, sums, g.dweight, tap);
  }
}

template <class T, class Product>
__global__ void CC_BOUNDS(kThreads, kResidentBlocks)
    forward_kernel(CC_PARAM DynamicParams p, CC_PARAM Plan plan) {
  if constexpr (CC_MMA) {
    for_each_run<T>(p, plan, false,
                    [](const Run<T>& run) CC_INLINE_LAMBDA { apply_band<Product>(run, {}); });
  }
}

template <class T, class W>
__global__ void CC_BOUNDS(kThreads, kResidentBlocks)
    backward_kernel(CC_PARAM DynamicParams p, CC_PARAM DynamicGrads g, CC_PARAM Plan plan,
                    CC_PARAM PartialSums<float> bias_sums) {
  if constexpr (CC_MMA) {
    for_each_run<T>(p, plan, true, [&](const Run<T>& run) CC_INLINE_LAMBDA {
      apply_band<TensorProduct<T, W>>(run, g);
      filter_gradients<W>(run, g, bias_sums);
    });
  }
}

int64_t count_tiles(const DynamicParams& p) {
  return int64_t{p.batch} * ceil_div(p.seqlen, kTokens);
}

Plan make_plan(const DynamicParams& p, const Band& band, const View& dfinal = {}) {
  const auto access = [&](const View& view) { return access_of(view, p); };
  const bool has_packs =
      access(p.states.initial) == Access::kChannelPacks && access(dfinal) == Access::kChannelPacks;
  return {Divisor(p.heads),
          Divisor(ceil_div(p.seqlen, kTokens)),
          band,
          access(band.in),
          access(band.out),
          access(p.x),
          has_packs ? Access::kChannelPacks : Access::kElements};
}

// Calls `f(Tag<T>, Tag<W>, grid)` with the types of x and of the filters.
template <class F>
void dispatch_types(const DynamicParams& p, F f) {
  const auto with = [&]<class T>(Tag<T> x) {
    const Grid grid{count_tiles(p) * p.heads, kThreads, sizeof(Shared<T>)};
    p.weight.first_tap.dtype == DType::kFloat ? f(x, Tag<float>{}, grid) : f(x, x, grid);
  };
  p.x.dtype == DType::kHalf ? with(Tag<Half>{}) : with(Tag<BFloat16>{});
}

}  // namespace

Refusal Banded::refuse(const DynamicParams& p, const DynamicGrads& g) {
  if (const Refusal refusal = refuse_any(p, g)) return refusal;
  if (size_of(p.x.dtype) != 2) return "fp32";
  for (const View* view : {&p.x, &p.y, &g.dy, &g.dx, &p.states.initial, &g.dfinal}) {
    if (*view && view->dtype != p.x.dtype) return "states of another dtype than x";
    if (!ByteView::fits(*view)) return "a stride this large";
  }
  if (greater(p.states.initial_len, p.states.final_len) > kMaxReach) return "a state this long";
  const bool fits = count_tiles(p) <= kMaxGridThreads / kThreads / p.heads;
  return fits ? nullptr : "more tiles than one grid covers";
}

bool Banded::would_lose(const DynamicParams& p, const DynamicGrads&) {
  const bool is_fragmented = p.cu_seqlens && p.seqlen / kLeastTokens < p.sequences;
  return p.channels_per_head < kLeastChannels || is_fragmented;
}

void Banded::forward(const DynamicParams& p, Context& context) {
  dispatch_types(p, [&]<class T, class W>(Tag<T>, Tag<W>, Grid grid) {
    const bool is_short = p.width <= kMaxShortWidth;
    launch(
        context, is_short ? "banded_dynamic_short_forward" : "banded_dynamic_forward",
        is_short ? forward_kernel<T, ShortProduct<T, W>> : forward_kernel<T, TensorProduct<T, W>>,
        grid, p, make_plan(p, forward_band(p)));
  });
}

void Banded::backward(const DynamicParams& p, const DynamicGrads& g, Context& context) {
  PartialSums<float> sums{};
  if (g.dbias) sums = PartialSums<float>::allocate(count_tiles(p), 0, p.dim, context);
  dispatch_types(p, [&]<class T, class W>(Tag<T>, Tag<W>, Grid grid) {
    launch(context, "banded_dynamic_backward", backward_kernel<T, W>, grid, p, g,
           make_plan(p, backward_band(p, g), g.dfinal), sums);
  });
  if (g.dbias) sums.reduce({}, g.dbias, 1, context);
}

}  // namespace causal_conv::gpu::dynamic
