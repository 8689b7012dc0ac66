# Hipifies a copy of csrc/gpu in the build folder, and compiles it with hipcc. Custom commands do
# that, because enable_language(HIP) does not know every distribution's layout of ROCm.
if(NOT HIPCC)
  message(FATAL_ERROR "CAUSAL_CONV_BACKEND is hip, but there is no hipcc on PATH or in ROCM_PATH")
endif()
file(REAL_PATH ${HIPCC} hipcc_file)
cmake_path(GET hipcc_file PARENT_PATH rocm_bin)
find_library(HIP_RUNTIME amdhip64 HINTS ${rocm_bin}/../lib ${rocm_bin}/../lib64 REQUIRED)

set(requested "$ENV{PYTORCH_ROCM_ARCH}")
if(NOT requested)
  execute_process(COMMAND ${rocm_bin}/rocm_agent_enumerator OUTPUT_VARIABLE present ERROR_QUIET)
  string(REGEX MATCHALL "gfx[1-9][0-9a-f]+" requested "${present}")  # gfx000 is the CPU
endif()
if(NOT requested)
  message(FATAL_ERROR "No AMD GPU was found to build for. Name one in PYTORCH_ROCM_ARCH, such as "
                      "gfx90a or gfx942, or set CAUSAL_CONV_BACKEND=cpu.")
endif()
string(REGEX MATCHALL "[^ ;,]+" GPU_ARCHITECTURES "${requested}")
list(REMOVE_DUPLICATES GPU_ARCHITECTURES)
list(TRANSFORM GPU_ARCHITECTURES PREPEND --offload-arch= OUTPUT_VARIABLE code_flags)

set(hipcc ${CMAKE_COMMAND} -E env HIP_PLATFORM=amd ${HIPCC})
execute_process(COMMAND ${hipcc} ${code_flags} --version OUTPUT_VARIABLE banner ERROR_QUIET)
string(REGEX MATCH "[0-9]+\\.[0-9]+" version "${banner}")
set(GPU_COMPILER "hipcc ${version}")

set(copy ${PROJECT_BINARY_DIR}/hipified)
file(GLOB_RECURSE originals CONFIGURE_DEPENDS ${CSRC}/gpu/*)
add_custom_command(
  OUTPUT ${copy}/stamp
  COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_LIST_DIR}/hipify.py ${CSRC}/gpu ${copy}
  COMMAND ${CMAKE_COMMAND} -E touch ${copy}/stamp
  DEPENDS ${originals} ${CMAKE_CURRENT_LIST_DIR}/hipify.py
  COMMENT "Hipifying csrc/gpu" VERBATIM)

foreach(source IN LISTS GPU_SOURCES)
  # Families share file names, so an object is named by its folder too.
  cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${CSRC}/gpu OUTPUT_VARIABLE name)
  cmake_path(REMOVE_EXTENSION name)
  string(REPLACE "/" "_" stem ${name})
  set(object ${PROJECT_BINARY_DIR}/${stem}.hip.o)
  add_custom_command(
    OUTPUT ${object}
    COMMAND ${hipcc} -std=c++20 -O3 -fPIC -fvisibility=hidden -DCC_HIP ${HOST_FLAGS} ${code_flags}
            -Wno-unused-command-line-argument -Wno-pass-failed -I${copy} -I${CSRC} -MD -MF ${object}.d
            -x hip -c ${copy}/gpu/${name}.hip -o ${object}
    DEPENDS ${copy}/stamp
    DEPFILE ${object}.d
    COMMENT "Building HIP object ${name}.hip.o" VERBATIM)
  target_sources(_C PRIVATE ${object})
endforeach()
target_link_libraries(_C PRIVATE ${HIP_RUNTIME})
# torch for ROCm has usually loaded its own runtime already; this finds one where it has not.
cmake_path(GET HIP_RUNTIME PARENT_PATH rocm_lib)
target_link_options(_C PRIVATE LINKER:-rpath,${rocm_lib})
