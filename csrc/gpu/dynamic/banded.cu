// Which dynamic and light filters the banded kernels take, and how their calls are cut into blocks.
#include "gpu/dynamic/banded.cuh"
#include "gpu/dynamic/family.cuh"

namespace causal_conv::gpu::dynamic {
namespace {

// A block takes heads of up to this many channels in all, if that leaves a multiprocessor this
// many blocks.
constexpr int kGroupChannels = 256, kLeastBlocks = 7;
// A narrower head would leave most of a block's channels empty.
constexpr int kLeastChannels = 8;
// With packed sequences of a shorter mean length, a block would take too many of them in turn.
constexpr int kLeastTokens = 4;
// The wide family is the faster one for light filters over shorter packed sequences.
constexpr int kLeastLightTokens = 256;

int64_t count_tiles(const DynamicParams& p) {
  return int64_t{p.batch} * ceil_div(p.seqlen, kTokens);
}

// The tiles before a sequence end at a multiple of 8.
int past_tiles(const DynamicParams& p) { return ceil_div(p.states.initial_len + 7, kTokens); }

Plan make_plan(const DynamicParams& p, const DynamicGrads& g, const Band& band, Context& context) {
  const bool is_past = g.dinitial && band.out.data == g.dinitial.data;
  const int tiles = is_past ? past_tiles(p) : ceil_div(p.seqlen, kTokens);
  const int64_t rows = is_past ? p.sequences : p.batch;
  const int64_t spare = rows * tiles * p.heads / (kLeastBlocks * multiprocessors(context));
  const int most = ceil_div(kGroupChannels, p.channels_per_head);
  const int groups = ceil_div(p.heads, static_cast<int>(clamp<int64_t>(spare, 1, most)));
  const auto tensor = [&](const View& view, int before = 0, int after = 0, bool is_stored = false) {
    Access access = access_of(view, p);
    if (is_past && is_stored && access == Access::kTokenPacks) access = Access::kElements;
    const int shift = access == Access::kTokenPacks ? -before & 7 : 0;
    return Operand{ByteView(view), 0, access, before, after, shift, is_stored};
  };
  const auto filters = [](const TokenFilters& given, bool is_stored = false) {
    View view = given.first_tap;
    const int head_bytes = ByteView(view).channel_bytes;
    view.channel_stride = given.tap_stride;
    return Operand{ByteView(view), head_bytes, Access::kElements, 0, 0, 0, is_stored};
  };
  return {Divisor(groups),
          Divisor(tiles),
          is_past,
          {tensor(band.in, band.back, p.history() - band.back), tensor(band.out, 0, 0, true),
           filters(band.filters), filters(p.weight), tensor(p.x, p.pad_left, p.lead()),
           filters(g.dweight, true)},
          tensor(p.states.initial),
          tensor(g.dfinal)};
}

// Calls `f(Tag<T>, Tag<W>)` with the types of x and of the filters.
template <class F>
void dispatch_types(const DynamicParams& p, F f) {
  const auto with = [&]<class T>(Tag<T> x) {
    p.weight.first_tap.dtype == DType::kFloat ? f(x, Tag<float>{}) : f(x, x);
  };
  p.x.dtype == DType::kHalf ? with(Tag<Half>{}) : with(Tag<BFloat16>{});
}

// `dshared` is the gradient of a filter that all tokens share, or absent.
void launch_backward(const DynamicParams& p, const DynamicGrads& g, const View& dshared,
                     Context& context) {
  const int64_t tiles = count_tiles(p);
  Totals totals{};
  if (g.dbias) totals.bias = totals.bias.allocate(tiles, 0, p.dim, context);
  if (dshared) totals.filter = totals.filter.allocate(tiles, p.width, p.heads, context);
  Band band = backward_band(p, g);
  dispatch_types(p, [&]<class T, class W>(Tag<T>, Tag<W>) {
    const auto start = [&](const char* name, int64_t blocks) {
      const Plan plan = make_plan(p, g, band, context);
      launch(context, name, backward_kernel<T, W>,
             {blocks * plan.groups.value(), kThreads, sizeof(Shared<T>)}, p, g, plan, totals);
    };
    start("banded_dynamic_backward", tiles);
    band.out = g.dinitial;
    if (g.dinitial) start("banded_dynamic_dinitial", int64_t{p.sequences} * past_tiles(p));
  });
  if (g.dbias) totals.bias.reduce({}, g.dbias, 1, context);
  if (dshared) totals.filter.reduce(dshared, {}, 1, context);
}

// A light filter is a dynamic one whose rows and tokens lie no distance apart.
DynamicParams as_dynamic(const DepthwiseParams& p) {
  const View first_tap{p.weight.data, 0, p.weight.channel_stride, 0, p.weight.dtype};
  const TokenFilters weight{first_tap, p.weight.time_stride};
  return {p, {p.filters(), p.channels_per_filter, p.x, p.y, weight, p.bias}};
}

DynamicGrads as_dynamic(const DepthwiseGrads& g) {
  return {g.dy, g.dfinal, g.dx, g.dbias, g.dinitial, {}};
}

}  // namespace

Refusal Banded::refuse(const DynamicParams& p, const DynamicGrads& g) {
  if (const Refusal refusal = refuse_any(p, g)) return refusal;
  if (size_of(p.x.dtype) != 2) return "fp32";
  for (const View* view : {&p.x, &p.y, &g.dy, &g.dx, &p.states.initial, &g.dinitial, &g.dfinal}) {
    if (*view && view->dtype != p.x.dtype) return "states of another dtype than x";
    if (!ByteView::fits(*view)) return "a stride this large";
  }
  if (!ByteView::fits(p.weight.first_tap) || !ByteView::fits(g.dweight.first_tap))
    return "a stride this large";
  if (greater(p.states.initial_len, p.states.final_len) > kMaxReach) return "a state this long";
  const int64_t tiles = greater(count_tiles(p), int64_t{p.sequences} * past_tiles(p));
  const bool fits = tiles <= kMaxGridThreads / kThreads / p.heads;
  return fits ? nullptr : "more tiles than one grid covers";
}

bool Banded::would_lose(const DynamicParams& p, const DynamicGrads&) {
  const bool is_fragmented = p.cu_seqlens && p.seqlen / kLeastTokens < p.sequences;
  return p.channels_per_head < kLeastChannels || is_fragmented;
}

void Banded::forward(const DynamicParams& p, Context& context) {
  const Plan plan = make_plan(p, {}, forward_band(p), context);
  const bool is_short = p.width <= kMaxShortWidth;
  dispatch_types(p, [&]<class T, class W>(Tag<T>, Tag<W>) {
    const int bytes =
        sizeof(Shared<T>) - sizeof(Window<T>) + (is_short ? 0 : BandMatrix<W>::kBytes);
    launch(context, is_short ? "banded_dynamic_short_forward" : "banded_dynamic_forward",
           is_short ? forward_kernel<T, W, true> : forward_kernel<T, W, false>,
           {count_tiles(p) * plan.groups.value(), kThreads, bytes}, p, plan);
  });
}

void Banded::backward(const DynamicParams& p, const DynamicGrads& g, Context& context) {
  launch_backward(p, g, {}, context);
}

Refusal Light::refuse(const DepthwiseParams& p, const DepthwiseGrads& g) {
  if (p.width <= kMaxShortWidth) return "a short filter";
  if (p.out_len != p.seqlen) return "more or fewer outputs than inputs";
  if (p.batch_invariant) return "a call that must have the same bits in any batch";
  return Banded::refuse(as_dynamic(p), as_dynamic(g));
}

// The wide family takes any channels together, and runs short rows one after another.
bool Light::would_lose(const DepthwiseParams& p, const DepthwiseGrads&) {
  if (p.width > kTaps || access_of(p.x, as_dynamic(p)) != Access::kChannelPacks) return true;
  if (4 * p.channels_per_filter < 3 * round_up(p.channels_per_filter, kChannels)) return true;
  if (p.cu_seqlens) return p.seqlen / kLeastLightTokens < p.sequences;
  const int empty_rows = round_up(p.seqlen, kTokens) - p.seqlen;
  return p.seqlen < kWarpTokens || empty_rows > greater(3 * p.width, p.seqlen / 2);
}

void Light::forward(const DepthwiseParams& p, Context& context) {
  Banded::forward(as_dynamic(p), context);
}

void Light::backward(const DepthwiseParams& p, const DepthwiseGrads& g, Context& context) {
  launch_backward(as_dynamic(p), as_dynamic(g), g.dweight, context);
}

}  // namespace causal_conv::gpu::dynamic
