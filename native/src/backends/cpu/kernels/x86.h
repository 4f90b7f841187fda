// The x86 intrinsics: the compiler's, or emulated ones in the tests that run paths which the CPU lacks.
#pragma once

#ifdef BQ_SIMDE
#include "emulated_x86.h"
#define BQ_KEEP(constraint, value) (void)0
#else
#include <immintrin.h>
// Has a value computed in a register at this very place. Otherwise GCC moves work about, and runs out of registers.
#define BQ_KEEP(constraint, value) __asm__ volatile("" : constraint(value))
#endif
