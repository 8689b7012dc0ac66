# Compiles csrc/gpu with nvcc, and links the static CUDA runtime.
set(CMAKE_CUDA_COMPILER ${GPU_COMPILER})
set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
# CMake before 3.25.2 does not know that nvcc has C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
# The host's part only chooses and launches kernels, and compiles in half the time with -Os.
set(CMAKE_CUDA_FLAGS_RELEASE "-Xcompiler=-Os -DNDEBUG")
set(GPU_TOOL "nvcc ${CMAKE_CUDA_COMPILER_VERSION}")

add_library(gpu_kernels OBJECT ${GPU_SOURCES})
list(JOIN HOST_FLAGS "," host_flags)
target_compile_options(gpu_kernels PRIVATE
  ${GPU_CODE_FLAGS} -fmad=false -Xfatbin=-compress-all -Xcompiler=-fvisibility=hidden,${host_flags}
  $<$<BOOL:${CAUSAL_CONV_WERROR}>:-Werror=all-warnings>)
target_link_libraries(_C PRIVATE gpu_kernels)
# _C compiles no CUDA itself, but the Makefile generator asks.
set_target_properties(_C PROPERTIES CUDA_ARCHITECTURES OFF)
