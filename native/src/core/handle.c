#include "core/handle.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "bonsaiq.h"

static _Thread_local char last_error[512];
static _Atomic int64_t live_handles;

const char *bq_last_error(void) { return last_error; }

int64_t bq_live_handles(void) { return live_handles; }

bool bq_fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(last_error, sizeof last_error, format, arguments);
    va_end(arguments);
    return false;
}

void *bq_handle_new(size_t bytes) {
    void *handle = calloc(1, bytes);
    if (!handle) {
        bq_fail("out of memory");
        return NULL;
    }
    live_handles++;
    return handle;
}

void bq_handle_free(void *handle) {
    if (!handle) return;
    live_handles--;
    free(handle);
}
