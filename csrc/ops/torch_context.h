// Lends a launcher torch's device, stream, allocator and threads for the length of one call.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>

#include <vector>

#include "core/backends.h"
#include "ops/argument.h"

// The dispatch keys that this build serves. ROCm's tensors use CUDA's.
#if defined(CC_HAS_GPU) && !defined(CC_EMULATOR)
#define CC_IMPLEMENT_OPS(implement)                                \
  STABLE_TORCH_LIBRARY_IMPL(causal_conv, CPU, m) { implement(m); } \
  STABLE_TORCH_LIBRARY_IMPL(causal_conv, CUDA, m) { implement(m); }
#else
#define CC_IMPLEMENT_OPS(implement) \
  STABLE_TORCH_LIBRARY_IMPL(causal_conv, CPU, m) { implement(m); }
#endif

// Calls the back end's `function` that serves `on`, with `context` as its last argument.
#ifdef CC_HAS_GPU
#define CC_RUN(on, function, ...) \
  (runs_gpu_kernels(on) ? gpu::function(__VA_ARGS__) : cpu::function(__VA_ARGS__))
#else
#define CC_RUN(on, function, ...) cpu::function(__VA_ARGS__)
#endif

namespace causal_conv::ops {

using Library = torch::stable::detail::StableLibrary;

inline void define(Library& library, const std::string& name, const std::string& arguments,
                   const char* results = "Tensor") {
  library.def((name + "(" + arguments + ") -> " + results).c_str());
}

inline bool runs_gpu_kernels([[maybe_unused]] const Argument& on) {
#ifdef CC_EMULATOR
  return true;
#else
  return !on.is_cpu();
#endif
}

class TorchContext final : public Context {
 public:
  explicit TorchContext(const Argument& on);

  bool announce(const char* kernel) override;
  void decline(const char* family, const char* what) override;

  // An incoming (batch, dim, seqlen) gradient, copied where its adjacent elements lie along another
  // axis than `x`'s. Autograd picks that layout, not the caller, and no kernel is fast on both.
  View in_layout_of(const Argument& x, const Tensor& gradient);

  // Lets the states of a call with `seq_idx` skip the padding at either end of each row.
  void skip_padding(Sequences& p);

 private:
  void* allocate(int64_t bytes) override;
  bool begin_rehearsal() override;
  void end_rehearsal() override { pass_ = Pass::kReplay; }
  int allocations() const override { return static_cast<int>(scratch_.size()); }
  void free_allocations_after(int kept) override {
    scratch_.erase(scratch_.begin() + kept, scratch_.end());
  }
  void run_ranges(int64_t count, int64_t grain, RangeFunction call, void* closure) override;

  const Argument& on_;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  // Freed when the call returns: torch's allocator reuses a block only later on the same stream.
  std::vector<Tensor> scratch_;
  // A replay is handed the scratch of its rehearsal, in the same order.
  enum class Pass { kOnly, kRehearsal, kReplay } pass_ = Pass::kOnly;
  size_t next_replayed_ = 0;
};

}  // namespace causal_conv::ops
