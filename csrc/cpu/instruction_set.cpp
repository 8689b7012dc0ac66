#include "cpu/instruction_set.h"

#include <atomic>
#include <stdexcept>

#include "cpu/kernels.h"

#ifdef CC_HAS_AVX
#include <cpuid.h>
#endif

namespace causal_conv::cpu {
namespace {

// The features asked for here are those that cmake/cpu.cmake turns on.
std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> usable = {&baseline::kKernels};
#ifdef CC_HAS_AVX
  // The builtin also asks whether the system saves the wide registers. Clang's lacks F16C.
  unsigned eax, ebx, ecx, edx;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (!has_f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return usable;
  usable.push_back(&avx2::kKernels);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    usable.push_back(&avx512::kKernels);
  }
#endif
  return usable;
}

std::atomic<const Kernels*>& chosen_kernels() {
  static std::atomic<const Kernels*> chosen = usable_kernels().back();
  return chosen;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* kernels : usable_kernels()) names.emplace_back(kernels->name);
  return names;
}

std::string instruction_set() { return chosen_kernels().load()->name; }

void use_instruction_set(const std::string& name) {
  std::string names;
  for (const Kernels* kernels : usable_kernels()) {
    if (name == kernels->name) return chosen_kernels().store(kernels);
    names.append(names.empty() ? "" : ", ").append(kernels->name);
  }
  throw std::invalid_argument(
      "causal_conv: the instruction set (CAUSAL_CONV_CPU) must be one that this processor runs (" +
      names + "), got '" + name + "'");
}

const Kernels& kernels_for(DType dtype) {
  return dtype == DType::kDouble ? fp64::kKernels : *chosen_kernels().load();
}

}  // namespace causal_conv::cpu
