#include "ops/index_checks.h"

#include <unordered_map>

#include "core/sequence.h"
#include "ops/argument.h"

namespace causal_conv::ops {
namespace {

void check_range(const char* name, const View& values, int index, int64_t low, int64_t high,
                 const char* meaning) {
  const int64_t value = values ? values.integer(index) : low;
  if (value < low || value > high) {
    fail(name, "[", index, "] must be ", value < low ? "at least " : "at most ",
         value < low ? low : high, " (", meaning, "), got ", value);
  }
}

void check_no_clash(const DepthwiseParams& p) {
  const char* names =
      p.states.write_slots ? "write_indices and conv_state_indices" : "conv_state_indices";
  std::unordered_map<int, int> writers;
  const auto expect_sole_user = [&](int slot, int index) {
    const auto writer = writers.find(slot);
    if (writer == writers.end() || writer->second == index) return;
    fail(names, " must not let one sequence write a slot that another uses, got slot ", slot,
         " for sequences ", writer->second, " and ", index);
  };
  for (int index = 0; index < p.sequences; ++index) {
    const int slot = sequence_at(p, index).write_slot;
    expect_sole_user(slot, index);
    if (slot >= 0) writers[slot] = index;
  }
  for (int index = 0; index < p.sequences; ++index)
    expect_sole_user(sequence_at(p, index).read_slot, index);
}

}  // namespace

void check_boundaries(const DepthwiseParams& p) {
  for (int index = 0; index <= p.sequences; ++index) {
    check_range("cu_seqlens", p.cu_seqlens, index, index ? p.cu_seqlens.integer(index - 1) : 0,
                p.seqlen, "boundaries are sorted, and lie within the tokens");
  }
}

void check_slots(const DepthwiseParams& p) {
  const States& states = p.states;
  for (int index = 0; index < p.sequences; ++index) {
    if (sequence_at(p, index).kind != Sequence::kInvalid) continue;
    const char* last_slot = "the last slot of conv_state";
    check_range("conv_state_indices", states.read_slots, index, INT64_MIN, states.slots - 1,
                last_slot);
    check_range("write_indices", states.write_slots, index, INT64_MIN, states.slots - 1, last_slot);
    check_range("cache_seqlens", states.ring_counts, index, 0, INT64_MAX, "a count of tokens");
    check_range("rollback", states.rollback, index, 0, states.initial_len - p.history(),
                "from 0 to state_len - history");
  }
  if (states.read_slots || states.write_slots) check_no_clash(p);
}

}  // namespace causal_conv::ops
