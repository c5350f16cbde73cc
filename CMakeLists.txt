# Builds csrc/cpu/launch.cpp once per instruction set. mmkernels loads the widest that the CPU supports.
cmake_minimum_required(VERSION 3.18)
project(mmkernels LANGUAGES CXX)

# On macOS a second OpenMP runtime beside torch's aborts the process, so the kernels run on one thread there.
if(NOT APPLE)
  find_package(OpenMP)
endif()

function(add_kernel_library name)
  add_library(${name} MODULE csrc/cpu/launch.cpp)
  set_target_properties(${name} PROPERTIES PREFIX "" SUFFIX ".so" CXX_VISIBILITY_PRESET hidden)
  target_include_directories(${name} PRIVATE csrc)
  target_compile_features(${name} PRIVATE cxx_std_17)
  target_compile_options(${name} PRIVATE -O3 -ffp-contract=fast -fno-math-errno -Wall -Wextra -Wno-psabi ${ARGN})
  if(OpenMP_CXX_FOUND)
    target_link_libraries(${name} PRIVATE OpenMP::OpenMP_CXX)
  endif()
  install(TARGETS ${name} DESTINATION mmkernels/backends)
endfunction()

add_kernel_library(_baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernel_library(_avx2 -mavx2 -mfma)
  add_kernel_library(_avx512 -mavx512f -mavx512vl -mavx512dq -mavx512bw -mfma)
endif()

# NVRTC compiles the CUDA kernels from these sources at run time.
install(DIRECTORY csrc DESTINATION mmkernels)
