# The CPU kernels and a check of them, without torch: to run under qemu (.ci/cpu-builds).
cmake_minimum_required(VERSION 3.24)
project(cpu_check LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
cmake_path(SET ROOT NORMALIZE ${PROJECT_SOURCE_DIR}/../..)
cmake_path(APPEND ROOT csrc OUTPUT_VARIABLE CSRC)
include_directories(${CSRC})
add_compile_options(-O1 -Wall -Wextra -Werror -ffp-contract=off)

include(${ROOT}/cmake/cpu.cmake)
add_executable(check check.cpp)
target_link_libraries(check PRIVATE cpu_kernels)
