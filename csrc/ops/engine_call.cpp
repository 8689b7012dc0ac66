#include "ops/engine_call.h"

#include <algorithm>

#include "ops/allocate.h"

namespace causal_conv::ops {
namespace {

constexpr const char* kEachSequence = "one value a sequence";

Rearranged first_column(const Argument& table) {
  if (table.rank() != 2 || table.size(1) == 0) return Rearranged(table);
  return Rearranged(table, table.sizes.first(1), table.strides.first(1));
}

}  // namespace

EngineCall::EngineCall(const CausalInputs& given, Phase phase)
    : given_(given),
      phase_(phase),
      sequences_(count_sequences()),
      x_(as_batch(given.x)),
      boundaries_(leading(given.cu_seqlens, {sequences_ + 1}, "the boundaries")),
      slots_(leading(first_column(given.conv_state_indices), {sequences_}, kEachSequence)),
      has_initial_(leading(given.has_initial_state, {sequences_}, kEachSequence)),
      accepted_(leading(given.accepted, {sequences_}, kEachSequence)),
      inputs_(rearranged_inputs()),
      call_(inputs_) {
  // A prefill that does not say which sequences have a state starts them all from zeros.
  if (phase == Phase::kPrefill && !given.has_initial_state) call_.params.states.initial = {};
}

// It also checks the ranks that `as_batch` relies on.
int64_t EngineCall::count_sequences() const {
  const Argument &x = given_.x, &boundaries = given_.cu_seqlens;
  const bool is_prefill = phase_ == Phase::kPrefill;
  if (!boundaries) {
    if (is_prefill && x.rank() == 2) fail(boundaries.name, " must be a tensor, got None");
    return x.rank() >= 2 ? x.size(0) : 0;  // CausalCall refuses the other ranks.
  }
  const char* packed = is_prefill ? "(dim, tokens)" : "(tokens, dim)";
  if (x.rank() != 2) {
    fail("with ", boundaries.name, ", x must have shape ", packed, ", got ", x.shape());
  }
  const Argument& weight = given_.weight;
  if (weight.rank() >= 2 && x.sizes[channel_axis()] != weight.sizes[0] * (given_.gated ? 3 : 1)) {
    fail("with ", boundaries.name, ", x must have shape ", packed, " and the channels of weight, ",
         weight.shape(), ", got ", x.shape());
  }
  if (boundaries.rank() != 1 || boundaries.size(0) < 1) {
    fail(boundaries.name, " must have shape (sequences + 1,), got ", boundaries.shape());
  }
  // vLLM pads an update's boundaries and its slots to a graph's batch, but not always both.
  const Argument& slots = given_.conv_state_indices;
  const int bounded = boundaries.size(0) - 1;
  return is_prefill || slots.rank() == 0 ? bounded : std::min(bounded, slots.size(0));
}

// Packed tokens become the one row (1, dim, tokens).
Rearranged EngineCall::as_batch(const Argument& tokens) const {
  if (!given_.cu_seqlens) return Rearranged(tokens);
  const int channel = channel_axis(), time = 1 - channel;
  const int64_t sizes[] = {1, tokens.sizes[channel], tokens.sizes[time]};
  const int64_t strides[] = {0, tokens.strides[channel], tokens.strides[time]};
  return Rearranged(tokens, sizes, strides);
}

CausalInputs EngineCall::rearranged_inputs() const {
  CausalInputs inputs = given_;
  inputs.x = x_;
  inputs.cu_seqlens = boundaries_;
  inputs.conv_state_indices = slots_;
  inputs.has_initial_state = has_initial_;
  inputs.accepted = accepted_;
  inputs.aligned_left = true;
  if (!slots_) inputs.null_slot = -1;  // Without indices, sequence 0 does own slot 0.
  return inputs;
}

Tensor EngineCall::set_output(const OptionalTensor& out) {
  std::array<int64_t, 3> storage{};
  std::ranges::copy(given_.x.sizes, storage.begin());
  storage[channel_axis()] = call_.params.dim;
  const Sizes sizes(storage.data(), given_.x.sizes.size());

  const Tensor y = out ? *out : empty_like(given_.x, sizes);
  const Argument result("out", y, Access::kWrite);
  result.expect_shape(sizes, "that of the result");
  const Rearranged batch = as_batch(result);
  call_.set_output(y_.emplace(batch, batch.sizes, batch.strides));
  return y;
}

}  // namespace causal_conv::ops
