// Checks the arguments of a depthwise 1-D call, and gathers them into a parameter struct.
#pragma once

#include <array>
#include <vector>

#include "core/depthwise_params.h"
#include "ops/argument.h"

namespace causal_conv::ops {

// What has a filter of its own.
enum class Filters { kPerChannel, kPerHead, kPerToken };

// What a causal op is given, but for its destinations. An op names only the fields that it has.
struct CausalInputs {
  Argument x, weight, bias;
  int64_t activation;
  bool gated;
  int64_t dilation = 1;
  Filters filters = Filters::kPerChannel;
  std::optional<int64_t> padding_l{};  // absent: the filter is causal
  Argument residual{}, cu_seqlens{};
  // Only in forward and backward.
  Argument seq_idx{}, initial_states{};
  // Only in an update, which is a call with a `conv_state`. There `x` may lack its time axis.
  Argument conv_state{}, conv_state_indices{}, write_indices{}, has_initial_state{};
  Argument rollback{}, cache_seqlens{};
  // The engines' rule for slots: see States.
  Argument accepted{};
  bool aligned_left = false;
  int64_t null_slot = -1;
  Access pool_access = Access::kWrite;
};

// It keeps pointers to the arguments that it is given, so they must outlive it.
class CausalCall {
 public:
  DepthwiseParams params;  // without `weight`, where each token has a filter

  explicit CausalCall(const CausalInputs& inputs);
  explicit CausalCall(CausalInputs&&) = delete;

  void set_final_states(const Argument& final_states);
  // Channel-last ones of `columns` columns, and by default x's dtype. With 0, none are stored.
  Tensor allocate_final_states(int64_t columns, std::optional<torch::headeronly::ScalarType> dtype);
  void set_output(const Argument& out);

  Sizes output_sizes() const { return {output_sizes_.data(), in_.x.sizes.size()}; }

  // Checks an argument that has the output's shape and dtype, and notes it as an input.
  View read_like_output(const Argument& tensor);
  // The same for the final states' gradient, which tells how long those were.
  View read_final_gradient(const Argument& dfinal);
  // The same for an index tensor with one value a sequence.
  View per_sequence(const Argument& values);
  // Checks the device of any other input, and notes it.
  void note(const Argument& tensor);
  // Checks that `output` shares memory with no argument so far, unless it is just one of `aliases`.
  void write(const Argument& output, std::initializer_list<const Argument*> aliases = {});

  // The in_gate, out_gate and x thirds of a tensor shaped like a gated input.
  std::array<View, 3> thirds(const Argument& bcx) const;

 private:
  void expect_packed() const;
  void read_filter();
  int channel_width() const;
  int head_width() const;
  void read_packing();
  void read_state_pool();
  View read_like_states(const Argument& states, int least_columns);
  void expect_like_output(const Argument& tensor) const;
  void expect_like_states(const Argument& states, int least_columns) const;

  const CausalInputs& in_;
  std::array<int64_t, 3> output_sizes_{};
  std::vector<const Argument*> tensors_;  // all that a written one must not overlap
};

}  // namespace causal_conv::ops
