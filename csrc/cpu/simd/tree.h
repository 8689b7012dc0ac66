// Trees of drafts. A token's ancestors are gathered into a tile, which is then filtered like the
// window of one decoded token, and so gives the same bits.
#pragma once

#include "core/tree.h"
#include "cpu/simd/math.h"
#include "cpu/simd/state.h"

namespace causal_conv::cpu::CC_ISA {

// An item is a block of channels of one sequence. `parents` is (sequence, token).
inline void tree_forward(const TreeParams& tree, const int* parents, const Share& share) {
  const DepthwiseParams& p = tree.chain;
  const Workspace workspace{share};
  Real *inputs = workspace.tile(0), *z = workspace.tile(1), *spare = workspace.tile(2);
  Filters filters(p, workspace.filter(0));
  for (int64_t item = share.begin; item < share.end; ++item) {
    const Sequence s = sequence_at(p, static_cast<int>(item / share.plan.blocks));
    const Strip block = block_of(share.plan, p.dim, item);
    if (s.kind != Sequence::kLive) {
      block.clear(z, 1);
      for (int t = 0; t < p.seqlen; ++t) block.store(p.y, s.row, t, 1, z);
      continue;
    }
    filters.load(block);
    for (int t = 0; t < p.seqlen; ++t) {
      for (int tap = p.width - 1, from = t; tap >= 0; --tap) {
        // Loading may spoil what follows it, so each input is loaded apart and then put in place.
        from < 0 ? load_past(p.states, s, block, spare, -from, 1)
                 : block.load(spare, p.x, s.row, from, 1);
        block.map(inputs + block.size(tap), 1, [](Vector u) { return u; }, spare);
        if (tree.windows && tap > 0) {
          const View window = tree.window(t);
          const int row = static_cast<int>(window_row(tree, s.index));
          from < 0 ? copy_column(block, window, row, tap - 1, p.states.initial, s.read_slot,
                                 past_column(p.states, s, -from), spare)
                   : copy_column(block, window, row, tap - 1, p.x, s.row, from, spare);
        }
        from = from < 0 ? from - 1 : parents[int64_t{s.index} * p.seqlen + from];
      }
      filters.apply(block, z, 1, {inputs, 1});
      block.map(z, 1, [&](Vector v) { return activate<Math>(p.activation, Group<1>{v})[0]; }, z);
      block.store(p.y, s.row, t, 1, z);
    }
    store_state(p, s, block, inputs, spare);
  }
}

}  // namespace causal_conv::cpu::CC_ISA
