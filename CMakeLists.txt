# The one build definition: the CPU kernels always, and at most one GPU back end beside them.
cmake_minimum_required(VERSION 3.24)
project(causal_conv LANGUAGES CXX)

set(CAUSAL_CONV_BACKEND "$ENV{CAUSAL_CONV_BACKEND}" CACHE STRING
    "cuda, hip, cpu, or emulator (for tests); empty lets builder/plan.py choose")
option(CAUSAL_CONV_WERROR "Treat warnings as errors" "$ENV{CAUSAL_CONV_WERROR}")
set(TORCH_ROOT "" CACHE PATH "The torch package to build against; by default Python's")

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

# The plan sets BACKEND, TORCH_ROOT and TORCH_INCLUDE, and for a GPU the variables named GPU_*.
if(CAUSAL_CONV_PLAN)
  include(${CAUSAL_CONV_PLAN})
else()
  execute_process(
    COMMAND ${CMAKE_COMMAND} -E env CAUSAL_CONV_BACKEND=${CAUSAL_CONV_BACKEND}
            ${Python_EXECUTABLE} -B -m builder.plan ${TORCH_ROOT}
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE plan COMMAND_ERROR_IS_FATAL ANY)
  cmake_language(EVAL CODE "${plan}")
endif()

# An installer may give each build a new copy of torch. Any copy will do for the stable ABI, so the
# compiler sees it under one name, and system headers are not among what an object depends on.
file(CREATE_LINK ${TORCH_INCLUDE} ${PROJECT_BINARY_DIR}/torch_include SYMBOLIC)
string(REPLACE "-MD" "-MMD" CMAKE_DEPFILE_FLAGS_CXX "${CMAKE_DEPFILE_FLAGS_CXX}")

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

Python_add_library(_C MODULE ${CSRC}/module.cpp ${OPS_SOURCES})
set_target_properties(_C PROPERTIES SUFFIX .abi3.so)
target_include_directories(_C SYSTEM PRIVATE ${PROJECT_BINARY_DIR}/torch_include)
target_link_directories(_C PRIVATE ${TORCH_ROOT}/lib ${TORCH_INCLUDE}/../lib)
target_link_libraries(_C PRIVATE cpu_kernels torch_cpu ${CMAKE_DL_LIBS})
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  target_link_options(_C PRIVATE LINKER:--exclude-libs,ALL)  # keeps our CUDA runtime apart from torch's
endif()

# Each back end's file adds its kernels to _C.
if(BACKEND STREQUAL cuda OR BACKEND STREQUAL hip)
  include(cmake/${BACKEND}.cmake)
elseif(BACKEND STREQUAL emulator)
  include(tests/emulator/emulator.cmake)
endif()

list(JOIN GPU_ARCHITECTURES " " ARCHITECTURES)
string(STRIP "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION} ${GPU_TOOL}" COMPILER)
target_compile_definitions(_C PRIVATE
  CC_BACKEND="${BACKEND}" $<$<NOT:$<STREQUAL:${BACKEND},cpu>>:CC_HAS_GPU>)
# The stable ABI of torch 2.11, and of every later one.
target_compile_definitions(_C PRIVATE TORCH_TARGET_VERSION=0x020b000000000000)
# The ops compile as one unit, since most of each file's time would go to torch's headers.
set_target_properties(_C PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(${CSRC}/module.cpp PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON
  COMPILE_DEFINITIONS "CC_ARCHITECTURES=\"${ARCHITECTURES}\";CC_COMPILER=\"${COMPILER}\"")
