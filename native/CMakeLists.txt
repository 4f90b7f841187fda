cmake_minimum_required(VERSION 3.20)
project(bonsaiq LANGUAGES C)

option(BONSAIQ_TESTS "Build the C tests in place of the Python extension" OFF)
set(BONSAIQ_SANITIZE "" CACHE STRING "A value for -fsanitize=")

set(CMAKE_C_STANDARD 11)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)

# Contraction would let the compiler choose where to fuse, and results would differ between instruction sets.
add_compile_options(-Wall -Wextra -ffp-contract=off -fno-math-errno)
if("$ENV{BONSAIQ_WERROR}" OR BONSAIQ_TESTS)
    add_compile_options(-Werror)
endif()
if(BONSAIQ_SANITIZE)
    add_compile_options(-O1 -g -fsanitize=${BONSAIQ_SANITIZE} -fno-sanitize-recover=all -DBQ_SANITIZE)
    add_link_options(-fsanitize=${BONSAIQ_SANITIZE})
endif()
include_directories(include src)

file(GLOB portable_sources CONFIGURE_DEPENDS src/core/*.c src/engine/*.c src/grammar/*.c src/sampler/*.c)
add_library(portable OBJECT ${portable_sources} src/kernels/scalar.c)

# Each instruction set is its own object, so the library runs on any CPU and picks one at start.
set(kernels src/kernels/dispatch.c)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    add_library(avx2 OBJECT src/kernels/avx2.c)
    target_compile_options(avx2 PRIVATE -mavx2 -mfma -mf16c)
    add_library(avx512 OBJECT src/kernels/avx512.c)
    target_compile_options(avx512 PRIVATE -mavx512bw -mavx512vl -mavx512dq -mavx512vnni -mfma -mf16c)
    list(APPEND kernels $<TARGET_OBJECTS:avx2> $<TARGET_OBJECTS:avx512>)
endif()
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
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
