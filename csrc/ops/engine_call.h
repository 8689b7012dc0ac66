// Turns a call of vLLM or SGLang, with its tensors as the engine shapes them, into a causal call.
#pragma once

#include "ops/causal_call.h"
#include "ops/rearranged.h"

namespace causal_conv::ops {

// With boundaries, a prefill's x is (dim, tokens), and an update's is (tokens, dim).
enum class Phase { kPrefill, kUpdate };

class EngineCall {
 public:
  // The index tensors may hold more values than there are sequences, and the slots may be a table
  // whose first column counts. `given` must outlive the call.
  EngineCall(const CausalInputs& given, Phase phase);

  // Returns `out`, or else a new tensor, which is shaped and laid out like the engine's x.
  Tensor set_output(const OptionalTensor& out);

  CausalCall& causal() { return call_; }

 private:
  int channel_axis() const { return given_.cu_seqlens && phase_ == Phase::kPrefill ? 0 : 1; }
  int64_t count_sequences() const;
  Rearranged as_batch(const Argument& tokens) const;
  CausalInputs rearranged_inputs() const;

  const CausalInputs& given_;
  const Phase phase_;
  const int64_t sequences_;
  const Rearranged x_, boundaries_, slots_, has_initial_, accepted_;
  const CausalInputs inputs_;
  CausalCall call_;
  std::optional<Rearranged> y_;
};

}  // namespace causal_conv::ops
