#include "ops/causal_call.h"

#include <algorithm>

#include "ops/allocate.h"
#include "ops/index_checks.h"
#include "ops/overlap.h"
#include "ops/torch_context.h"

namespace causal_conv::ops {

CausalCall::CausalCall(const CausalInputs& inputs) : in_(inputs) {
  tensors_.reserve(sizeof(inputs) / sizeof(Argument));  // so that most calls allocate once
  if (in_.cu_seqlens) expect_packed();
  read_filter();
  read_packing();
  if (in_.residual && in_.gated) fail("a gated call takes no residual");
  params.residual = read_like_output(in_.residual);
  if (in_.conv_state) read_state_pool();
  if (in_.initial_states) {
    params.states.initial = read_like_states(in_.initial_states, params.history());
    params.states.initial_len = in_.initial_states.size(2);
  }
}

// Other libraries pack tokens in other shapes, which must not pass for a fault of `weight`.
void CausalCall::expect_packed() const {
  const Argument &x = in_.x, &weight = in_.weight;
  if (in_.seq_idx) fail("give seq_idx or cu_seqlens, got both");
  if (in_.filters != Filters::kPerChannel) {
    if (x.rank() != 3 || x.size(0) != 1)
      fail("with cu_seqlens, x must have shape (1, dim, tokens), got ", x.shape());
    return;
  }
  if (weight.rank() < 2) return;  // `read_filter` refuses it.
  const int64_t channels = weight.sizes[0] * (in_.gated ? 3 : 1);
  if (x.rank() != 3 || x.size(0) != 1 || x.size(1) != channels) {
    fail("with cu_seqlens, ", x.name, " must have shape (1, ", in_.gated ? "3 * dim" : "dim",
         ", tokens), which for this weight is (1, ", channels, ", tokens), got ", x.shape());
  }
}

// The input, and the filter that is applied to it.
void CausalCall::read_filter() {
  DepthwiseParams& p = params;
  const Argument &x = in_.x, &weight = in_.weight, &bias = in_.bias;
  const int64_t dilation = in_.dilation, activation = in_.activation;
  const bool gated = in_.gated, is_update = static_cast<bool>(in_.conv_state);
  if (x.rank() != 3 && !(is_update && x.rank() == 2)) {
    const char* dim = gated ? "3 * dim" : "dim";
    fail(x.name, " must have shape (batch, ", dim, ", seqlen)", is_update ? ", or lack seqlen" : "",
         ", got ", x.shape());
  }
  if (gated && x.size(1) % 3 != 0)
    fail(x.name, " must have 3 * dim channels, got shape ", x.shape());
  p.batch = x.size(0);
  p.dim = gated ? x.size(1) / 3 : x.size(1);
  p.seqlen = p.out_len = x.rank() == 3 ? x.size(2) : 1;
  output_sizes_ = {p.batch, p.dim, p.seqlen};

  p.width = in_.filters == Filters::kPerChannel ? channel_width() : head_width();
  if (p.width < 1 || p.width > kMaxWidth) {
    fail("weight must have a width from 1 to ", kMaxWidth, ", got shape ", weight.shape());
  }
  if (dilation < 1 || dilation > INT32_MAX / std::max(p.width - 1, 1)) {
    fail("dilation must be at least 1, with (width - 1) * dilation under 2^31, got ", dilation);
  }
  if (activation < 0 || activation >= kActivationCount || (gated && activation != 0)) {
    fail("activation must be the code of one that this op has, got ", activation);
  }
  if (in_.padding_l && (*in_.padding_l < 0 || *in_.padding_l >= p.width))
    fail("padding_l must be from 0 to width - 1 = ", p.width - 1, ", got ", *in_.padding_l);
  bias.expect_shape({p.dim}, "one value a channel");
  for (const Argument* tensor : {&x, &weight, &bias}) {
    tensor->expect_floating();
    note(*tensor);
  }

  p.dilation = p.width == 1 ? 1 : static_cast<int>(dilation);
  p.pad_left = static_cast<int>(in_.padding_l.value_or(p.history()));
  p.activation = static_cast<Activation>(activation);
  if (in_.filters != Filters::kPerToken) p.weight = weight.view(-1, 0, weight.rank() - 1);
  if (in_.filters == Filters::kPerHead) p.channels_per_filter = greater(p.dim / weight.size(0), 1);
  p.bias = bias.view(-1, 0, -1);
  p.x = x.view(0, 1, 2);
  if (gated) {
    const auto [in_gate, out_gate, values] = thirds(x);
    p.in_gate = in_gate, p.out_gate = out_gate, p.x = values;
  }
}

int CausalCall::channel_width() const {
  const Argument& weight = in_.weight;
  const bool is_filter = weight.rank() == 2 || (weight.rank() == 3 && weight.size(1) == 1);
  if (!is_filter || weight.size(0) != params.dim) {
    fail("weight must have shape (dim, width) or (dim, 1, width) with dim = ", params.dim, ", got ",
         weight.shape());
  }
  return weight.size(weight.rank() - 1);
}

int CausalCall::head_width() const {
  const Argument& weight = in_.weight;
  const bool dynamic = in_.filters == Filters::kPerToken;
  const char* shape = dynamic ? "(batch, heads, width, seqlen)" : "(heads, width)";
  if (weight.rank() != (dynamic ? 4 : 2))
    fail("weight must have shape ", shape, ", got ", weight.shape());
  const int heads = weight.size(dynamic), width = weight.size(dynamic + 1);
  if (heads < 1 || params.dim % heads != 0) {
    fail("weight must have a number of heads that divides dim = ", params.dim, ", got shape ",
         weight.shape());
  }
  if (dynamic) weight.expect_shape({params.batch, heads, width, params.seqlen}, shape);
  return width;
}

std::array<View, 3> CausalCall::thirds(const Argument& bcx) const {
  std::array<View, 3> views;
  for (int third = 0; third < 3; ++third) {
    views[third] = bcx.view(0, 1, 2);
    if (bcx.data)
      views[third].data = bcx.data + third * params.dim * bcx.strides[1] * size_of(bcx.dtype);
  }
  return views;
}

void CausalCall::read_packing() {
  const Argument &seq_idx = in_.seq_idx, &cu_seqlens = in_.cu_seqlens;
  DepthwiseParams& p = params;
  p.sequences = p.batch;
  if (seq_idx) {
    seq_idx.expect_shape({p.batch, p.seqlen}, "one id a token");
    seq_idx.expect_integer();
    note(seq_idx);
    p.seq_idx = seq_idx.view(0, -1, 1);
  }
  if (cu_seqlens) {
    if (cu_seqlens.rank() != 1 || cu_seqlens.size(0) < 1) {
      fail("cu_seqlens must have shape (sequences + 1,), got ", cu_seqlens.shape());
    }
    cu_seqlens.expect_integer();
    note(cu_seqlens);
    p.sequences = cu_seqlens.size(0) - 1;
    p.cu_seqlens = cu_seqlens.view(0, -1, -1);
    if (!runs_gpu_kernels(in_.x)) check_boundaries(p, cu_seqlens);
  }
  p.states.slots = p.sequences;
}

void CausalCall::set_final_states(const Argument& final_states) {
  if (!final_states) return;
  expect_like_states(final_states, params.history());
  write(final_states, {&in_.initial_states});
  params.states.final = final_states.view(0, 1, 2);
  params.states.final_len = final_states.size(2);
}

Tensor CausalCall::allocate_final_states(int64_t columns,
                                         std::optional<torch::headeronly::ScalarType> dtype) {
  using torch::stable::detail::from, torch::stable::detail::to;
  if (columns < 0) fail("final_len must not be negative, got ", columns);
  const int64_t dim = greater(params.dim, 1), sizes[] = {params.sequences, params.dim, columns};
  const int64_t strides[] = {greater<int64_t>(columns, 1) * dim, 1, dim};
  const Tensor states =
      empty_strided(in_.x, sizes, strides, dtype ? to<int32_t>(from(*dtype)) : in_.x.torch_dtype);
  if (columns == 0) return states;
  const Argument final_states("final_states_out", states, Access::kWrite);
  expect_like_states(final_states, params.history());
  params.states.final = final_states.view(0, 1, 2);
  params.states.final_len = final_states.size(2);
  return states;
}

void CausalCall::read_state_pool() {
  const Argument &conv_state = in_.conv_state, &flags = in_.has_initial_state;
  DepthwiseParams& p = params;
  const int least_slots = in_.conv_state_indices ? 0 : p.sequences;
  // With accepted counts a slot keeps every token. Only a kernel knows how many a packed one has.
  const int64_t drafts = in_.accepted && !p.cu_seqlens ? greater(p.seqlen - 1, 0) : 0;
  const int64_t least_columns = p.history() + drafts;
  if (conv_state.rank() != 3 || conv_state.size(0) < least_slots || conv_state.size(1) != p.dim ||
      conv_state.size(2) < least_columns) {
    fail(conv_state.name, " must have shape (slots, dim, state_len) with slots >= ", least_slots,
         ", dim = ", p.dim, " and state_len >= ", least_columns, ", got ", conv_state.shape());
  }
  conv_state.expect_floating();
  if (in_.rollback && in_.cache_seqlens) {
    fail("give rollback or cache_seqlens, got both: lower cache_seqlens to roll a ring back");
  }
  for (const Argument* values : {&in_.conv_state_indices, &in_.write_indices, &in_.rollback,
                                 &in_.cache_seqlens, &in_.accepted}) {
    values->expect_integer();
  }
  if (flags && flags.dtype != DType::kBool && flags.dtype != DType::kInt32 &&
      flags.dtype != DType::kInt64) {
    fail("has_initial_state must be bool, int32 or int64, got ", flags.dtype_name());
  }

  States& states = p.states;
  states.read_slots = per_sequence(in_.conv_state_indices);
  states.write_slots = per_sequence(in_.write_indices);
  states.has_initial = per_sequence(flags);
  states.rollback = per_sequence(in_.rollback);
  states.ring_counts = per_sequence(in_.cache_seqlens);
  states.accepted = per_sequence(in_.accepted);
  states.aligned_left = in_.aligned_left;
  states.null_slot = in_.null_slot;
  states.initial = conv_state.view(0, 1, 2);
  states.initial_len = conv_state.size(2);
  states.slots = conv_state.size(0);
  if (in_.pool_access == Access::kWrite) {
    write(conv_state);
    states.final = states.initial, states.final_len = states.initial_len;
  } else {
    note(conv_state);
  }
  if (!runs_gpu_kernels(in_.x)) check_slots(p, in_);
}

void CausalCall::set_output(const Argument& out) {
  expect_like_output(out);
  const bool one_token_each = in_.conv_state && params.seqlen == 1 && !params.cu_seqlens;
  write(out, {&in_.residual, one_token_each ? &in_.x : nullptr});
  params.y = out.view(0, 1, 2);
}

View CausalCall::read_like_output(const Argument& tensor) {
  expect_like_output(tensor);
  note(tensor);
  return tensor.view(0, 1, 2);
}

View CausalCall::read_final_gradient(const Argument& dfinal) {
  const View view = read_like_states(dfinal, 0);
  params.states.final_len = dfinal ? dfinal.size(2) : 0;
  return view;
}

View CausalCall::read_like_states(const Argument& states, int least_columns) {
  expect_like_states(states, least_columns);
  note(states);
  return states.view(0, 1, 2);
}

void CausalCall::write(const Argument& output, std::initializer_list<const Argument*> aliases) {
  output.expect_device_of(in_.x);
  expect_no_self_overlap(output);
  for (const Argument* other : tensors_) {
    if (std::ranges::count(aliases, other) && same_elements(output, *other)) continue;
    expect_no_overlap(output, *other);
  }
  note(output);
}

void CausalCall::note(const Argument& tensor) {
  if (!tensor) return;
  tensor.expect_device_of(in_.x);
  tensors_.push_back(&tensor);
}

void CausalCall::expect_like_output(const Argument& tensor) const {
  tensor.expect_shape(output_sizes(), "that of the result");
  tensor.expect_dtype_of(in_.x);
}

void CausalCall::expect_like_states(const Argument& states, int least_columns) const {
  if (!states) return;
  if (params.lead() != 0) {
    fail("padding_l must be width - 1 = ", params.history(), " in a call with states, got ",
         params.pad_left);
  }
  if (states.rank() != 3 || states.size(0) != params.sequences || states.size(1) != params.dim ||
      states.size(2) < least_columns) {
    fail(states.name, " must have shape (", params.sequences, ", ", params.dim, ", ", least_columns,
         " or more), that is (sequences, dim, history), got ", states.shape());
  }
  states.expect_floating();
}

View CausalCall::per_sequence(const Argument& values) {
  values.expect_shape({params.sequences}, "one value a sequence");
  note(values);
  return values.view(0, -1, -1);
}

}  // namespace causal_conv::ops
