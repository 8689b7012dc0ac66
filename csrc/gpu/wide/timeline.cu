// Lays out the timeline, and fills its tables for the calls that need them.
//
//   octets[i]       = the row, token and sequence of position 8 * i, and which positions are live
//   hidden_taps[i]  = a bit for each tap of position i that reads another document of seq_idx
//
// Grid:    a grid-stride loop over the entries of a table.
// Thread:  finds the sequence of its position, by binary search where there is `cu_seqlens`.
// Memory:  no shared memory. The tables are scratch, and serve every channel.
// Why:     the search and the index loads are done once, instead of once for each channel.
#include "core/features.h"
#include "gpu/device/grid_stride.cuh"
#include "gpu/wide/timeline.cuh"

namespace causal_conv::gpu::wide {
namespace {

struct Extents {
  int phases;
  int64_t gap, period;
};

// An MMA adds up the inputs of 16 aligned positions at once, so a token's position modulo 16
// decides how its sum is rounded. On tensor cores, that may depend on neither its row nor its
// address, or a sample would not have the same bits in every batch.
constexpr int kMmaDepth = 16;
constexpr int kLongRow = 2048;

Extents extents(const DepthwiseParams& p, Direction direction, bool pinned) {
  const int length = greater(p.seqlen, p.out_len);
  // Backward, each column of an initial state has a gradient, and so needs a position.
  const int columns = direction == Direction::kBackward ? p.states.initial_len : 0;
  const int64_t reach = greater(greater(p.pad_left, p.lead()), columns);
  // Gaps of 16 positions keep tiles aligned to 32-byte sectors. Long rows can afford gaps that keep
  // them aligned to 128-byte cache lines.
  const int multiple = length >= kLongRow && !p.cu_seqlens && p.dilation == 1 ? 64 : kMmaDepth;
  // A packed sequence may start anywhere within an octet, which takes one more in each gap.
  const int slack = p.cu_seqlens ? kOctet : 0;
  const int row_multiple = pinned && !p.cu_seqlens ? kMmaDepth : kOctet;
  const int64_t gap = round_up(ceil_div(reach, p.dilation), multiple) + slack;
  // The padding before and after packed sequences takes two more gaps.
  const int64_t gaps = p.cu_seqlens ? int64_t{p.sequences} + 2 : 1;
  return {p.states.initial ? p.dilation : lesser(p.dilation, length), gap,
          round_up(ceil_div(int64_t{length}, p.dilation), row_multiple) + gaps * gap};
}

struct SequenceToken {
  Sequence sequence;
  int64_t token;  // in a gap, it lies before the sequence
};

CC_DEVICE SequenceToken locate(const DepthwiseParams& p, const Timeline& timeline, int position) {
  const auto [row_phase, offset] = timeline.period.divide(position);
  const int phase = row_phase % timeline.phases;
  const auto token = [&](int64_t step) { return phase + step * p.dilation; };
  if (!p.cu_seqlens)
    return {sequence_at(p, row_phase / timeline.phases), token(offset - timeline.gap)};

  // The boundaries cut the row into intervals: padding, each sequence, and padding again. Every
  // interval is moved along the timeline by one gap more than the one before it.
  const auto boundary = [&](int interval) {
    if (interval == 0 || interval > p.sequences + 1) return interval == 0 ? 0 : p.seqlen;
    return static_cast<int>(clamp<int64_t>(p.cu_seqlens.integer(interval - 1), 0, p.seqlen));
  };
  int low = 0, high = p.sequences + 1;  // finds the last interval to start by `offset`
  while (low < high) {
    const int middle = high - (high - low) / 2;
    const int first_step = ceil_div(boundary(middle) - phase, p.dilation);
    if (first_step / kOctet * kOctet + middle * timeline.gap <= offset) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  Sequence s;
  s.begin = boundary(low), s.end = boundary(low + 1), s.index = -1;
  if (low > 0 && low <= p.sequences) s = sequence_at(p, low - 1);
  return {s, token(offset - (low + 1) * timeline.gap + kOctet)};
}

// A thread fills a word of 32 taps, in the order in which the direction's kernel meets them.
__global__ void hidden_taps_kernel(CC_PARAM DepthwiseParams p, CC_PARAM Timeline timeline,
                                   int first_lag, uint32_t* words) {
  for_each_item(int64_t{timeline.positions} * timeline.hidden_words, [&](int64_t i) {
    const auto at = locate(p, timeline, static_cast<int>(i / timeline.hidden_words));
    const int first_tap = static_cast<int>(i % timeline.hidden_words) * 32;
    const auto id = [&](int64_t t) {
      return p.seq_idx.integer(at.sequence.row, clamp<int64_t>(t, 0, p.seqlen - 1));
    };
    // What is absent is loaded as zero, and needs no hiding.
    const auto present = [&](int64_t t) {
      return t < 0 ? static_cast<bool>(p.states.initial) : t < p.seqlen && id(t) >= 0;
    };
    uint32_t word = 0;
    if (present(at.token)) {
      for (int tap = first_tap; tap < lesser(first_tap + 32, p.width); ++tap) {
        const int64_t other = at.token + int64_t{tap - first_lag} * p.dilation;
        if (id(other) != id(at.token) && present(other)) word |= 1u << tap % 32;
      }
    }
    words[i] = word;
  });
}

__global__ void octets_kernel(CC_PARAM DepthwiseParams p, CC_PARAM Timeline timeline, bool backward,
                              Octet* octets, Sequence* sequences) {
  for_each_item(timeline.positions / kOctet, [&](int64_t index) {
    // Each sequence has a gap, so there are more octets than sequences.
    if (sequences && index < p.sequences)
      sequences[index] = sequence_at(p, static_cast<int>(index));
    const int position = static_cast<int>(index) * kOctet;
    const auto [s, first] = locate(p, timeline, position);
    // Only unsorted boundaries lead this far from a row. The clamp keeps the sums below in an int.
    const int token = static_cast<int>(clamp<int64_t>(first, -(3 << 29), 3 << 29));
    Octet octet{s.row, token, s.index, 0, 0, 0, 0};
    if (s.kind == Sequence::kInvalid) octet.flags = Octet::kInvalid;
    for (int i = 0; i < kOctet; ++i) {
      const int t = token + i * p.dilation;
      const bool initial = p.states.initial && t < s.begin;
      const bool final = backward && t < s.end && t >= s.end - p.states.final_len;
      if (s.index >= 0 && (initial || final)) octet.flags |= Octet::kTouchesState;
      for (int word = 0; word < timeline.hidden_words; ++word) {
        if (timeline.hidden(position + i, word)) octet.masked |= 1 << i;
      }
      if (t < s.begin || t >= s.end) continue;
      octet.tokens |= 1 << i;
      if (token_kind(p, s, t) == Sequence::kLive) octet.live |= 1 << i;
    }
    octets[index] = octet;
  });
}

}  // namespace

int max_rows(const DepthwiseParams& p) {
  const Extents most = extents(p, Direction::kBackward, true);
  return static_cast<int>(kMaxLength / (most.period + kOctet) / most.phases);
}

Timeline build_timeline(const DepthwiseParams& p, Direction direction, bool tensor_cores,
                        Context& context) {
  const bool backward = direction == Direction::kBackward;
  const bool touches_states = p.states.initial || (backward && p.states.final_len > 0);
  const bool tabled = touches_states || features_of(p) & (kPacking | kSlotIndices | kDilation);
  Timeline timeline;
  const bool pinned = tensor_cores && p.batch_invariant;  // see kMmaDepth
  auto [phases, gap, period] = extents(p, direction, pinned);
  const bool skewed = is_channel_first(p) && !tabled;
  if (skewed && pinned) {
    timeline.channel_skew = p.dim > 1 ? p.seqlen % kOctet : 0;  // that of a contiguous tensor
  } else if (skewed) {
    // FMAs add the taps in one order at any position, so here the shifts can follow the addresses.
    timeline.skew = reinterpret_cast<uintptr_t>(p.x.data) / size_of(p.x.dtype) % kOctet;
    timeline.channel_skew = p.x.channel_stride % kOctet;
    period += p.x.batch_stride % kOctet;
  }
  timeline.period = Divisor(period);
  timeline.phases = phases, timeline.gap = static_cast<int>(gap);
  timeline.positions = static_cast<int>(period * phases * p.batch);
  if (!tabled) return timeline;

  if (p.seq_idx) {
    timeline.hidden_words = ceil_div(p.width, 32);
    const int64_t count = int64_t{timeline.positions} * timeline.hidden_words;
    uint32_t* words = context.scratch<uint32_t>(count);
    launch(context, "wide_hidden_taps", hidden_taps_kernel, grid_for_items(count), p, timeline,
           backward ? 0 : p.width - 1, words);
    timeline.hidden_taps = words;
  }
  Octet* octets = context.scratch<Octet>(timeline.positions / kOctet);
  Sequence* sequences = touches_states ? context.scratch<Sequence>(p.sequences) : nullptr;
  launch(context, "wide_timeline", octets_kernel, grid_for_items(timeline.positions / kOctet), p,
         timeline, backward, octets, sequences);
  timeline.octets = octets, timeline.sequences = sequences;
  return timeline;
}

}  // namespace causal_conv::gpu::wide
