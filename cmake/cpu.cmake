# The CPU kernels, as the static library `cpu_kernels`. It needs neither torch nor Python.
# csrc/cpu is baseline code. csrc/cpu/simd is compiled once for each instruction set.
file(GLOB CPU_SOURCES CONFIGURE_DEPENDS ${CSRC}/cpu/*.cpp)
add_library(cpu_kernels STATIC ${CPU_SOURCES})

function(add_cpu_build name)
  add_library(cpu_${name} OBJECT ${CSRC}/cpu/simd/kernels.cpp)
  target_compile_definitions(cpu_${name} PRIVATE CC_ISA=${name})
  # Optimised in a debug build too: left out of line, a constructor of core/ could be shared with
  # the baseline. The loops are vectorised and unrolled by hand, so -O3 would only take longer.
  target_compile_options(cpu_${name} PRIVATE -O2 -fno-strict-aliasing ${ARGN})
  target_sources(cpu_kernels PRIVATE $<TARGET_OBJECTS:cpu_${name}>)
endfunction()

add_cpu_build(baseline)
add_cpu_build(fp64 -DCC_FP64)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  # csrc/cpu/instruction_set.cpp asks the processor for these same features.
  set(AVX2_FLAGS -mavx2 -mfma -mf16c)
  add_cpu_build(avx2 ${AVX2_FLAGS})
  add_cpu_build(avx512 ${AVX2_FLAGS} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  target_compile_definitions(cpu_kernels PRIVATE CC_HAS_AVX)
endif()
