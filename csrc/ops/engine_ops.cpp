// The torch ops behind causal_conv.engines. Their arguments have the engines' names and shapes.
#include "core/backends.h"
#include "ops/allocate.h"
#include "ops/engine_call.h"
#include "ops/torch_context.h"
#include "ops/tree_call.h"

namespace causal_conv::ops {
namespace {

Tensor run_engine_call(const CausalInputs& in, Phase phase, const OptionalTensor& out,
                       bool early = false) {
  EngineCall call(in, phase);
  call.causal().params.early_indices = early;
  const Tensor y = call.set_output(out);
  TorchContext context(in.x);
  CC_RUN(in.x, depthwise_forward, call.causal().params, context);
  return y;
}

// Gives (dim / plane_size, tokens, plane_size). The planes are the parts of split calls.
Tensor run_in_planes(const CausalInputs& in, int64_t plane_size) {
  EngineCall call(in, Phase::kPrefill);
  const DepthwiseParams& p = call.causal().params;
  if (in.gated) fail("a gated call takes no output_split_size");
  if (!in.cu_seqlens || plane_size < 0 || p.dim % plane_size != 0) {
    fail("output_split_size must be 0, or divide the ", p.dim, " channels of a packed x, got ",
         plane_size);
  }
  const int64_t sizes[] = {p.dim / plane_size, p.seqlen, plane_size};
  const Tensor y = empty_contiguous(in.x, sizes);
  const Argument planes("out", y, Access::kWrite);
  const int count = planes.size(0), size = planes.size(2);
  TorchContext context(in.x);
  const auto run_planes = [&] {
    View plane = planes.view(-1, 2, 1);
    for (int done = 0; done < count; done += kMaxParts) {
      SplitParams split;
      split.parts = lesser(count - done, kMaxParts);
      split.conv = conv_of_channels(p, done * size, split.parts * size);
      for (int i = 0; i < split.parts; ++i) {
        split.part[i] = {.first = i * size, .size = size, .y = plane};
        if (plane)
          plane.data = static_cast<char*>(plane.data) + planes.strides[0] * size_of(plane.dtype);
      }
      CC_RUN(in.x, split_forward, split, context);
    }
  };
  // Each split call advances its own channels of the pool, and a later one may find no memory.
  count > kMaxParts ? context.allocate_first(run_planes) : run_planes();
  return y;
}

Tensor run_prefill(const Tensor& x, const Tensor& conv_states, const Tensor& weight,
                   const OptionalTensor& bias, int64_t activation,
                   const OptionalTensor& cache_indices, int64_t null_slot,
                   const OptionalTensor& query_start_loc, const OptionalTensor& has_initial_state,
                   bool gated, int64_t output_split_size, const OptionalTensor& out) {
  const CausalInputs in{.x = {"x", x},
                        .weight = {"weight", weight},
                        .bias = {"bias", bias},
                        .activation = activation,
                        .gated = gated,
                        .cu_seqlens = {"query_start_loc", query_start_loc},
                        .conv_state = {"conv_states", conv_states, Access::kWrite},
                        .conv_state_indices = {"cache_indices", cache_indices},
                        .has_initial_state = {"has_initial_state", has_initial_state},
                        .null_slot = null_slot};
  if (output_split_size == 0) return run_engine_call(in, Phase::kPrefill, out);
  if (out) fail("give output_split_size or out, got both");
  return run_in_planes(in, output_split_size);
}

template <bool kEarly>
Tensor run_vllm_update(const Tensor& x, const Tensor& conv_state, const Tensor& weight,
                       const OptionalTensor& bias, int64_t activation,
                       const OptionalTensor& conv_state_indices, int64_t null_slot,
                       const OptionalTensor& num_accepted_tokens,
                       const OptionalTensor& query_start_loc, bool gated,
                       const OptionalTensor& out) {
  const CausalInputs in{.x = {"x", x},
                        .weight = {"weight", weight},
                        .bias = {"bias", bias},
                        .activation = activation,
                        .gated = gated,
                        .cu_seqlens = {"query_start_loc", query_start_loc},
                        .conv_state = {"conv_state", conv_state, Access::kWrite},
                        .conv_state_indices = {"conv_state_indices", conv_state_indices},
                        .accepted = {"num_accepted_tokens", num_accepted_tokens},
                        .null_slot = null_slot};
  return run_engine_call(in, Phase::kUpdate, out, kEarly);
}

// The op that allocates its result and the op that writes `out`, for a `run` that takes `out` last.
template <auto run, class... Inputs>
struct OutputForms {
  static Tensor allocating(Inputs... inputs) { return run(inputs..., {}); }
  static void into(Inputs... inputs, Tensor out) { run(inputs..., out); }
};

template <auto run, class... Rest>
using EngineOps = OutputForms<run, Tensor, Tensor, Tensor, OptionalTensor, int64_t, OptionalTensor,
                              int64_t, Rest...>;
using Prefill = EngineOps<run_prefill, OptionalTensor, OptionalTensor, bool, int64_t>;
template <bool kEarly>
using VllmUpdate = EngineOps<run_vllm_update<kEarly>, OptionalTensor, OptionalTensor, bool>;

Tensor sglang_update(Tensor x, Tensor conv_state, Tensor weight, OptionalTensor bias,
                     int64_t activation, OptionalTensor conv_state_indices, int64_t null_slot,
                     OptionalTensor num_accept_tokens, OptionalTensor intermediate_conv_window,
                     OptionalTensor intermediate_state_indices, OptionalTensor retrieve_next_token,
                     OptionalTensor retrieve_next_sibling, OptionalTensor retrieve_parent_token) {
  const CausalInputs in{.x = {"x", x},
                        .weight = {"weight", weight},
                        .bias = {"bias", bias},
                        .activation = activation,
                        .gated = false,
                        .conv_state = {"conv_state", conv_state, Access::kWrite},
                        .conv_state_indices = {"conv_state_indices", conv_state_indices},
                        .accepted = {"num_accept_tokens", num_accept_tokens},
                        .null_slot = null_slot};
  const Argument children("retrieve_next_token", retrieve_next_token);
  const Argument siblings("retrieve_next_sibling", retrieve_next_sibling);
  const Argument parents("retrieve_parent_token", retrieve_parent_token, Access::kWrite);
  const Argument windows("intermediate_conv_window", intermediate_conv_window, Access::kWrite);
  const Argument rows("intermediate_state_indices", intermediate_state_indices);
  if (!children && !siblings && !parents && !windows)
    return run_engine_call(in, Phase::kUpdate, {});
  if ((children || siblings || parents) && !(children && siblings)) {
    fail("a tree needs both ", children.name, " and ", siblings.name, ", got no ",
         children ? siblings.name : children.name);
  }

  EngineCall call(in, Phase::kUpdate);
  const Tensor y = call.set_output({});
  const DepthwiseParams& p = call.causal().params;
  const auto per_token = [&](const Argument& buffer) {
    return leading(buffer, {p.batch, p.seqlen}, "one value a token");
  };
  const int window_count = rows && windows.rank() > 0 ? windows.size(0) : p.batch;
  run_tree(in.x, call.causal(),
           {.first_child = per_token(children),
            .next_sibling = per_token(siblings),
            .parents_out = per_token(parents),
            .windows = leading(windows, {window_count, p.seqlen, p.dim, p.history()},
                               "the state after each token"),
            .window_rows = leading(rows, {p.batch}, "one value a sequence")});
  return y;
}

void implement_engines(Library& m) {
  m.impl("engine_prefill", TORCH_BOX(&Prefill::allocating));
  m.impl("engine_prefill_into", TORCH_BOX(&Prefill::into));
  m.impl("vllm_update", TORCH_BOX(&VllmUpdate<false>::allocating));
  m.impl("vllm_update_into", TORCH_BOX(&VllmUpdate<false>::into));
  m.impl("vllm_early_update", TORCH_BOX(&VllmUpdate<true>::allocating));
  m.impl("vllm_early_update_into", TORCH_BOX(&VllmUpdate<true>::into));
  m.impl("sglang_update", TORCH_BOX(&sglang_update));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(causal_conv, m) {
  const auto shared = [](const std::string& pool, const std::string& slots) {
    return "Tensor x, Tensor(a!) " + pool +
           ", Tensor weight, Tensor? bias, int activation, Tensor? " + slots + ", int null_slot, ";
  };
  const auto define_both_forms = [&](const std::string& name, const std::string& arguments) {
    define(m, name, arguments);
    define(m, name + "_into", arguments + ", Tensor(b!) out", "()");
  };
  const std::string update = shared("conv_state", "conv_state_indices");
  define_both_forms("engine_prefill", shared("conv_states", "cache_indices") +
                                          "Tensor? query_start_loc, Tensor? has_initial_state, "
                                          "bool gated, int output_split_size");
  const std::string packed = "Tensor? num_accepted_tokens, Tensor? query_start_loc, bool gated";
  for (const char* name : {"vllm_update", "vllm_early_update"})
    define_both_forms(name, update + packed);
  define(m, "sglang_update",
         update +
             "Tensor? num_accept_tokens, Tensor(b!)? intermediate_conv_window, "
             "Tensor? intermediate_state_indices, Tensor? retrieve_next_token, "
             "Tensor? retrieve_next_sibling, Tensor(c!)? retrieve_parent_token");
}

CC_IMPLEMENT_OPS(implement_engines)

}  // namespace causal_conv::ops
