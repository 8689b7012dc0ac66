// Plans a call, and spreads its items over the framework's threads.
#pragma once

#include <cstring>
#include <memory>
#include <new>

#include "core/context.h"
#include "cpu/kernels.h"

namespace causal_conv::cpu {

// Work is counted in taps of one element. Waking a thread pays from about 30 microseconds of it.
inline constexpr int64_t kWorkPerThread = 1 << 19;

// What it costs to load, activate and store an element, and to move a column of its state.
inline constexpr int kElementWork = 8, kStateWork = 6;

// Whether vectors should run along the tokens of `x`, in sequences of about `length`.
bool prefers_time(const View& x, int dim, int64_t length);

struct Extent {
  int batch, dim, length, width, dilation = 1;
};

// A tile gets room for `halos` times the filter's reach beside its own tokens, of which it has no
// more than `most_tile_tokens`.
Plan make_plan(const Extent& extent, bool along_time, int halos, int most_tile_tokens = INT32_MAX);

// Announces a kernel as, for example, "avx2_channel_last_forward".
bool announce(Context& context, const Kernels& kernels, const Plan& plan, const char* kernel);

// Calls `kernel(share)` for shares of `items`, which together are `work`.
template <class F>
void launch(Context& context, const Kernels& kernels, const Plan& plan, int64_t items, double work,
            const F& kernel) {
  if (items == 0) return;
  const double fraction = kWorkPerThread / greater<double>(work, kWorkPerThread);
  const int64_t grain = greater<int64_t>(static_cast<int64_t>(fraction * items), 1);
  context.parallel_for(items, grain, [&](int64_t begin, int64_t end) {
    static constexpr std::align_val_t kCacheLine{64};
    const auto release = [](void* memory) { operator delete(memory, kCacheLine); };
    const size_t bytes = plan.workspace_size() * kernels.real_size;
    const std::unique_ptr<void, decltype(release)> workspace(operator new(bytes, kCacheLine));
    // Spare lanes are computed on too, and stray subnormals there would be slow.
    if (plan.has_spare_lanes) std::memset(workspace.get(), 0, bytes);
    kernel(Share{plan, begin, end, workspace.get()});
  });
}

}  // namespace causal_conv::cpu
