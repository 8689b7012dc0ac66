// Records which kernels the calls of this thread choose, for `explain` and for tests.
#pragma once

#include <string>
#include <utility>
#include <vector>

namespace causal_conv::ops {

struct Trace {
  bool dry_run;  // check the arguments and choose the kernels, but start none
  std::vector<std::string> kernels{};
  std::vector<std::pair<std::string, std::string>> declined{};  // a family, and what it lacks
};

// The traces that are open, innermost last. A kernel is recorded in the innermost.
std::vector<Trace>& open_traces();

}  // namespace causal_conv::ops
