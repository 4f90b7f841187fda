cmake_minimum_required(VERSION 3.20)
project(bonsaiq LANGUAGES C)

option(BONSAIQ_TESTS "Build the C tests in place of the Python extension" OFF)
option(BONSAIQ_SIMDE "Emulate every x86 instruction set, for the C tests" OFF)
option(BONSAIQ_POSIX "Use no call that only Linux has" OFF)
set(BONSAIQ_SANITIZE "" CACHE STRING "A value for -fsanitize=")

set(CMAKE_C_STANDARD 11)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)

# The kernels take most of a minute to compile and seldom change. Relative paths let checkouts share the cache.
find_program(CCACHE ccache)
if(CCACHE)
    get_filename_component(checkout .. ABSOLUTE)
    set(CMAKE_C_COMPILER_LAUNCHER env CCACHE_BASEDIR=${checkout} CCACHE_NOHASHDIR=1 ${CCACHE})
endif()

# Contraction would let the compiler choose where to fuse, and results would differ between instruction sets.
add_compile_options(-Wall -Wextra -ffp-contract=off -fno-math-errno)
if("$ENV{BONSAIQ_WERROR}" OR BONSAIQ_TESTS)
    add_compile_options(-Werror)
endif()
if(BONSAIQ_SANITIZE)
    add_compile_options(-O1 -g -fsanitize=${BONSAIQ_SANITIZE} -fno-sanitize-recover=all -DBQ_SANITIZE)
    add_link_options(-fsanitize=${BONSAIQ_SANITIZE})
endif()
if(BONSAIQ_SIMDE)
    add_compile_definitions(BQ_SIMDE)
endif()
include_directories(include src)

file(GLOB portable_sources CONFIGURE_DEPENDS src/core/*.c src/model/*.c src/model/panels/*.c src/backends/*.c
     src/backends/cpu/*.c src/backends/cuda/*.c src/grammar/*.c src/sampler/*.c)
add_library(portable OBJECT ${portable_sources} src/backends/cpu/kernels/scalar.c)

# Each instruction set is its own object, so the library runs on any CPU and picks one at start.
set(kernels src/backends/cpu/kernels/dispatch.c)
macro(add_instruction_set name)
    add_library(${name} OBJECT src/backends/cpu/kernels/${name}.c)
    if(BONSAIQ_SIMDE)
        target_compile_options(${name} PRIVATE -O1 -Wno-psabi -I${PROJECT_SOURCE_DIR}/../tests/native/c)
    else()
        target_compile_options(${name} PRIVATE ${ARGN})
        # Left on, this makes GCC copy and spill the integer accumulators inside the inner loops.
        if(NOT ${name} MATCHES float_tile)
            target_compile_options(${name} PRIVATE $<$<C_COMPILER_ID:GNU>:-fno-tree-coalesce-vars>)
        endif()
    endif()
    list(APPEND kernels $<TARGET_OBJECTS:${name}>)
endmacro()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" OR BONSAIQ_SIMDE)
    add_instruction_set(avx512 -mavx512bw -mavx512vl -mavx512dq -mavx512vnni -mbmi2 -mfma -mf16c)
    add_instruction_set(avx_vnni -mavx2 -mfma -mf16c)
    add_instruction_set(avx2 -mavx2 -mfma -mf16c)
    add_instruction_set(avx2_float_tile -mavx2 -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    add_instruction_set(neon -march=armv8.2-a+dotprod)
endif()
if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND NOT BONSAIQ_POSIX)
    set(os src/os/linux.c)
else()
    set(os src/os/posix.c)
endif()
add_library(bonsaiq STATIC $<TARGET_OBJECTS:portable> ${kernels} ${os})
target_link_libraries(bonsaiq PUBLIC Threads::Threads m)

if(BONSAIQ_TESTS)
    enable_testing()
    add_subdirectory(../tests/native/c tests)
    return()
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
file(GLOB public_headers CONFIGURE_DEPENDS include/*.h)
add_custom_command(
    OUTPUT _native.c
    COMMAND Python::Interpreter ${CMAKE_SOURCE_DIR}/tools/emit_wrapper.py ${CMAKE_SOURCE_DIR}/include/bonsaiq.h _native.c
    DEPENDS ${public_headers} tools/emit_wrapper.py)
Python_add_library(_native MODULE WITH_SOABI ${CMAKE_BINARY_DIR}/_native.c)
target_link_libraries(_native PRIVATE bonsaiq)
install(TARGETS _native DESTINATION bonsaiq/native)

if("$ENV{BONSAIQ_CUDA}")
    add_subdirectory(src/backends/cuda/kernels)
endif()
