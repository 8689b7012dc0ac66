// Chooses among the builds of the CPU kernels, at run time.
#pragma once

#include <string>
#include <vector>

#include "core/dtype.h"

namespace causal_conv::cpu {

struct Kernels;

// The sets that this build has and this processor runs, the widest last.
std::vector<std::string> instruction_sets();

// The set in use: the widest, until `use_instruction_set` names another for the whole process.
std::string instruction_set();
void use_instruction_set(const std::string& name);

const Kernels& kernels_for(DType dtype);

}  // namespace causal_conv::cpu
