// The x86 intrinsics: the compiler's, or emulated ones in the tests that run paths which the CPU lacks.
#pragma once

#ifdef BQ_SIMDE
#include "emulated_x86.h"
#else
#include <immintrin.h>
#endif
