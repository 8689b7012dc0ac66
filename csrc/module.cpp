// The Python module `_C`. Importing it registers the ops; no tensor crosses this file.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "core/activation.h"
#include "cpu/instruction_set.h"
#include "ops/trace.h"

PYBIND11_MODULE(_C, module) {
  using causal_conv::ops::open_traces;

  module.attr("backend") = CC_BACKEND;
  module.attr("architectures") = CC_ARCHITECTURES;
  module.attr("compiler") = CC_COMPILER;
  module.attr("activations") = std::to_array(causal_conv::kActivationNames);

  module.def("cpu_instruction_sets", causal_conv::cpu::instruction_sets);
  module.def("cpu_instruction_set", causal_conv::cpu::instruction_set);
  module.def("use_cpu_instruction_set", causal_conv::cpu::use_instruction_set);

  module.def("open_trace", [](bool dry_run) { open_traces().push_back({dry_run}); });
  module.def("close_trace", [] {
    if (open_traces().empty()) throw std::logic_error("no trace is open");
    const auto trace = std::move(open_traces().back());
    open_traces().pop_back();
    return std::pair(trace.kernels, trace.declined);
  });
}
