cmake_minimum_required(VERSION 3.26...4.1)  # the first that knows Python's stable ABI
project(jax_nvfp4 LANGUAGES NONE)

set(JAX_NVFP4_ARCHITECTURES "$ENV{JAX_NVFP4_ARCHITECTURES}" CACHE STRING
    "Comma-separated GPU architectures, such as 90a,80-ptx; all; none for the reference alone; empty to detect")
set(JAX_NVFP4_FFI_INCLUDE_DIR "" CACHE PATH
    "The include folder of an installed jaxlib; empty for the one in Python_EXECUTABLE's environment")
set(JAX_NVFP4_SWEEP "$ENV{JAX_NVFP4_SWEEP}" CACHE BOOL "Also build benchmarks/sweep.cu, as `sweep`")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)

# Sets `result` to what Python prints when given the remaining arguments.
function(ask_python result)
  execute_process(COMMAND "${Python_EXECUTABLE}" ${ARGN} RESULT_VARIABLE status
                  OUTPUT_VARIABLE output ERROR_VARIABLE error OUTPUT_STRIP_TRAILING_WHITESPACE)
  if(NOT status EQUAL 0)
    message(FATAL_ERROR "${error}")
  endif()
  set(${result} "${output}" PARENT_SCOPE)
endfunction()

string(REPLACE ";" "," request "${JAX_NVFP4_ARCHITECTURES}")
ask_python(toolchain "${PROJECT_SOURCE_DIR}/cmake/toolchain.py" "${request}")
list(POP_FRONT toolchain architectures nvcc)
set(gencode_flags ${toolchain})
if(architectures STREQUAL "none")
  message(STATUS "jax_nvfp4: the reference alone, without CUDA kernels")
  return()
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER "${nvcc}")
endif()
set(CMAKE_CUDA_ARCHITECTURES OFF)  # gencode_flags names them
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)  # so that the module imports without a driver or a toolkit
foreach(language CXX CUDA)
  set(CMAKE_${language}_STANDARD 20)
  set(CMAKE_${language}_STANDARD_REQUIRED ON)
  set(CMAKE_${language}_VISIBILITY_PRESET hidden)
endforeach()
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

enable_language(CXX)
# NVIDIA's wheels keep their libraries in lib/, and their nvcc looks in lib64/. This must follow CXX, or
# CMake takes the folder for one that the C++ linker searches by itself.
cmake_path(GET CMAKE_CUDA_COMPILER PARENT_PATH nvcc_dir)
if(EXISTS "${nvcc_dir}/../lib/libcudart_static.a")
  set(ENV{LIBRARY_PATH} "${nvcc_dir}/../lib:$ENV{LIBRARY_PATH}")
endif()
enable_language(CUDA)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
ask_python(nanobind_ROOT -m nanobind --cmake_dir)
find_package(nanobind CONFIG REQUIRED)

set(ffi_include "${JAX_NVFP4_FFI_INCLUDE_DIR}")
if(NOT ffi_include)
  ask_python(ffi_include -c "print(__import__('jaxlib').__path__[0] + '/include')")
endif()
if(NOT EXISTS "${ffi_include}/xla/ffi/api/ffi.h" OR NOT EXISTS "${ffi_include}/../version.py")
  message(FATAL_ERROR "${ffi_include} is not the include folder of an installed jaxlib. "
                      "Set JAX_NVFP4_FFI_INCLUDE_DIR to <site-packages>/jaxlib/include.")
endif()
ask_python(jaxlib_version -c "import runpy, sys\nprint(runpy.run_path(sys.argv[1])['__version__'])"
           "${ffi_include}/../version.py")
message(STATUS "jax_nvfp4: ${architectures} with ${CMAKE_CUDA_COMPILER}, for jaxlib >= ${jaxlib_version}")

set(cuda_options -O3 --expt-relaxed-constexpr -Xfatbin=-compress-all ${gencode_flags})
# A few files take most of the time, so compiling files in parallel uses only about four cores to the end.
cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
math(EXPR nvcc_threads "${cores} / 4")
if(nvcc_threads GREATER 1 AND architectures MATCHES ",")
  list(APPEND cuda_options --threads=${nvcc_threads})  # at most one for each architecture is used
endif()
# Without contraction, every host splits K alike.
set(host_options -Wall -Wextra -Wno-unknown-pragmas -Wno-missing-field-initializers -ffp-contract=off)

# The kernels and their planners are a target of their own, which sees neither nanobind nor XLA.
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS cc/*.cu cc/*.cc)
file(GLOB_RECURSE ffi_sources CONFIGURE_DEPENDS cc/ffi/*.cc)
list(REMOVE_ITEM kernel_sources ${ffi_sources})
add_library(kernels OBJECT ${kernel_sources})
target_include_directories(kernels PUBLIC cc)
target_include_directories(kernels SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(kernels PUBLIC "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_options}>"
                                      "$<$<COMPILE_LANGUAGE:CXX>:${host_options}>")

# Python refuses an extension whose digest is not that of the sources beside it.
file(GLOB_RECURSE digested_sources CONFIGURE_DEPENDS cc/*.h cc/*.cc cc/*.cu cc/*.cuh)
set(digest_script "${PROJECT_SOURCE_DIR}/jax_nvfp4/_base/sources.py")
add_custom_command(OUTPUT digest.cc DEPENDS ${digested_sources} "${digest_script}" VERBATIM
                   COMMAND "${Python_EXECUTABLE}" -I "${digest_script}" digest.cc)

# On Python 3.11, and on free-threaded builds, nanobind passes over STABLE_ABI.
nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${ffi_sources} digest.cc)
target_include_directories(_native SYSTEM PRIVATE "${ffi_include}")
target_compile_definitions(_native PRIVATE JAX_NVFP4_ARCHITECTURES="${architectures}"
                                           JAX_NVFP4_JAXLIB_VERSION="${jaxlib_version}")
target_link_libraries(_native PRIVATE kernels)
# Keep this copy of the CUDA runtime apart from the one that JAX loads.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _native LIBRARY DESTINATION jax_nvfp4)

if(JAX_NVFP4_SWEEP)
  add_executable(sweep benchmarks/sweep.cu)
  target_link_libraries(sweep PRIVATE kernels)
endif()
