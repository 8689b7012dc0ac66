// The torch ops behind the causal and gated functions. Each comes as one that allocates its
// results, and one (`_into`) that writes the caller's tensors.
#include "core/backends.h"
#include "ops/allocate.h"
#include "ops/causal_tensors.h"
#include "ops/overlap.h"
#include "ops/torch_context.h"

namespace causal_conv::ops {
namespace {

using torch::headeronly::ScalarType;

void run_forward(const Argument& x, CausalCall& call) {
  TorchContext context(x);
  context.skip_padding(call.params);
  CC_RUN(x, depthwise_forward, call.params, context);
}

// The final states have `final_len` columns: `history` or more, or 0 where none are wanted.
std::tuple<Tensor, Tensor> forward(Tensor x, Tensor weight, OptionalTensor bias,
                                   OptionalTensor initial_states, OptionalTensor residual,
                                   OptionalTensor seq_idx, OptionalTensor cu_seqlens,
                                   int64_t dilation, int64_t activation, bool gated,
                                   int64_t final_len, std::optional<ScalarType> final_dtype) {
  const auto in = sequence_inputs(x, weight, bias, initial_states, residual, seq_idx, cu_seqlens,
                                  dilation, activation, gated);
  CausalCall call(in);
  const Tensor final_states = call.allocate_final_states(final_len, final_dtype);
  const Tensor y = empty_like(in.x, call.output_sizes());
  call.params.y = Argument("out", y, Access::kWrite).view(0, 1, 2);
  run_forward(in.x, call);
  return {y, final_states};
}

void forward_into(Tensor x, Tensor weight, OptionalTensor bias, OptionalTensor initial_states,
                  OptionalTensor residual, OptionalTensor seq_idx, OptionalTensor cu_seqlens,
                  int64_t dilation, int64_t activation, bool gated, Tensor out,
                  OptionalTensor final_states_out) {
  const auto in = sequence_inputs(x, weight, bias, initial_states, residual, seq_idx, cu_seqlens,
                                  dilation, activation, gated);
  CausalCall call(in);
  const Argument y("out", out, Access::kWrite);
  const Argument final_states("final_states_out", final_states_out, Access::kWrite);
  call.set_final_states(final_states);
  call.set_output(y);
  run_forward(in.x, call);
}

// Returns dweight, dbias and dinitial_states.
std::tuple<Tensor, Tensor, Tensor> backward_into(Tensor dy, OptionalTensor dfinal_states, Tensor x,
                                                 Tensor weight, OptionalTensor bias,
                                                 OptionalTensor initial_states,
                                                 OptionalTensor seq_idx, OptionalTensor cu_seqlens,
                                                 int64_t dilation, int64_t activation, bool gated,
                                                 Tensor dx) {
  const auto in = sequence_inputs(x, weight, bias, initial_states, {}, seq_idx, cu_seqlens,
                                  dilation, activation, gated);
  CausalCall call(in);
  const Argument incoming("dout", dy), dfinal("dfinal_states", dfinal_states);
  const Argument outgoing("dx", dx, Access::kWrite);
  DepthwiseParams& p = call.params;
  DepthwiseGrads g;
  call.read_like_output(incoming);
  g.dfinal = call.read_final_gradient(dfinal);
  outgoing.expect_shape(in.x.sizes, "that of the input");
  outgoing.expect_dtype_of(in.x);
  call.write(outgoing);
  g.dx = outgoing.view(0, 1, 2);
  if (gated) {
    const auto [din_gate, dout_gate, dvalues] = call.thirds(outgoing);
    g.din_gate = din_gate, g.dout_gate = dout_gate, g.dx = dvalues;
  }

  const auto others = empty_gradients(in, g);
  TorchContext context(in.x);
  g.dy = context.in_layout_of(in.x, dy);
  context.skip_padding(p);
  CC_RUN(in.x, depthwise_backward, p, g, context);
  return others;
}

std::tuple<Tensor, Tensor, Tensor, Tensor> backward(Tensor dy, OptionalTensor dfinal_states,
                                                    Tensor x, Tensor weight, OptionalTensor bias,
                                                    OptionalTensor initial_states,
                                                    OptionalTensor seq_idx,
                                                    OptionalTensor cu_seqlens, int64_t dilation,
                                                    int64_t activation, bool gated) {
  const Argument input(input_name(gated), x);
  if (input.rank() != 3) fail(input.name, " must have three dimensions, got shape ", input.shape());
  const Tensor dx = empty_like(input);
  return std::tuple_cat(std::tuple(dx),
                        backward_into(dy, dfinal_states, x, weight, bias, initial_states, seq_idx,
                                      cu_seqlens, dilation, activation, gated, dx));
}

Tensor run_update(const CausalInputs& in, const OptionalTensor& out = {}) {
  CausalCall call(in);
  const Tensor y = out ? *out : empty_like(in.x, call.output_sizes());
  const Argument destination("out", y, Access::kWrite);
  if (out) call.set_output(destination);  // a new tensor needs no checks
  call.params.y = destination.view(0, 1, 2);
  run_forward(in.x, call);
  return y;
}

// A plain decode step. Each argument that it lacks saves host time, which is what decoding costs.
Tensor decode(Tensor x, Tensor conv_state, Tensor weight, OptionalTensor bias, int64_t activation,
              bool gated) {
  return run_update({.x = {input_name(gated), x},
                     .weight = {"weight", weight},
                     .bias = {"bias", bias},
                     .activation = activation,
                     .gated = gated,
                     .conv_state = {"conv_state", conv_state, Access::kWrite}});
}

// Without `out` it returns a new tensor, and with it nothing.
template <class Result, class... Out>
Result update(Tensor x, Tensor conv_state, Tensor weight, OptionalTensor bias, int64_t activation,
              OptionalTensor cache_seqlens, OptionalTensor conv_state_indices, bool gated,
              OptionalTensor cu_seqlens, OptionalTensor has_initial_state,
              OptionalTensor write_indices, OptionalTensor rollback, int64_t dilation,
              OptionalTensor residual, Out... out) {
  const CausalInputs in{.x = {input_name(gated), x},
                        .weight = {"weight", weight},
                        .bias = {"bias", bias},
                        .activation = activation,
                        .gated = gated,
                        .dilation = dilation,
                        .residual = {"residual", residual},
                        .cu_seqlens = {"cu_seqlens", cu_seqlens},
                        .conv_state = {"conv_state", conv_state, Access::kWrite},
                        .conv_state_indices = {"conv_state_indices", conv_state_indices},
                        .write_indices = {"write_indices", write_indices},
                        .has_initial_state = {"has_initial_state", has_initial_state},
                        .rollback = {"rollback", rollback},
                        .cache_seqlens = {"cache_seqlens", cache_seqlens}};
  return static_cast<Result>(run_update(in, out...));
}

// The checks of overlap alone, for a destination that Python fills by a copy.
void expect_apart(Tensor written, std::string name, OptionalTensor other, std::string other_name) {
  const Argument destination(name.c_str(), written);
  expect_no_self_overlap(destination);
  expect_no_overlap(destination, {other_name.c_str(), other});
}

void implement_causal(Library& m) {
  m.impl("expect_apart", TORCH_BOX(&expect_apart));
  m.impl("causal_forward", TORCH_BOX(&forward));
  m.impl("causal_forward_into", TORCH_BOX(&forward_into));
  m.impl("causal_backward", TORCH_BOX(&backward));
  m.impl("causal_backward_into", TORCH_BOX(&backward_into));
  m.impl("causal_decode", TORCH_BOX(&decode));
  m.impl("causal_update", TORCH_BOX(&update<Tensor>));
  m.impl("causal_update_into", TORCH_BOX((&update<void, Tensor>)));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(causal_conv, m) {
  const std::string options =
      "Tensor? seq_idx, Tensor? cu_seqlens, int dilation, int activation, bool gated";
  const std::string inputs = "Tensor x, Tensor weight, Tensor? bias, Tensor? initial_states, ";
  const std::string forward = inputs + "Tensor? residual, " + options;
  define(m, "causal_forward", forward + ", int final_len, ScalarType? final_dtype",
         "(Tensor, Tensor)");
  define(m, "causal_forward_into", forward + ", Tensor(a!) out, Tensor(b!)? final_states_out",
         "()");

  const std::string backward = "Tensor dout, Tensor? dfinal_states, " + inputs + options;
  define(m, "causal_backward", backward, "(Tensor, Tensor, Tensor, Tensor)");
  define(m, "causal_backward_into", backward + ", Tensor(a!) dx", "(Tensor, Tensor, Tensor)");

  const std::string step =
      "Tensor x, Tensor(a!) conv_state, Tensor weight, Tensor? bias, int activation";
  const std::string update =
      step +
      ", Tensor? cache_seqlens, Tensor? conv_state_indices, bool gated, "
      "Tensor? cu_seqlens, Tensor? has_initial_state, Tensor? write_indices, "
      "Tensor? rollback, int dilation, Tensor? residual";
  define(m, "causal_decode", step + ", bool gated", "Tensor");
  define(m, "causal_update", update, "Tensor");
  define(m, "causal_update_into", update + ", Tensor(b!) out", "()");
  define(m, "expect_apart", "Tensor written, str name, Tensor? other, str other_name", "()");
}

CC_IMPLEMENT_OPS(implement_causal)

}  // namespace causal_conv::ops
