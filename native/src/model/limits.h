// The sizes that an engine accepts.
#pragma once

#include "bonsaiq.h"

bool bq_check_architecture(const bq_architecture *architecture);
bool bq_check_capacity(const bq_capacity *capacity);

// Whether these are some of the first `count` layers.
bool bq_check_layers(bq_layers layers, int count);
