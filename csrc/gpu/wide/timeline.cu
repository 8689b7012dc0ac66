// Lays out the timeline, and fills its tables for the calls that need them.
//
//   octets[i] = the row and token of position 8 * i, and which positions are live
//   states[i] = the slot and columns of those positions in their sequence's states
//
// Grid:    a grid-stride loop over the octets.
// Thread:  finds the sequence of its octet, by binary search where there is `cu_seqlens`.
// Memory:  no shared memory. The tables are scratch, and serve every channel.
// Why:     the search and the index loads are done once, instead of once for each channel.
#include "core/features.h"
#include "gpu/device/grid_stride.cuh"
#include "gpu/wide/tables.cuh"
#include "gpu/wide/tuning.cuh"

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

Extents extents(const DepthwiseParams& p, Direction direction, bool pinned) {
  const int length = greater(p.seqlen, p.out_len);
  // Backward, each column of an initial state has a gradient, and so needs a position.
  const int columns = direction == Direction::kBackward ? p.states.initial_len : 0;
  const int64_t reach = greater(greater(p.pad_left, p.lead()), columns);
  // Gaps of 16 positions keep tiles along time aligned to sectors, and gaps of 64 to cache lines.
  const int multiple = length >= kLongRow && !p.cu_seqlens && p.dilation == 1 ? 64
                       : pinned || is_channel_first(p)                        ? kMmaDepth
                                                                              : kOctet;
  // A packed sequence may end anywhere within an octet, and the next one's state needs its own.
  const int slack = p.cu_seqlens && p.states.initial ? kOctet : 0;
  const int row_multiple = pinned && !p.cu_seqlens ? kMmaDepth : kOctet;
  const int64_t gap = round_up(ceil_div(reach, p.dilation), multiple) + slack;
  // The padding before and after packed sequences takes two more gaps.
  const int64_t gaps = p.cu_seqlens ? int64_t{p.sequences} + 2 : 1;
  return {p.states.initial ? p.dilation : lesser(p.dilation, length), gap,
          round_up(ceil_div(int64_t{length}, p.dilation), row_multiple) + gaps * gap};
}

__global__ void octets_kernel(CC_PARAM DepthwiseParams p, CC_PARAM Timeline timeline,
                              CC_PARAM Tables tables) {
  admit_next_kernel();
  for_each_item(timeline.positions / kOctet, [&](int64_t item) {
    const int index = static_cast<int>(item);
    tables.enter(index, tables.describe(p, locate(p, timeline, index * kOctet)), Octet::kAll);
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

  const int spare = p.seq_idx ? spare_positions(p, timeline) : 0;
  const int octets = (timeline.positions + spare) / kOctet;
  const Tables tables{context.scratch<Octet>(octets),
                      touches_states ? context.scratch<StateOctet>(octets) : nullptr, backward};
  timeline.octets = tables.octets, timeline.states = tables.states;
  if (p.seq_idx) return separate_documents(p, timeline, spare, tables, context);
  launch(context, "wide_timeline", octets_kernel, grid_for_items(octets), p, timeline, tables);
  return timeline;
}

}  // namespace causal_conv::gpu::wide
