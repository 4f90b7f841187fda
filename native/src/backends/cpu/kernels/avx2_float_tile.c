// The float product of both 256-bit instruction sets. It stands alone because the compiler flag that their integer
// products need has GCC store this kernel's sums at every step, which takes over twice the time.
#include "backends/cpu/kernels/avx2_vector.h"

#include "backends/cpu/kernels/generic/float_tile.h"

void bq_avx2_float_tile(const bq_float_tile *tile) { float_tile(tile); }
