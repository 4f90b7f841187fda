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
    add_compile_options(-O1 -g -fsanitize=${BONSAIQ_SANITIZE} -fno-sanitize-recover=all)
    add_link_options(-fsanitize=${BONSAIQ_SANITIZE})
endif()
include_directories(include src)

file(GLOB portable_sources CONFIGURE_DEPENDS src/core/*.c src/engine/*.c src/grammar/*.c src/sampler/*.c)
add_library(bonsaiq STATIC ${portable_sources})
target_link_libraries(bonsaiq PUBLIC Threads::Threads m)

if(BONSAIQ_TESTS)
    enable_testing()
    file(GLOB test_sources CONFIGURE_DEPENDS ../tests/native/c/test_*.c)
    foreach(source ${test_sources})
        get_filename_component(name ${source} NAME_WE)
        add_executable(${name} ${source})
        target_link_libraries(${name} bonsaiq)
        add_test(NAME ${name} COMMAND ${name} WORKING_DIRECTORY ${CMAKE_SOURCE_DIR}/..)
    endforeach()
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
