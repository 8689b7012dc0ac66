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
    check_range(in.accepted.name, states.accepted, index, 1, states.initial_len - p.history() + 1,
                "from 1 to state_len - history + 1");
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
      const auto expect_token = [&](const Argument& given, const View& tokens, int begin, int end,
                                    const char* meaning) {
        const int64_t token = tokens ? tokens.integer(index, t) : -1;
        if (token == -1 || (begin <= token && token < end)) return;
        fail(given.name, "[", index, ", ", t, "] must be -1 or ", meaning, " token, got ", token);
      };
      expect_token(tree.parents, p.parents, 0, t, "an earlier");
      expect_token(tree.first_child, p.first_child, t + 1, p.chain.seqlen, "a later");
      expect_token(tree.next_sibling, p.next_sibling, t + 1, p.chain.seqlen, "a later");
    }
  }
}

}  // namespace causal_conv::ops
