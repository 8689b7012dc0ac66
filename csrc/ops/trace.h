// Records and steers the choice of kernels, for `explain`, the benchmarks and the tests.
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

// Until the next such call, the family of this name is offered no call, on any thread: autograd has
// threads of its own. An empty name switches every family on.
void switch_off_family(const std::string& name);

}  // namespace causal_conv::ops
