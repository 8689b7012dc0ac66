// The torch ops behind the split functions. In `l2norm`, 0 stands for a part without a norm.

#include <cfloat>

#include "core/backends.h"
#include "ops/allocate.h"
#include "ops/causal_tensors.h"
#include "ops/torch_context.h"

namespace causal_conv::ops {
namespace {

using torch::headeronly::ScalarType;
using Counts = std::vector<int64_t>;
// Placeholders follow the last part, since torch.compile takes no list from an op that writes.
using Parts = std::tuple<Tensor, Tensor, Tensor, Tensor>;

// The parts have no outputs yet.
SplitParams split_into_parts(const DepthwiseParams& conv, Sizes sizes, Sizes l2norm, double eps) {
  int64_t total = 0;
  for (const int64_t size : sizes) total += size > 0 && size <= conv.dim ? size : conv.dim + 1LL;
  if (sizes.empty() || sizes.size() > kMaxParts || total != conv.dim) {
    fail("sizes must be 1 to ", kMaxParts,
         " positive channel counts that add up to dim = ", conv.dim, ", got ", describe(sizes));
  }
  if (l2norm.size() != sizes.size()) {
    fail("l2norm must have an entry for each of the ", sizes.size(), " parts, got ", l2norm.size());
  }
  // With less, a head of zeros would come out as NaN, and so would a padding token.
  if (!(eps >= FLT_MIN && eps <= FLT_MAX)) {
    fail("eps must be a positive number in the normal range of float32, got ", eps);
  }
  SplitParams p{.conv = conv, .parts = static_cast<int>(sizes.size()), .part = {}, .eps = eps};
  for (int i = 0, first = 0; i < p.parts; first += p.part[i++].size) {
    if (l2norm[i] < 0 || (l2norm[i] > 0 && sizes[i] % l2norm[i] != 0)) {
      fail("l2norm[", i, "] must be None or a head size that divides sizes[", i, "] = ", sizes[i],
           ", got ", l2norm[i]);
    }
    p.part[i] = {first, static_cast<int>(sizes[i]), static_cast<int>(l2norm[i]), {}};
  }
  return p;
}

// Allocates the parts, and computes them.
Parts run_split(const Argument& x, SplitParams p) {
  const auto allocate = [&](int i) {
    if (i >= p.parts) return empty_placeholder(x);
    const int64_t size = p.part[i].size, sizes[] = {p.conv.batch, size, p.conv.seqlen};
    const int64_t strides[] = {greater(p.conv.seqlen, 1) * size, 1, size};
    const size_t rank = x.rank();
    Tensor part = empty_strided(x, {sizes, rank}, {strides, rank}, x.torch_dtype);
    p.part[i].y = Argument("a part", part, Access::kWrite).view(0, 1, 2);
    return part;
  };
  Parts parts{allocate(0), allocate(1), allocate(2), allocate(3)};
  TorchContext context(x);
  context.skip_padding(p.conv);
  CC_RUN(x, split_forward, p, context);
  return parts;
}

// Returns the parts, and then final states of `final_len` columns: `history` or more, or 0.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> forward_in_parts(
    Tensor x, Tensor weight, OptionalTensor bias, OptionalTensor initial_states,
    OptionalTensor seq_idx, OptionalTensor cu_seqlens, int64_t dilation, int64_t activation,
    Counts sizes, Counts l2norm, double eps, int64_t final_len,
    std::optional<ScalarType> final_dtype) {
  const auto in = sequence_inputs(x, weight, bias, initial_states, {}, seq_idx, cu_seqlens,
                                  dilation, activation, /*gated=*/false);
  CausalCall call(in);
  const Tensor final_states = call.allocate_final_states(final_len, final_dtype);
  return std::tuple_cat(run_split(in.x, split_into_parts(call.params, sizes, l2norm, eps)),
                        std::tuple(final_states));
}

Parts forward_in_parts_into(Tensor x, Tensor weight, OptionalTensor bias,
                            OptionalTensor initial_states, OptionalTensor seq_idx,
                            OptionalTensor cu_seqlens, int64_t dilation, int64_t activation,
                            Counts sizes, Counts l2norm, double eps, Tensor final_states_out) {
  const auto in = sequence_inputs(x, weight, bias, initial_states, {}, seq_idx, cu_seqlens,
                                  dilation, activation, /*gated=*/false);
  CausalCall call(in);
  const Argument final_states("final_states_out", final_states_out, Access::kWrite);
  call.set_final_states(final_states);
  return run_split(in.x, split_into_parts(call.params, sizes, l2norm, eps));
}

// Returns dx, dweight, dbias and dinitial_states.
std::tuple<Tensor, Tensor, Tensor, Tensor> backward_in_parts(
    OptionalTensor dpart0, OptionalTensor dpart1, OptionalTensor dpart2, OptionalTensor dpart3,
    OptionalTensor dfinal_states, Tensor x, Tensor weight, OptionalTensor bias,
    OptionalTensor initial_states, OptionalTensor seq_idx, OptionalTensor cu_seqlens,
    int64_t dilation, int64_t activation, Counts sizes, Counts l2norm, double eps) {
  const auto in = sequence_inputs(x, weight, bias, initial_states, {}, seq_idx, cu_seqlens,
                                  dilation, activation, /*gated=*/false);
  CausalCall call(in);
  const Argument dfinal("dfinal_states", dfinal_states);
  SplitGrads g;
  g.conv.dfinal = call.read_final_gradient(dfinal);
  SplitParams p = split_into_parts(call.params, sizes, l2norm, eps);

  TorchContext context(in.x);
  const OptionalTensor* dparts[kMaxParts] = {&dpart0, &dpart1, &dpart2, &dpart3};
  for (int i = 0; i < p.parts; ++i) {
    const Argument incoming("the gradient of a part", *dparts[i]);
    if (!incoming) continue;
    incoming.expect_shape({p.conv.batch, p.part[i].size, p.conv.seqlen}, "that of the part");
    incoming.expect_dtype_of(in.x);
    incoming.expect_device_of(in.x);
    // The GPU's kernels read channels-last, whatever the layout of x.
    g.dy[i] = incoming.view(0, 1, 2);
    if (!runs_gpu_kernels(in.x) || g.dy[i].channel_stride != 1)
      g.dy[i] = context.in_layout_of(in.x, **dparts[i]);
  }

  const Tensor dx = empty_like(in.x);
  g.conv.dx = Argument("dx", dx, Access::kWrite).view(0, 1, 2);
  const auto others = empty_gradients(in, g.conv);
  context.skip_padding(p.conv);
  CC_RUN(in.x, split_backward, p, g, context);
  return std::tuple_cat(std::tuple(dx), others);
}

// A plain decode step. Each argument that it lacks saves host time, which is what decoding costs.
Parts decode_in_parts(Tensor x, Tensor conv_state, Tensor weight, OptionalTensor bias,
                      int64_t activation, Counts sizes, Counts l2norm, double eps) {
  const CausalInputs in{.x = {"x", x},
                        .weight = {"weight", weight},
                        .bias = {"bias", bias},
                        .activation = activation,
                        .gated = false,
                        .conv_state = {"conv_state", conv_state, Access::kWrite}};
  return run_split(in.x, split_into_parts(CausalCall(in).params, sizes, l2norm, eps));
}

Parts update_in_parts(Tensor x, Tensor conv_state, Tensor weight, OptionalTensor bias,
                      int64_t activation, Counts sizes, Counts l2norm, double eps,
                      OptionalTensor cache_seqlens, OptionalTensor conv_state_indices,
                      OptionalTensor cu_seqlens, OptionalTensor has_initial_state,
                      OptionalTensor write_indices, OptionalTensor rollback, int64_t dilation) {
  const CausalInputs in{.x = {"x", x},
                        .weight = {"weight", weight},
                        .bias = {"bias", bias},
                        .activation = activation,
                        .gated = false,
                        .dilation = dilation,
                        .cu_seqlens = {"cu_seqlens", cu_seqlens},
                        .conv_state = {"conv_state", conv_state, Access::kWrite},
                        .conv_state_indices = {"conv_state_indices", conv_state_indices},
                        .write_indices = {"write_indices", write_indices},
                        .has_initial_state = {"has_initial_state", has_initial_state},
                        .rollback = {"rollback", rollback},
                        .cache_seqlens = {"cache_seqlens", cache_seqlens}};
  return run_split(in.x, split_into_parts(CausalCall(in).params, sizes, l2norm, eps));
}

void implement_split(Library& m) {
  m.impl("split_forward", TORCH_BOX(&forward_in_parts));
  m.impl("split_forward_into", TORCH_BOX(&forward_in_parts_into));
  m.impl("split_backward", TORCH_BOX(&backward_in_parts));
  m.impl("split_decode", TORCH_BOX(&decode_in_parts));
  m.impl("split_update", TORCH_BOX(&update_in_parts));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(causal_conv, m) {
  const char* four = "(Tensor, Tensor, Tensor, Tensor)";
  const std::string inputs =
      "Tensor x, Tensor weight, Tensor? bias, Tensor? initial_states, Tensor? seq_idx, "
      "Tensor? cu_seqlens, int dilation, int activation, SymInt[] sizes, SymInt[] l2norm, "
      "float eps";
  define(m, "split_forward", inputs + ", int final_len, ScalarType? final_dtype",
         "(Tensor, Tensor, Tensor, Tensor, Tensor)");
  define(m, "split_forward_into", inputs + ", Tensor(a!) final_states_out", four);
  const std::string incoming =
      "Tensor? dpart0, Tensor? dpart1, Tensor? dpart2, Tensor? dpart3, Tensor? dfinal_states, ";
  define(m, "split_backward", incoming + inputs, four);

  // Lists of SymInt would add a microsecond to each call, so the compiler specialises on these.
  const std::string step =
      "Tensor x, Tensor(a!) conv_state, Tensor weight, Tensor? bias, int activation, "
      "int[] sizes, int[] l2norm, float eps";
  const std::string slots =
      ", Tensor? cache_seqlens, Tensor? conv_state_indices, Tensor? cu_seqlens, "
      "Tensor? has_initial_state, Tensor? write_indices, Tensor? rollback, int dilation";
  define(m, "split_decode", step, four);
  define(m, "split_update", step + slots, four);
}

CC_IMPLEMENT_OPS(implement_split)

}  // namespace causal_conv::ops
