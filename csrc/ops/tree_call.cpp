#include "ops/tree_call.h"

#include "core/backends.h"
#include "ops/index_checks.h"
#include "ops/rearranged.h"
#include "ops/torch_context.h"

namespace causal_conv::ops {
namespace {

// The distinct elements of the windows. A chain's may slide along one row of columns, since the
// tokens that share a column store the same input there.
Rearranged distinct_elements(const TreeArguments& tree) {
  const Argument& windows = tree.windows;
  const bool is_chain = !tree.parents && !tree.first_child;
  if (!windows.data || !is_chain || windows.strides[1] != windows.strides[3]) {
    return Rearranged(windows);
  }
  const int64_t columns = windows.sizes[1] + windows.sizes[3] - 1;
  const int64_t sizes[] = {windows.sizes[0], columns, windows.sizes[2]};
  return Rearranged(windows, sizes, windows.strides.first(3));
}

}  // namespace

void run_tree(const Argument& x, CausalCall& chain, const TreeArguments& tree) {
  TreeParams p;
  p.chain = chain.params;
  const int batch = p.chain.batch, seqlen = p.chain.seqlen;
  const auto per_token = [&](const Argument& values) {
    values.expect_shape({batch, seqlen}, "one value a token");
    values.expect_integer();
    return values.view(0, -1, 1);
  };
  p.parents = per_token(tree.parents);
  p.first_child = per_token(tree.first_child);
  p.next_sibling = per_token(tree.next_sibling);
  p.parents_out = per_token(tree.parents_out);
  for (const Argument* input : {&tree.parents, &tree.first_child, &tree.next_sibling}) {
    chain.note(*input);
  }
  tree.window_rows.expect_integer();
  p.window_rows = chain.per_sequence(tree.window_rows);

  if (const Argument& windows = tree.windows) {
    p.window_count = tree.window_rows && windows.rank() > 0 ? windows.size(0) : batch;
    windows.expect_shape({p.window_count, seqlen, p.chain.dim, p.chain.history()},
                         "the state after each token");
    windows.expect_floating();
    p.windows = windows.view(0, 2, 3);
    p.window_token_stride = windows.view(1, -1, -1).batch_stride;
  }
  const Rearranged written = distinct_elements(tree);
  chain.write(written);
  chain.write(tree.parents_out);
  if (!runs_gpu_kernels(x)) check_trees(p, tree);

  TorchContext context(x);
  CC_RUN(x, tree_forward, p, context);
}

}  // namespace causal_conv::ops
