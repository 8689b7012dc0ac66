// Fills the timeline's tables where there is seq_idx. The timeline is *cut* where a document
// starts, and a gap is put in:
//
//   position of a token = its position without cuts + gap * the cuts up to it
//
// That is wrong if an id comes back within the filter's reach, and the tables have no room for very
// many cuts. Then nothing is cut, and the taps that read another document are masked instead.
//
// Grid:    two launches, each with a warp for each stretch of the uncut timeline. The first finds
//          and counts the cuts, and the second adds up the counts and moves each octet to its
//          place.
// Thread:  takes an octet at a time.
// Memory:  no shared memory. The cuts and counts are scratch.
// Why:     a masked output is summed tap by tap, which is ten to fifty times slower.
#include "gpu/wide/tables.cuh"
#include "gpu/wide/tuning.cuh"

namespace causal_conv::gpu::wide {
namespace {

// Every warp reads the counts of all.
constexpr int kMaxStretches = 1024;
constexpr int kIdReturns = -1;  // in place of a count

struct Cuts {
  int uncut_octets, spare_octets, gap_octets;
  int stretch;    // in octets, and a multiple of kWarp
  uint8_t* bits;  // for each uncut octet, the positions that have a cut before them
  int* counts;    // for each stretch
  Documents* documents;
  uint32_t* hidden_taps;

  // Calls `body(octet)` in every lane, so the last octets may not exist.
  template <class F>
  CC_DEVICE void for_each_octet(F body) const {
    const int begin = blockIdx.x * stretch, end = lesser(begin + stretch, uncut_octets);
#pragma unroll 1
    for (int first = begin; first < end; first += kWarp) body(first + lane_index());
  }
};

int gap_octets(const DepthwiseParams& p) { return ceil_div(p.width - 1, kOctet); }

CC_DEVICE int count_bits(uint32_t bits) {
  int count = 0;
  for (; bits; bits &= bits - 1) ++count;
  return count;
}

// Returns the bits of the octet at `first`, and notes whether a cut would part a document.
template <class Id>
CC_DEVICE uint32_t find_cuts(const DepthwiseParams& p, const SequenceToken& first,
                             bool& id_returns) {
  const Sequence& s = first.sequence;
  // An initial state has the id of the first real token.
  const auto id = [&](int t) {
    return *p.seq_idx.at<Id>(s.row, 0, clamp(t, s.begin, p.seqlen - 1));
  };
  uint32_t changes = 0, cuts = 0;
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    const int t = first.token + i * p.dilation;
    const Id own = id(t), previous = id(t - p.dilation);
    changes |= uint32_t{t < p.seqlen && own >= 0 && own != previous} << i;
  }
#pragma unroll 1
  for (int i = 0; changes >> i; ++i) {
    if (!(changes >> i & 1)) continue;
    const int t = first.token + i * p.dilation;
    const Id own = id(t);
    int nearest_own = p.width, nearest_other = p.width;
#pragma unroll 16
    for (int lag = p.width - 1; lag > 0; --lag) {
      const int source = t - lag * p.dilation;
      const Id other = id(source);
      const bool is_input = source < s.begin ? static_cast<bool>(p.states.initial) : other >= 0;
      nearest_own = is_input && other == own ? lag : nearest_own;
      nearest_other = is_input && other != own ? lag : nearest_other;
    }
    if (nearest_other >= nearest_own) continue;
    cuts |= 1u << i;
    id_returns |= nearest_own < p.width;
  }
  return cuts;
}

__global__ void cuts_kernel(CC_PARAM DepthwiseParams p, CC_PARAM Timeline timeline,
                            CC_PARAM Tables tables, CC_PARAM Cuts cuts) {
  await_prior_kernels();
  admit_next_kernel();
  int count = 0;
  bool id_returns = false;
  cuts.for_each_octet([&](int index) {
    if (index >= cuts.uncut_octets) return;
    const SequenceToken first = locate(p, timeline, index * kOctet);
    const uint32_t bits = p.seq_idx.dtype == DType::kInt32
                              ? find_cuts<int32_t>(p, first, id_returns)
                              : find_cuts<int64_t>(p, first, id_returns);
    cuts.bits[index] = static_cast<uint8_t>(bits);
    count += count_bits(bits);
  });
  count = warp_sum(count), id_returns = in_any_lane(id_returns);
  if (lane_index() == 0) cuts.counts[blockIdx.x] = id_returns ? kIdReturns : count;

  // Whatever the next kernel leaves out is gap.
  for (int index = blockIdx.x * kWarp + lane_index(); index < timeline.positions / kOctet;
       index += gridDim.x * kWarp) {
    tables.enter(index, {}, 0);
  }
}

// Stores the hidden taps of the octet at `position`, in the order in which the direction's kernel
// meets them. Returns the positions that have any.
CC_DEVICE uint32_t hide_taps(const DepthwiseParams& p, const SequenceToken& first, int first_lag,
                             uint32_t* words) {
  const Sequence& s = first.sequence;
  uint32_t masked = 0;
#pragma unroll 1
  for (int i = 0; i < kOctet; ++i) {
    const int t = first.token + i * p.dilation;
    // Nothing need be hidden from a gap or from padding, which is of no document.
    const bool is_input = document_mask(p, s, t, t, 0, 1);
#pragma unroll 1
    for (int tap = 0; tap < p.width; tap += 32) {
      const int source = t + (tap - first_lag) * p.dilation, taps = lesser(p.width - tap, 32);
      const uint32_t all = ~0u >> (32 - taps);
      const uint32_t word = is_input ? all & ~document_mask(p, s, t, source, p.dilation, taps) : 0;
      *words++ = word;
      if (word) masked |= 1u << i;
    }
  }
  return masked;
}

__global__ void documents_kernel(CC_PARAM DepthwiseParams p, CC_PARAM Timeline timeline,
                                 CC_PARAM Tables tables, CC_PARAM Cuts cuts) {
  await_prior_kernels();
  admit_next_kernel();

  // ---- Add up the cuts, and decide whether to make them ----
  int before = 0, total = 0;
  bool id_returns = false;
  for (unsigned stretch = lane_index(); stretch < gridDim.x; stretch += kWarp) {
    const int count = cuts.counts[stretch];
    id_returns |= count == kIdReturns;
    total += count, before += stretch < blockIdx.x ? count : 0;
  }
  before = warp_sum(before), total = warp_sum(total);
  const bool masks = in_any_lane(id_returns) || total > cuts.spare_octets / cuts.gap_octets;
  if (masks) before = total = 0;
  if (blockIdx.x == 0 && lane_index() == 0)
    *cuts.documents = {(cuts.uncut_octets + total * cuts.gap_octets) * kOctet, masks};

  // ---- Enter each octet, in as many pieces as its cuts leave ----
  cuts.for_each_octet([&](int index) {
    const bool exists = index < cuts.uncut_octets;
    uint32_t bits = exists && !masks ? cuts.bits[index] : 0;
    int so_far = count_bits(bits);
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const int other = shuffle(so_far, (lane_index() + kWarp - distance) % kWarp);
      if (lane_index() >= distance) so_far += other;
    }
    int place = index + (before + so_far - count_bits(bits)) * cuts.gap_octets;
    before += shuffle(so_far, kWarp - 1);
    if (!exists) return;

    const SequenceToken first = locate(p, timeline, index * kOctet);
    Tables::Entry entry = tables.describe(p, first);
    if (masks) {
      uint32_t* words = cuts.hidden_taps + int64_t{index} * kOctet * timeline.hidden_words;
      entry.octet.masked = hide_taps(p, first, tables.backward ? 0 : p.width - 1, words);
    }
#pragma unroll 1
    for (uint32_t left = Octet::kAll; left; bits &= bits - 1, place += cuts.gap_octets) {
      const uint32_t piece = left & ((bits & (0 - bits)) - 1);
      tables.enter(place, entry, piece);
      left &= ~piece;
    }
  });
}

}  // namespace

