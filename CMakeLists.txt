# The one build definition: the CPU kernels always, and at most one GPU back end beside them.
cmake_minimum_required(VERSION 3.24)
project(causal_conv LANGUAGES CXX)

set(CAUSAL_CONV_BACKEND "$ENV{CAUSAL_CONV_BACKEND}" CACHE STRING
    "cuda, hip, cpu, or emulator (for tests); empty takes the GPU compiler found")
option(CAUSAL_CONV_WERROR "Treat warnings as errors" "$ENV{CAUSAL_CONV_WERROR}")
set(TORCH_ROOT "" CACHE PATH "The torch package to build against; by default Python's")
set(PYBIND11_INCLUDE "" CACHE PATH "pybind11's headers; by default Python's")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# torch is imported first, and its folder at build time may be gone by then.
set(CMAKE_SKIP_RPATH ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

# Locates a package without importing it.
function(find_python_package name result)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "causal_conv needs ${name} to build: pip install ${name}")
  endif()
  set(${result} ${folder} PARENT_SCOPE)
endfunction()

if(NOT TORCH_ROOT)
  find_python_package(torch TORCH_ROOT)
endif()
if(NOT PYBIND11_INCLUDE)
  # torch ships pybind11's headers, so a build without isolation needs nothing more.
  set(PYBIND11_INCLUDE ${TORCH_ROOT}/include)
endif()

set(CSRC ${PROJECT_SOURCE_DIR}/csrc)
# No contraction: a token must get the same bits from every kernel (see core/depthwise_formula.h).
set(HOST_FLAGS -Wall -Wextra -ffp-contract=off)
if(CAUSAL_CONV_WERROR)
  list(APPEND HOST_FLAGS -Werror)
endif()
include_directories(${CSRC})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${HOST_FLAGS}>")

file(GLOB OPS_SOURCES CONFIGURE_DEPENDS ${CSRC}/ops/*.cpp)
file(GLOB_RECURSE GPU_SOURCES CONFIGURE_DEPENDS ${CSRC}/gpu/*.cu)
include(cmake/cpu.cmake)

Python_add_library(_C MODULE WITH_SOABI ${CSRC}/module.cpp ${OPS_SOURCES})
target_include_directories(_C SYSTEM PRIVATE ${PYBIND11_INCLUDE} ${TORCH_ROOT}/include)
target_link_directories(_C PRIVATE ${TORCH_ROOT}/lib)
target_link_libraries(_C PRIVATE cpu_kernels torch_cpu ${CMAKE_DL_LIBS})
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  target_link_options(_C PRIVATE LINKER:--exclude-libs,ALL)  # keeps our CUDA runtime apart from torch's
endif()

# Each back end's file adds its kernels to _C, and sets GPU_ARCHITECTURES and GPU_COMPILER.
find_program(NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATH_SUFFIXES bin PATHS /usr/local/cuda)
find_program(HIPCC hipcc HINTS ENV ROCM_HOME ENV ROCM_PATH PATH_SUFFIXES bin PATHS /opt/rocm)
set(BACKEND ${CAUSAL_CONV_BACKEND})
if(NOT BACKEND AND NVCC)
  set(BACKEND cuda)
elseif(NOT BACKEND AND HIPCC)
  set(BACKEND hip)
elseif(NOT BACKEND)
  set(BACKEND cpu)
  message(WARNING "causal_conv: neither nvcc nor hipcc was found, so this build is CPU only. "
                  "For GPU kernels, put one on PATH and install again.")
endif()

if(BACKEND STREQUAL cuda OR BACKEND STREQUAL hip)
  include(cmake/${BACKEND}.cmake)
elseif(BACKEND STREQUAL emulator)
  include(tests/emulator/emulator.cmake)
elseif(NOT BACKEND STREQUAL cpu)
  message(FATAL_ERROR "CAUSAL_CONV_BACKEND must be cuda, hip or cpu, got '${BACKEND}'")
endif()
list(JOIN GPU_ARCHITECTURES " " ARCHITECTURES)
message(STATUS "causal_conv: building for ${BACKEND} ${ARCHITECTURES}")

string(STRIP "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION} ${GPU_COMPILER}" COMPILER)
target_compile_definitions(_C PRIVATE
  CC_BACKEND="${BACKEND}" $<$<NOT:$<STREQUAL:${BACKEND},cpu>>:CC_HAS_GPU>)
# The stable ABI of torch 2.11, and of every later one.
target_compile_definitions(_C PRIVATE TORCH_TARGET_VERSION=0x020b000000000000)
# The ops compile as one unit, since most of each file's time would go to torch's headers.
set_target_properties(_C PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(${CSRC}/module.cpp PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON
  COMPILE_OPTIONS -UTORCH_TARGET_VERSION  # 2.11's copy of pybind11 refuses that macro
  COMPILE_DEFINITIONS "CC_ARCHITECTURES=\"${ARCHITECTURES}\";CC_COMPILER=\"${COMPILER}\"")
