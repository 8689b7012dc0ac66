// The shape of a tree of drafts. Whatever the index tensors hold, the results stay in bounds.
#pragma once

#include "core/sequence.h"
#include "core/tree_params.h"

namespace causal_conv {

// One token's entries in the index tensors. -1 is none.
struct TreeNode {
  int parent, first_child, next_sibling;
  bool valid;  // the parent comes before the token, and its links lead after it
};

// What an absent tensor would hold is not looked at.
CC_INLINE TreeNode node_from(const TreeParams& p, int t, int64_t parent, int64_t first_child,
                             int64_t next_sibling) {
  if (p.parents) return {static_cast<int>(parent), -1, -1, -1 <= parent && parent < t};
  if (!p.first_child) return {t - 1, -1, -1, true};
  // A link to the root is none too: SGLang captures its graphs with links that are all 0.
  const auto leads_on = [&](int64_t link) {
    return link == -1 || link == 0 || (t < link && link < p.chain.seqlen);
  };
  return {-1, static_cast<int>(first_child), static_cast<int>(next_sibling),
          leads_on(first_child) && leads_on(next_sibling)};
}

CC_INLINE TreeNode node_at(const TreeParams& p, int row, int t) {
  const auto read = [&](const View& view) { return view ? view.integer(row, t) : 0; };
  return node_from(p, t, read(p.parents), read(p.first_child), read(p.next_sibling));
}

// The token that `t` follows. Going on from -1, the state's newest column, gives its older ones.
// `node(i)` is the TreeNode of token `i`.
template <class Node>
CC_INLINE int parent_of(const TreeParams& p, int t, Node node) {
  if (t < 0) return t - 1;
  if (!p.first_child) return node(t).parent;
  // Links lead forwards, so one pass backwards meets the older siblings and then their parent.
  for (int eldest = t, other = t - 1; other >= 0; --other) {
    const TreeNode links = node(other);
    if (links.next_sibling == eldest) {
      eldest = other;
    } else if (links.first_child == eldest) {
      return other;
    }
  }
  return t == 0 ? -1 : 0;  // a token that nothing links to hangs from the root
}

CC_INLINE int64_t window_row(const TreeParams& p, int index) {
  return p.window_rows ? p.window_rows.integer(index) : index;
}

// Marks a live sequence invalid if its nodes or its row of windows are.
CC_INLINE Sequence checked_tree(const TreeParams& p, Sequence s, bool nodes_valid, int64_t row) {
  const bool has_row = !p.windows || (0 <= row && row < p.window_count);
  if (s.kind == Sequence::kLive && !(nodes_valid && has_row)) s.kind = Sequence::kInvalid;
  return s;
}

CC_INLINE Sequence tree_at(const TreeParams& p, int index) {
  bool valid = true;
  for (int t = 0; t < p.chain.seqlen; ++t) valid &= node_at(p, index, t).valid;
  return checked_tree(p, sequence_at(p.chain, index), valid, window_row(p, index));
}

CC_INLINE void store_parent(const TreeParams& p, int row, int t, int parent) {
  const View& out = p.parents_out;
  if (out.dtype == DType::kInt32) *out.at<int32_t>(row, 0, t) = greater(parent, 0);
  if (out.dtype == DType::kInt64) *out.at<int64_t>(row, 0, t) = greater(parent, 0);
}

}  // namespace causal_conv
