// The torch op behind `tree_conv1d`.
#include "ops/allocate.h"
#include "ops/torch_context.h"
#include "ops/tree_call.h"

namespace causal_conv::ops {
namespace {

Tensor tree_forward(Tensor x, Tensor conv_state, Tensor weight, OptionalTensor bias,
                    int64_t activation, Tensor parents, OptionalTensor conv_state_indices,
                    OptionalTensor states_out) {
  const CausalInputs in{.x = {"x", x},
                        .weight = {"weight", weight},
                        .bias = {"bias", bias},
                        .activation = activation,
                        .gated = false,
                        .conv_state = {"conv_state", conv_state},
                        .conv_state_indices = {"conv_state_indices", conv_state_indices},
                        .pool_access = Access::kRead};
  if (in.x.rank() != 3) fail("x must have shape (batch, dim, seqlen), got ", in.x.shape());
  CausalCall chain(in);
  const Tensor y = empty_like(in.x);
  chain.params.y = Argument("out", y, Access::kWrite).view(0, 1, 2);
  run_tree(
      in.x, chain,
      {.parents = {"parents", parents}, .windows = {"states_out", states_out, Access::kWrite}});
  return y;
}

void implement_tree(Library& m) { m.impl("tree_forward", TORCH_BOX(&tree_forward)); }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(causal_conv, m) {
  m.def(
      "tree_forward(Tensor x, Tensor conv_state, Tensor weight, Tensor? bias, int activation, "
      "Tensor parents, Tensor? conv_state_indices, Tensor(a!)? states_out) -> Tensor");
}

CC_IMPLEMENT_OPS(implement_tree)

}  // namespace causal_conv::ops
