# The optional CUDA library. It builds as part of the package when BONSAIQ_CUDA is set, or alone.
cmake_minimum_required(VERSION 3.20)
project(bonsaiq_cuda LANGUAGES NONE)

find_program(NVCC nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin REQUIRED)

# sm_80 code also runs on 8.6 and 8.9. Newer cards compile the PTX when they first load it.
set(targets -gencode=arch=compute_80,code=sm_80 "-gencode=arch=compute_90,code=[sm_90,compute_90]")
# Without fused multiplies of the compiler's choosing, the kernels round exactly as the CPU's do.
set(flags -std=c++20 -O3 --fmad=false -lineinfo -Xcompiler=-fPIC,-fvisibility=hidden,-Wno-unknown-pragmas)
# Warning 1675 is about the unrolling pragmas in portable_math.c, which are for GCC.
list(APPEND flags -diag-suppress=1675 -Xptxas=--warn-on-spills ${BONSAIQ_NVCC_FLAGS})

get_filename_component(native ../../../.. ABSOLUTE)
file(GLOB sources CONFIGURE_DEPENDS *.cu *.cuh ../driver.h ${native}/include/*.h ${native}/src/model/*.h
     ${native}/src/model/panels/layout.h ${native}/src/core/portable_math.*)
set(library ${CMAKE_CURRENT_BINARY_DIR}/libbonsaiq_cuda.so)
add_custom_command(
    OUTPUT ${library}
    COMMAND ${NVCC} ${flags} ${targets} -I${native}/include -I${native}/src -shared -o ${library}
            ${CMAKE_CURRENT_SOURCE_DIR}/driver.cu
    DEPENDS ${sources}
    VERBATIM)
add_custom_target(bonsaiq_cuda ALL DEPENDS ${library})
install(FILES ${library} DESTINATION bonsaiq/native)
