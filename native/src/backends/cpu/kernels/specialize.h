// Lets one function body become a kernel per tile shape, with its accumulators in registers.
#pragma once

// Emulated and sanitized builds check results, not speed, and would take minutes to compile unrolled.
#if defined(BQ_SIMDE) || defined(BQ_SANITIZE) || defined(BQ_SCALAR)
#define BQ_INLINE static inline
#define BQ_UNROLL
#else
#define BQ_INLINE static inline __attribute__((always_inline))
#define BQ_UNROLL _Pragma("GCC unroll 32")
#endif

#define BQ_UNUSED __attribute__((unused))

// These expand to apply(1, arguments...) apply(2, arguments...) and so on.
// clang-format off
#define BQ_EACH_TO_6(apply, ...) \
    apply(1, __VA_ARGS__) apply(2, __VA_ARGS__) apply(3, __VA_ARGS__) \
    apply(4, __VA_ARGS__) apply(5, __VA_ARGS__) apply(6, __VA_ARGS__)
#define BQ_EACH_TO_12(apply, ...) BQ_EACH_TO_6(apply, __VA_ARGS__) \
    apply(7, __VA_ARGS__) apply(8, __VA_ARGS__) apply(9, __VA_ARGS__) \
    apply(10, __VA_ARGS__) apply(11, __VA_ARGS__) apply(12, __VA_ARGS__)

// A switch case that calls function(arguments..., value), with `value` as a constant.
#define BQ_CASE(value, function, ...) case value: function(__VA_ARGS__, value); break;
#define BQ_CASES_TO_6(...) BQ_EACH_TO_6(BQ_CASE, __VA_ARGS__)
// clang-format on
