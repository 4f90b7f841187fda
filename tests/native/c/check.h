// The assertion of the C tests. Unlike assert(), no build flag removes it.
#pragma once

#include <stdio.h>
#include <stdlib.h>

#include "bonsaiq.h"

#define CHECK(condition)                                                                                               \
    do {                                                                                                               \
        if (!(condition)) {                                                                                            \
            fprintf(stderr, "%s:%d: failed: %s (last error: %s)\n", __FILE__, __LINE__, #condition, bq_last_error());  \
            exit(1);                                                                                                   \
        }                                                                                                              \
    } while (0)
