# Hipifies a copy of csrc/gpu in the build folder, and compiles it with hipcc or amdclang++. Custom
# commands do that, because enable_language(HIP) does not know every distribution's layout of ROCm.
set(hipcc env HIP_PLATFORM=amd ${GPU_COMPILER})
set(GPU_TOOL "hipcc ${GPU_COMPILER_VERSION}")

set(copy ${PROJECT_BINARY_DIR}/hipified)
file(GLOB_RECURSE originals CONFIGURE_DEPENDS ${CSRC}/gpu/*)
# The copy is made now, and again whenever an original changes. A file whose translation is the
# same keeps its date, so an edit recompiles only what includes it.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${originals})
execute_process(
  COMMAND ${Python_EXECUTABLE} -B ${CMAKE_CURRENT_LIST_DIR}/to_hip.py ${TORCH_ROOT} ${CSRC}/gpu ${copy}
  OUTPUT_QUIET COMMAND_ERROR_IS_FATAL ANY)

# Otherwise each command would name CMake itself, which an isolated build puts in a new place.
# pyproject.toml holds CMake to the releases that still allow this.
cmake_policy(SET CMP0116 OLD)
foreach(source IN LISTS GPU_SOURCES)
  # Families share file names, so an object is named by its folder too.
  cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${CSRC}/gpu OUTPUT_VARIABLE name)
  cmake_path(REMOVE_EXTENSION name)
  string(REPLACE "/" "_" stem ${name})
  set(object ${stem}.hip.o)
  add_custom_command(
    OUTPUT ${object}
    COMMAND ${hipcc} -std=c++20 -O3 -fPIC -fvisibility=hidden -DCC_HIP ${HOST_FLAGS} ${GPU_CODE_FLAGS}
            -Wno-unused-command-line-argument -Wno-pass-failed -I${copy} -I${CSRC} -MD -MF ${object}.d
            -x hip -c ${copy}/gpu/${name}.hip -o ${object}
    DEPENDS ${copy}/gpu/${name}.hip
    DEPFILE ${object}.d
    COMMENT "Building HIP object ${name}.hip.o" VERBATIM)
  target_sources(_C PRIVATE ${object})
endforeach()
target_link_libraries(_C PRIVATE ${HIP_RUNTIME})
# torch for ROCm has usually loaded its own runtime already; this finds one where it has not.
cmake_path(GET HIP_RUNTIME PARENT_PATH rocm_lib)
target_link_options(_C PRIVATE LINKER:-rpath,${rocm_lib})
