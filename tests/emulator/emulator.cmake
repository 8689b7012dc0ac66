# Compiles csrc/gpu as host C++ on top of runtime.h. The result serves CPU tensors.
option(CAUSAL_CONV_ASAN "Build the emulated kernels with AddressSanitizer" OFF)
find_library(BOOST_CONTEXT boost_context REQUIRED)

set_source_files_properties(${GPU_SOURCES} PROPERTIES LANGUAGE CXX)
add_library(gpu_kernels OBJECT ${GPU_SOURCES} ${CMAKE_CURRENT_LIST_DIR}/runtime.cpp)
target_include_directories(gpu_kernels PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_compile_definitions(gpu_kernels PUBLIC CC_EMULATOR)
# -Og builds several times faster than -O2, and the tests are small.
target_compile_options(gpu_kernels PRIVATE -Og -g1 -fno-strict-aliasing -Wno-unknown-pragmas)
if(CAUSAL_CONV_ASAN)
  target_compile_options(gpu_kernels PRIVATE
    -fsanitize=address -fno-sanitize-address-use-after-scope
    --param=asan-instrumentation-with-call-threshold=0)
  target_link_options(_C PRIVATE -fsanitize=address)
endif()
target_link_libraries(_C PRIVATE gpu_kernels ${BOOST_CONTEXT})

add_executable(emulator_self_test
  ${CMAKE_CURRENT_LIST_DIR}/self_test.cpp ${CMAKE_CURRENT_LIST_DIR}/runtime.cpp)
target_include_directories(emulator_self_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(emulator_self_test PRIVATE ${BOOST_CONTEXT})
