#include "core/sequence.h"
#include "gpu/device/grid_stride.cuh"
#include "gpu/wide/family.cuh"
#include "gpu/wide/timeline.cuh"

namespace causal_conv::gpu::wide {
namespace {

constexpr int kSpan = Span::kLength;

struct Extents {
  int phases;
  int64_t gap, period;
};

// An MMA adds up the inputs of 16 aligned positions at once, so a token's position modulo 16
// decides how its sum is rounded. On tensor cores, that may depend on neither its row nor its
// address, or a sample would not have the same bits in every batch.
constexpr int kMmaDepth = 16;

Extents extents(const DepthwiseParams& p, Direction direction, bool tensor_cores) {
  const int length = greater(p.seqlen, p.out_len);
  // Backward, each column of an initial state has a gradient, and so needs a position.
  const int columns = direction == Direction::kBackward ? p.states.initial_len : 0;
  const int64_t reach = greater(greater(p.pad_left, p.lead()), columns);
  // Tiles keep to sectors. Long rows can afford gaps that keep them to cache lines.
  const int multiple = length >= 2048 && !p.cu_seqlens && p.dilation == 1 ? 64 : 16;
  // A packed sequence may start anywhere within a span, which takes one more in each gap.
  const int slack = p.cu_seqlens ? kSpan : 0;
  const int row_multiple = tensor_cores && !p.cu_seqlens ? kMmaDepth : kSpan;
  const int64_t gap = round_up(ceil_div(reach, p.dilation), multiple) + slack;
  // The padding before and after packed sequences makes two more.
  const int64_t gaps = p.cu_seqlens ? int64_t{p.sequences} + 2 : 1;
  return {p.states.initial ? p.dilation : lesser(p.dilation, length), gap,
          round_up(ceil_div(int64_t{length}, p.dilation), row_multiple) + gaps * gap};
}

struct Place {
  Sequence sequence;
  int64_t token;
};

CC_DEVICE Place locate(const DepthwiseParams& p, const Timeline& timeline, int phases,
                       int position) {
  const auto [line, offset] = timeline.period.divide(position);
  const int phase = line % phases;
  const auto token = [&](int64_t step) { return phase + step * p.dilation; };
  if (!p.cu_seqlens) return {sequence_at(p, line / phases), token(offset - timeline.gap)};

  // Stretch 0 is the padding before the first sequence. Each lies one gap further than the last.
  const auto boundary = [&](int stretch) {
    if (stretch == 0 || stretch > p.sequences + 1) return stretch == 0 ? 0 : p.seqlen;
    return static_cast<int>(clamp<int64_t>(p.cu_seqlens.integer(stretch - 1), 0, p.seqlen));
  };
  int low = 0, high = p.sequences + 1;  // the last one to start by `offset`
  while (low < high) {
    const int middle = high - (high - low) / 2;
    const int first_step = ceil_div(boundary(middle) - phase, p.dilation);
    if (first_step / kSpan * kSpan + middle * timeline.gap <= offset) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  Sequence s;
  s.begin = boundary(low), s.end = boundary(low + 1), s.index = -1;
  if (low > 0 && low <= p.sequences) s = sequence_at(p, low - 1);
  return {s, token(offset - (low + 1) * timeline.gap + kSpan)};
}

// One thread a word. Taps are in the order in which the direction's kernel meets them.
__global__ void hidden_taps_kernel(CC_PARAM DepthwiseParams p, CC_PARAM Timeline timeline,
                                   int phases, int first_lag, uint32_t* words) {
  for_each_item(int64_t{timeline.positions} * timeline.hidden_words, [&](int64_t i) {
    const Place place = locate(p, timeline, phases, static_cast<int>(i / timeline.hidden_words));
    const int first_tap = static_cast<int>(i % timeline.hidden_words) * 32;
    const auto id = [&](int64_t t) {
      return p.seq_idx.integer(place.sequence.row, clamp<int64_t>(t, 0, p.seqlen - 1));
    };
    // What is absent is loaded as zero, and needs no hiding.
    const auto present = [&](int64_t t) {
      return t < 0 ? static_cast<bool>(p.states.initial) : t < p.seqlen && id(t) >= 0;
    };
    uint32_t word = 0;
    if (present(place.token)) {
      for (int tap = first_tap; tap < lesser(first_tap + 32, p.width); ++tap) {
        const int64_t other = place.token + int64_t{tap - first_lag} * p.dilation;
        if (id(other) != id(place.token) && present(other)) word |= 1u << tap % 32;
      }
    }
    words[i] = word;
  });
}

__global__ void spans_kernel(CC_PARAM DepthwiseParams p, CC_PARAM Timeline timeline, int phases,
                             bool backward, Span* spans, Sequence* sequences) {
  for_each_item(timeline.positions / kSpan, [&](int64_t index) {
    // Each sequence has a gap, so there are more spans than sequences.
    if (sequences && index < p.sequences)
      sequences[index] = sequence_at(p, static_cast<int>(index));
    const int position = static_cast<int>(index) * kSpan;
    const auto [s, first] = locate(p, timeline, phases, position);
    // Only unsorted boundaries lead this far from a row.
    const int token = static_cast<int>(clamp<int64_t>(first, -(3 << 29), 3 << 29));
    Span span{s.row, token, s.index, 0, 0, 0, 0};
    if (s.kind == Sequence::kInvalid) span.flags = Span::kInvalid;
    for (int i = 0; i < kSpan; ++i) {
      const int t = token + i * p.dilation;
      const bool initial = p.states.initial && t < s.begin;
      const bool final = backward && t < s.end && t >= s.end - p.states.final_len;
      if (s.index >= 0 && (initial || final)) span.flags |= Span::kTouchesState;
      for (int word = 0; word < timeline.hidden_words; ++word) {
        if (timeline.hidden(position + i, word)) span.masked |= 1 << i;
      }
      if (t < s.begin || t >= s.end) continue;
      span.tokens |= 1 << i;
      if (token_kind(p, s, t) == Sequence::kLive) span.live |= 1 << i;
    }
    spans[index] = span;
  });
}

}  // namespace

int max_rows(const DepthwiseParams& p) {
  const Extents most = extents(p, Direction::kBackward, true);
  return static_cast<int>(kMaxLength / (most.period + kSpan) / most.phases);
}

Timeline build_timeline(const DepthwiseParams& p, int rows, Direction direction, bool tensor_cores,
                        Context& context) {
  const bool backward = direction == Direction::kBackward;
  const bool tabled = features_of(p) & (kPacking | kSlotIndices | kDilation) || p.states.initial ||
                      (backward && p.states.final_len > 0);
  Timeline timeline;
  auto [phases, gap, period] = extents(p, direction, tensor_cores);
  const bool skewed = is_channel_first(p) && !tabled;
  if (skewed && tensor_cores) {
    timeline.channel_skew = p.dim > 1 ? p.seqlen % kSpan : 0;  // that of a contiguous tensor
  } else if (skewed) {
    timeline.skew = reinterpret_cast<uintptr_t>(p.x.data) / size_of(p.x.dtype) % kSpan;
    timeline.channel_skew = p.x.channel_stride % kSpan;
    period += p.x.batch_stride % kSpan;
  }
  timeline.period = Divisor(period);
  timeline.gap = static_cast<int>(gap);
  timeline.positions = static_cast<int>(period * phases * rows);
  if (!tabled) return timeline;

  if (p.seq_idx) {
    timeline.hidden_words = ceil_div(p.width, 32);
    const int64_t count = int64_t{timeline.positions} * timeline.hidden_words;
    uint32_t* words = context.scratch<uint32_t>(count);
    launch(context, "wide_hidden_taps", hidden_taps_kernel, grid_for_items(count), p, timeline,
           phases, backward ? 0 : p.width - 1, words);
    timeline.hidden_taps = words;
  }
  Span* spans = context.scratch<Span>(timeline.positions / kSpan);
  const bool touches_states = p.states.initial || (backward && p.states.final_len > 0);
  Sequence* sequences = touches_states ? context.scratch<Sequence>(p.sequences) : nullptr;
  launch(context, "wide_timeline", spans_kernel, grid_for_items(timeline.positions / kSpan), p,
         timeline, phases, backward, spans, sequences);
  timeline.spans = spans, timeline.sequences = sequences;
  return timeline;
}

}  // namespace causal_conv::gpu::wide
