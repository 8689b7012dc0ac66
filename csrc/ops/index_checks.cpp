#include "ops/index_checks.h"

#include <unordered_map>

#include "core/tree.h"

namespace causal_conv::ops {
namespace {

void check_range(const char* name, const View& values, int index, int64_t low, int64_t high,
                 std::string_view meaning) {
  const int64_t value = values ? values.integer(index) : low;
  if (value < low || value > high) {
    fail(name, "[", index, "] must be ", value < low ? "at least " : "at most ",
         value < low ? low : high, " (", meaning, "), got ", value);
  }
}

void check_no_clash(const DepthwiseParams& p, const CausalInputs& in) {
  const char* also = p.states.write_slots ? "write_indices and " : "";
  std::unordered_map<int, int> writers;
  const auto expect_sole_user = [&](int slot, int index) {
    const auto writer = writers.find(slot);
    if (writer == writers.end() || writer->second == index) return;
    fail(also, in.conv_state_indices.name,
         " must not let one sequence write a slot that another uses, got slot ", slot,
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

void check_boundaries(const DepthwiseParams& p, const Argument& cu_seqlens) {
  for (int index = 0; index <= p.sequences; ++index) {
    check_range(cu_seqlens.name, p.cu_seqlens, index, index ? p.cu_seqlens.integer(index - 1) : 0,
                p.seqlen, "boundaries are sorted, and lie within the tokens");
  }
}

void check_slots(const DepthwiseParams& p, const CausalInputs& in) {
  const States& states = p.states;
  for (int index = 0; index < p.sequences; ++index) {
    const Sequence s = sequence_at(p, index);
    if (s.kind != Sequence::kInvalid) continue;
    const std::string last_slot = std::string("the last slot of ") + in.conv_state.name;
    check_range(in.conv_state_indices.name, states.read_slots, index, INT64_MIN, states.slots - 1,
                last_slot);
    check_range("write_indices", states.write_slots, index, INT64_MIN, states.slots - 1, last_slot);
    check_range("cache_seqlens", states.ring_counts, index, 0, INT64_MAX, "a count of tokens");
    check_range("rollback", states.rollback, index, 0, states.initial_len - p.history(),
                "from 0 to state_len - history");
    check_range(in.accepted.name, states.accepted, index, 0, states.initial_len - p.history() + 1,
                "from 0 to state_len - history + 1");
    fail("with ", in.accepted.name, ", ", in.conv_state.name, " must have ",
         p.history() - 1 + s.length(), " columns for the ", s.length(), " tokens of sequence ",
         index, ", got shape ", in.conv_state.shape());
  }
  if (states.read_slots || states.write_slots) check_no_clash(p, in);
}

void check_trees(const TreeParams& p, const TreeArguments& tree) {
  for (int index = 0; index < p.chain.sequences; ++index) {
    if (tree_at(p, index).kind != Sequence::kInvalid) continue;
    if (p.windows) {
      check_range(tree.window_rows.name, p.window_rows, index, 0, p.window_count - 1,
                  std::string("a row of ") + tree.windows.name);
    }
    for (int t = 0; t < p.chain.seqlen; ++t) {
      if (node_at(p, index, t).valid) continue;
      if (p.parents) {
        fail(tree.parents.name, "[", index, ", ", t, "] must be -1 or an earlier token, got ",
             p.parents.integer(index, t));
      }
      const int64_t child = p.first_child.integer(index, t);
      const bool child_is_valid = node_from(p, t, -1, child, -1).valid;
      fail(child_is_valid ? tree.next_sibling.name : tree.first_child.name, "[", index, ", ", t,
           "] must be -1 or a later token, got ",
           child_is_valid ? p.next_sibling.integer(index, t) : child);
    }
  }
}

}  // namespace causal_conv::ops
