// Checks the arguments of a causal call, plain or gated, and gathers them into a parameter struct.
#pragma once

#include <array>

#include "core/depthwise_params.h"
#include "ops/argument.h"

namespace causal_conv::ops {

// The per-sequence arguments of an update.
struct SlotArguments {
  Argument read_slots, write_slots, has_initial, rollback, ring_counts;
};

// It keeps pointers to the arguments that it is given.
class CausalCall {
 public:
  DepthwiseParams params;

  // `x` may lack its time axis only in an update.
  CausalCall(const Argument& x, const Argument& weight, const Argument& bias, int64_t dilation,
             int64_t activation, bool gated, bool is_update = false);

  // In this order; the packing is always set.
  void set_packing(const Argument* seq_idx, const Argument& cu_seqlens);
  void set_residual(const Argument& residual);
  void set_initial_states(const Argument& initial_states);
  void set_final_states(const Argument& final_states);
  void set_state_pool(const Argument& conv_state, const SlotArguments& slots);
  void set_output(const Argument& out);

  Sizes output_sizes() const { return {output_sizes_.data(), x_.sizes.size()}; }

  // Checks an argument that has the output's shape and dtype, and notes it as an input.
  View read_like_output(const Argument& tensor);
  // The same for one with a state's shape and `least_columns` or more.
  View read_like_states(const Argument& states, int least_columns);
  // Checks that `output` shares memory with no argument so far, unless it is just one of `aliases`.
  void write(const Argument& output, std::initializer_list<const Argument*> aliases = {});

  // The in_gate, out_gate and x thirds of a tensor shaped like a gated input.
  std::array<View, 3> thirds(const Argument& bcx) const;

 private:
  void note(const Argument& tensor);
  void expect_like_output(const Argument& tensor) const;
  void expect_like_states(const Argument& states, int least_columns) const;
  View per_sequence(const Argument& values);

  const Argument& x_;
  bool is_update_;
  std::array<int64_t, 3> output_sizes_{};
  const Argument *residual_ = nullptr, *initial_states_ = nullptr;
  std::array<const Argument*, 16> tensors_{};
  int tensor_count_ = 0;
};

}  // namespace causal_conv::ops
