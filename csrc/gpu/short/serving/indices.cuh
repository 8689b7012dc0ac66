// Loads from index tensors that do not wait for each other. A small call spends its time on round
// trips to memory, and `View::integer` would make one for each tensor in turn.
#pragma once

#include "core/sequence.h"
#include "gpu/device/platform.cuh"

namespace causal_conv::gpu::short_filter {

// An index tensor of any integer dtype. An absent one gives 0.
struct IndexTensor {
  // An entry on its way from memory.
  struct Entry {
    uint32_t words[2];
    bool is_int64;

    CC_DEVICE int64_t get() const {
      return is_int64 ? bit_cast<int64_t>(words) : static_cast<int32_t>(words[0]);
    }
  };

  const char* data;
  int bytes, row_bytes, token_bytes;

  static bool fit(const auto&... views) {
    return ((greater(views.batch_stride, views.time_stride) <= kMaxStride / 2) && ...);
  }

  // Row 0 is the view's row `first`.
  static IndexTensor of(const View& view, int first = 0) {
    const int bytes = view ? size_of(view.dtype) : 0;
    return {static_cast<const char*>(view.data) + first * view.batch_stride * bytes, bytes,
            static_cast<int>(view.batch_stride * bytes),
            static_cast<int>(view.time_stride * bytes)};
  }

  CC_DEVICE Entry load(int row, int t = 0) const {
    const char* address = offset_by(t ? offset_by(data, t, token_bytes) : data, row, row_bytes);
    Entry entry{{}, bytes == 8};
    load_global_if<1>(bytes == 1, address, entry.words);
    load_global_if<4>(bytes >= 4, address, entry.words);
    load_global_if<4>(bytes == 8, address + 4, entry.words + 1);
    return entry;
  }
};

// Finds a token's sequence in `cu_seqlens`. In each round every lane tests one boundary.
struct SequenceSearch {
  IndexTensor boundaries;
  int first_span = 1;  // a power of 32

  explicit SequenceSearch(const DepthwiseParams& p) : boundaries(IndexTensor::of(p.cu_seqlens)) {
    while (int64_t{first_span} * kWarp < p.sequences) first_span *= kWarp;
  }

  // The last sequence that starts by token `t`. The whole warp must call it.
  CC_DEVICE int find(const DepthwiseParams& p, int t) const {
    int low = 0;
#pragma unroll 1
    for (int span = first_span; span > 0; span /= kWarp) {
      const int probe = low + lane_index() * span;
      // A sound boundary fits its low word. Other values only lead to the wrong sequence.
      uint32_t begin = ~0u;
      load_global_if<4>(probe > low && probe < p.sequences,
                        offset_by(boundaries.data, probe, boundaries.row_bytes), &begin);
      low += span * count_lanes(begin <= static_cast<uint32_t>(t));
      low = lesser(low, p.sequences - 1);
    }
    return low;
  }
};

// The tensors that have a value for each sequence. A warp works on one sequence, so each lane loads
// from one tensor, and shuffles hand the values round.
struct SequenceTensors {
  // `kFirst` and `kLast` are the outermost boundaries, the same for every sequence.
  enum Name { kBegin, kEnd, kReadSlot, kWriteSlot, kHasInitial, kOffset, kFirst, kLast, kCount };

  class Values {
   public:
    CC_DEVICE Values(const States& states, const IndexTensor::Entry& entry)
        : own_(narrow_index(entry.get(), lane_index() == kOffset ? ring_length(states) : 0)) {}

    CC_DEVICE int operator[](Name name) const { return shuffle(own_, name); }

    CC_DEVICE SequenceIndices sequence() const {
      const Values& of = *this;
      return {of[kBegin], of[kEnd], of[kReadSlot], of[kWriteSlot], of[kHasInitial], of[kOffset]};
    }

   private:
    int own_;
  };

  IndexTensor tensors[kCount];

  static bool fit(const DepthwiseParams& p) {
    return IndexTensor::fit(p.cu_seqlens, p.states.read_slots, p.states.write_slots,
                            p.states.has_initial, offsets_of(p.states));
  }

  explicit SequenceTensors(const DepthwiseParams& p)
      : tensors{IndexTensor::of(p.cu_seqlens),         IndexTensor::of(p.cu_seqlens, 1),
                IndexTensor::of(p.states.read_slots),  IndexTensor::of(p.states.write_slots),
                IndexTensor::of(p.states.has_initial), IndexTensor::of(offsets_of(p.states)),
                IndexTensor::of(p.cu_seqlens),         IndexTensor::of(p.cu_seqlens, p.sequences)} {
    tensors[kFirst].row_bytes = tensors[kLast].row_bytes = 0;
  }

  CC_DEVICE IndexTensor own_tensor() const { return tensors[lane_index() % kCount]; }
};

}  // namespace causal_conv::gpu::short_filter
