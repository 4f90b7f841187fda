// The native library: forward pass, sampler and grammar matcher. cffi reads this file, so it uses no macros.
//
// Nothing here exits or prints. A call that can fail returns false or NULL and leaves its reason in bq_last_error().
// Each handle has one owner, who frees it once, and is used by one thread at a time unless a comment says otherwise.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Why this thread's last failed call failed.
const char *bq_last_error(void);

// Handles made and not yet freed, of every kind.
int64_t bq_live_handles(void);

#include "engine.h"
#include "gpu.h"
#include "grammar.h"
#include "probe.h"
#include "sampler.h"