int spare_positions(const DepthwiseParams& p, const Timeline& timeline) {
  const int growth = lesser(gap_octets(p) * kOctet, kMaxGrowth - 1);
  const int64_t spare = int64_t{timeline.positions} * growth;
  return static_cast<int>(lesser<int64_t>(spare, kMaxLength - timeline.positions));
}

Timeline separate_documents(const DepthwiseParams& p, Timeline timeline, int spare,
                            const Tables& tables, Context& context) {
  const int octets = timeline.positions / kOctet;
  const int stretch = round_up(ceil_div(octets, kMaxStretches), kWarp);
  const Grid grid{ceil_div(octets, greater(stretch, 1)), kWarp};
  timeline.hidden_words = ceil_div(p.width, 32);
  const Cuts cuts{octets,
                  spare / kOctet,
                  gap_octets(p),
                  stretch,
                  context.scratch<uint8_t>(octets),
                  context.scratch<int>(grid.blocks),
                  context.scratch<Documents>(1),
                  context.scratch<uint32_t>(int64_t{timeline.positions} * timeline.hidden_words)};
  timeline.positions += spare, timeline.spare = spare;
  timeline.documents = cuts.documents, timeline.hidden_taps = cuts.hidden_taps;
  launch(context, "wide_cuts", cuts_kernel, grid, p, timeline, tables, cuts);
  launch(context, "wide_documents", documents_kernel, grid, p, timeline, tables, cuts);
  return timeline;
}

}  // namespace causal_conv::gpu::wide
