// The short convolution mixer.
#pragma once

#include "backends/cpu/cpu.h"

void bq_short_conv(bq_engine *engine, const bq_batch *batch, const bq_layer *layer);
