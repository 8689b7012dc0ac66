#include "ops/torch_context.h"

#include <dlfcn.h>
#include <torch/csrc/stable/ops.h>

#include <atomic>
#include <mutex>
#include <set>
#include <string_view>

#include "ops/allocate.h"
#include "ops/trace.h"

namespace causal_conv::ops {
namespace {

using StreamLookup = AOTITorchError (*)(int32_t device, void** stream);

// Found at run time, so that a binary built against CPU torch runs on GPU torch, and the reverse.
StreamLookup find_stream_lookup() {
  const bool hip = std::string_view(CC_BACKEND) == "hip";
  const char* library = hip ? "libtorch_hip.so" : "libtorch_cuda.so";
  void* loaded = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  void* symbol = loaded ? dlsym(loaded, "aoti_torch_get_current_cuda_stream") : nullptr;
  if (!symbol) {
    fail("this build is for ", hip ? "ROCm" : "CUDA", ", but this torch has no ", library,
         ". Reinstall causal_conv with CAUSAL_CONV_BACKEND=", hip ? "cuda" : "hip",
         ", or install the torch for this build's GPUs.");
  }
  return reinterpret_cast<StreamLookup>(symbol);
}

std::atomic<const char*> switched_off_family = nullptr;

}  // namespace

void switch_off_family(const std::string& name) {
  // A call in flight may still read an earlier name, so none is ever freed.
  static std::set<std::string> names;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  switched_off_family = name.empty() ? nullptr : names.insert(name).first->c_str();
}

std::vector<Trace>& open_traces() {
  thread_local std::vector<Trace> traces;
  return traces;
}

TorchContext::TorchContext(const Argument& on) : on_(on) {
  switched_off = switched_off_family;
  if (on.is_cpu()) return;
  static const StreamLookup current_stream = find_stream_lookup();
  device = on.device_index;
  guard_.emplace(device);
  TORCH_ERROR_CODE_CHECK(current_stream(device, &stream));
}

bool TorchContext::announce(const char* kernel) {
  if (pass_ == Pass::kRehearsal) return false;
  std::vector<Trace>& traces = open_traces();
  if (traces.empty()) return true;
  traces.back().kernels.emplace_back(kernel);
  return !traces.back().dry_run;
}

void TorchContext::decline(const char* family, const char* what) {
  if (auto& traces = open_traces(); !traces.empty() && pass_ != Pass::kRehearsal)
    traces.back().declined.emplace_back(family, what);
}

View TorchContext::in_layout_of(const Argument& x, const Tensor& gradient) {
  const Argument given("dout", gradient);
  const View theirs = given.view(0, 1, 2), ours = x.view(0, 1, 2);
  const bool matches = ours.time_stride == 1      ? theirs.time_stride == 1 || given.size(2) == 1
                       : ours.channel_stride == 1 ? theirs.channel_stride == 1 || given.size(1) == 1
                                                  : true;
  if (matches || !theirs) return theirs;
  Tensor& copy = scratch_.emplace_back(empty_like(x, given.sizes));
  if (announce("copy_gradient")) torch::stable::copy_(copy, gradient);
  return Argument("dout", copy).view(0, 1, 2);
}

void TorchContext::skip_padding(Sequences& p) {
  if (!p.seq_idx || (!p.states.initial && p.states.final_len == 0)) return;
  int* counts = scratch<int>(int64_t{2} * p.batch);
  CC_RUN(on_, count_padding, p, counts, *this);
  p.states.padding = counts;
}

void* TorchContext::allocate(int64_t bytes) {
  if (pass_ == Pass::kReplay) return scratch_.at(next_replayed_++).mutable_data_ptr();
  const int64_t sizes[] = {bytes}, strides[] = {1};
  scratch_.push_back(empty_strided(on_, sizes, strides, aoti_torch_dtype_uint8()));
  return scratch_.back().mutable_data_ptr();
}

bool TorchContext::begin_rehearsal() {
  if (pass_ != Pass::kOnly) return false;
  pass_ = Pass::kRehearsal;
  next_replayed_ = scratch_.size();
  return true;
}

void TorchContext::run_ranges(int64_t count, int64_t grain, RangeFunction call, void* closure) {
  if (count <= grain) return call(0, count, closure);
  TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, grain, call, closure));
}

}  // namespace causal_conv::ops
