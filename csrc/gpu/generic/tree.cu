// Convolution over trees of drafts by its definition (core/tree_params.h), for any call.
//
// Grid:    a thread for each channel of each sequence.
// Thread:  takes the tokens in turn, and then advances the slot, which no other thread reads.
// Memory:  SGLang's links are first turned into parents, by a thread for each sequence.
#include "core/depthwise_formula.h"
#include "core/tree.h"
#include "gpu/device/grid_stride.cuh"
#include "gpu/generic/family.cuh"

namespace causal_conv::gpu::generic {
namespace {

__global__ void parents_kernel(CC_PARAM TreeParams tree, CC_PARAM Box box, int* parents) {
  const int64_t length = tree.chain.seqlen;
  box.for_each([&](int row, int, int64_t) { find_parents(tree, row, parents + row * length); });
}

template <class Real>
__global__ void tree_kernel(CC_PARAM TreeParams tree, CC_PARAM Box box, const int* parents) {
  const DepthwiseParams& p = tree.chain;
  const Formula<Math, Real> formula{p};
  box.for_each([&](int index, int c, int64_t) {
    const Sequence s = tree_at(tree, index);
    const auto ancestor = [&](int t, int lag) {
      for (; lag > 0 && t >= 0; --lag)
        t = parents ? parents[int64_t{index} * p.seqlen + t] : node_at(tree, index, t).parent;
      return t - lag;
    };
    for (int t = 0; t < p.seqlen; ++t) {
      if (s.kind != Sequence::kLive) {
        formula.store(p.y, index, c, t, filler(s.kind));
        continue;
      }
      Real z = p.bias ? formula.load(p.bias, 0, c, 0) : 0;
      for (int tap = 0; tap < p.width; ++tap) {
        // As a double, an old column of any dtype reaches the window unchanged.
        const double u = formula.template input<double>(s, c, ancestor(t, p.width - 1 - tap));
        z = Math::fma(formula.weight(c, tap), static_cast<Real>(u), z);
        if (tree.windows && tap > 0)
          store_any<Math>(tree.window(t), window_row(tree, index), c, tap - 1, u);
      }
      formula.store(p.y, index, c, t, formula.finish(s, c, t, z));
      if (tree.parents_out && c == 0) store_parent(tree, index, t, ancestor(t, 1));
    }
    if (s.kind == Sequence::kLive) formula.store_state(s, c);
  });
}

}  // namespace

void forward(const TreeParams& tree, Context& context) {
  const DepthwiseParams& p = tree.chain;
  const Box box{p.batch, p.dim, 1}, rows{p.batch, 1, 1};
  const Grid grid = grid_for_items(box.count());
  int* parents = tree.first_child ? context.scratch<int>(rows.count() * p.seqlen) : nullptr;
  if (parents) launch(context, "generic_parents", parents_kernel, grid, tree, rows, parents);
  dispatch_real(p.x.dtype, [&]<class Real>(Tag<Real>) {
    launch(context, "generic_tree", tree_kernel<Real>, grid, tree, box, parents);
  });
}

}  // namespace causal_conv::gpu::generic
