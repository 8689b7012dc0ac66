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

// A *lead* is what a token knows of its parent: twice that token, or one more than twice an older
// sibling. Calls `offer(token, lead)` for each token that `t` links to. The greatest offer counts.
// Without one a token hangs from the root, whose lead is 0.
template <class Offer>
CC_INLINE void offer_leads(const TreeNode& node, int t, Offer offer) {
  if (node.valid && node.first_child > 0) offer(node.first_child, 2 * t);
  if (node.valid && node.next_sibling > 0) offer(node.next_sibling, 2 * t + 1);
}

// The token that each token of a valid tree follows, or -1 for the state's newest column.
CC_INLINE void find_parents(const TreeParams& p, int row, int* parents) {
  for (int t = 0; t < p.chain.seqlen; ++t) parents[t] = 0;
  for (int t = 0; t < p.chain.seqlen; ++t) {
    const TreeNode node = node_at(p, row, t);
    const int lead = parents[t];
    const int linked = lead % 2 ? greater(parents[lead / 2], 0) : lead / 2;
    parents[t] = p.first_child && t > 0 ? linked : node.parent;
    offer_leads(node, t, [&](int token, int offer) { parents[token] = offer; });
  }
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
