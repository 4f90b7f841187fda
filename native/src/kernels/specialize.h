// Lets one function body become a kernel per tile shape, with its accumulators in registers.
#pragma once

// Emulated and sanitized builds check results, not speed, and would take minutes to compile unrolled.
#if defined(BQ_SIMDE) || defined(BQ_SANITIZE) || defined(BQ_SCALAR)
#define BQ_INLINE static inline
#define BQ_UNROLL
#else
#define BQ_INLINE static inline __attribute__((always_inline))
#define BQ_UNROLL _Pragma("GCC unroll 16")
#endif

// Switch cases that call function(arguments..., count), with `count` as a constant.
// clang-format off
#define BQ_CASE(count, function, ...) case count: function(__VA_ARGS__, count); break;
#define BQ_CASES_TO_4(...) \
    BQ_CASE(1, __VA_ARGS__) BQ_CASE(2, __VA_ARGS__) BQ_CASE(3, __VA_ARGS__) BQ_CASE(4, __VA_ARGS__)
#define BQ_CASES_TO_6(...) BQ_CASES_TO_4(__VA_ARGS__) BQ_CASE(5, __VA_ARGS__) BQ_CASE(6, __VA_ARGS__)
#define BQ_CASES_TO_12(...) BQ_CASES_TO_6(__VA_ARGS__) \
    BQ_CASE(7, __VA_ARGS__) BQ_CASE(8, __VA_ARGS__) BQ_CASE(9, __VA_ARGS__) \
    BQ_CASE(10, __VA_ARGS__) BQ_CASE(11, __VA_ARGS__) BQ_CASE(12, __VA_ARGS__)
// clang-format on

// How far ahead of streamed weights the kernels prefetch.
enum { BQ_PREFETCH_BYTES = 4096 };
