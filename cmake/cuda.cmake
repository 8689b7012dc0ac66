# Compiles csrc/gpu with nvcc, and links the static CUDA runtime.
if(NOT NVCC)
  message(FATAL_ERROR "CAUSAL_CONV_BACKEND is cuda, but there is no nvcc on PATH or in CUDA_HOME")
endif()

set(requested "$ENV{TORCH_CUDA_ARCH_LIST}")
if(NOT requested)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE requested RESULT_VARIABLE failed ERROR_QUIET)
  if(failed OR NOT requested MATCHES "^[0-9]")
    set(requested "8.0 9.0+PTX")
  endif()
endif()
foreach(alias Turing=7.5 Ampere=8.0 Ada=8.9 Hopper=9.0 "Blackwell=10.0 12.0")
  string(REPLACE "=" ";" alias "${alias}")
  string(REPLACE ${alias} requested "${requested}")
endforeach()
string(REGEX MATCHALL "[^ ;,\r\n]+" GPU_ARCHITECTURES "${requested}")
list(REMOVE_DUPLICATES GPU_ARCHITECTURES)

set(code_flags)
foreach(architecture IN LISTS GPU_ARCHITECTURES)
  if(NOT architecture MATCHES "^([0-9]+)\\.([0-9][af]?)(\\+PTX)?$")
    message(FATAL_ERROR "TORCH_CUDA_ARCH_LIST must hold entries like 8.0 or 9.0+PTX, got '${architecture}'")
  endif()
  set(sm ${CMAKE_MATCH_1}${CMAKE_MATCH_2})
  set(machine ${sm})
  if(sm STREQUAL 90)
    set(machine 90a)  # runs on the same GPUs, and has wgmma; PTX stays portable
  endif()
  list(APPEND code_flags -gencode=arch=compute_${machine},code=sm_${machine})
  if(CMAKE_MATCH_3)
    list(APPEND code_flags -gencode=arch=compute_${sm},code=compute_${sm})
  endif()
endforeach()

set(CMAKE_CUDA_COMPILER ${NVCC})
set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.3)
  message(FATAL_ERROR "causal_conv needs nvcc 12.3 or newer, got ${CMAKE_CUDA_COMPILER_VERSION}. "
                      "Point CUDA_HOME at one, or set CAUSAL_CONV_BACKEND=cpu.")
endif()
# CMake before 3.25.2 does not know that nvcc has C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
# The host's part only chooses and launches kernels, and compiles in half the time with -Os.
set(CMAKE_CUDA_FLAGS_RELEASE "-Xcompiler=-Os -DNDEBUG")
set(GPU_COMPILER "nvcc ${CMAKE_CUDA_COMPILER_VERSION}")

add_library(gpu_kernels OBJECT ${GPU_SOURCES})
list(JOIN HOST_FLAGS "," host_flags)
target_compile_options(gpu_kernels PRIVATE
  ${code_flags} -fmad=false -Xfatbin=-compress-all -Xcompiler=-fvisibility=hidden,${host_flags}
  $<$<BOOL:${CAUSAL_CONV_WERROR}>:-Werror=all-warnings>)
target_link_libraries(_C PRIVATE gpu_kernels)
# _C compiles no CUDA itself, but the Makefile generator asks.
set_target_properties(_C PROPERTIES CUDA_ARCHITECTURES OFF)
